"""Python imports this as it starts, under `ptxwheel run`. It may be any release of Python 3."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the system may have one too."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_sitecustomize()
    finally:
        # A command may also start interpreters that have nothing to do with attention.
        if importlib.util.find_spec("ptxwheel") is not None:
            settings = importlib.import_module("ptxwheel.environment")
            importlib.import_module("ptxwheel.flash_attn").install(
                up_to=int(settings.FLASH_ATTN.read() or 4), sdpa=bool(settings.SDPA.read())
            )
