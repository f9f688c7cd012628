"""Keeps the import paths of release 0.1.0 working. Pickles and users' programs name them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "ptxwheel.architectures": "ptxwheel.devices.properties",
    "ptxwheel.arguments": "ptxwheel.launch.arguments",
    "ptxwheel.bundle_writer": "ptxwheel.bundle.writer",
    "ptxwheel.discovery": "ptxwheel.loader.discovery",
    "ptxwheel.forks": "ptxwheel.loader.forks",
    "ptxwheel.function": "ptxwheel.launch.function",
    "ptxwheel.kernel": "ptxwheel.loader.kernel",
    "ptxwheel.loading": "ptxwheel.loader.loading",
    "ptxwheel.manifest": "ptxwheel.bundle.manifest",
    "ptxwheel.module": "ptxwheel.launch.module",
    "ptxwheel.packing": "ptxwheel.bundle.packing",
    "ptxwheel.signature": "ptxwheel.ptx.signatures",
    "ptxwheel.staleness": "ptxwheel.bundle.staleness",
    "ptxwheel.warming": "ptxwheel.loader.warming",
}


class _Alias:
    """An import loader that leaves the module's present home in `sys.modules` under its old name."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def find_spec(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Alias()) if name in MOVED else None  # type: ignore[arg-type]
