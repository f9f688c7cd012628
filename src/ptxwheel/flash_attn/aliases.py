"""`install`, which makes flash-attn's import names and package metadata lead to ptxwheel."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType

FLASH_ATTN_VERSION = "2.8.3"
FLASH_ATTN_3_VERSION = "3.0.0"

_EMPTY_PACKAGE = "flash_attn_3"  # libraries look for it to learn whether FlashAttention-3 is there
_TOP_LEVEL = ("flash_attn", "flash_attn_interface", _EMPTY_PACKAGE)
_SUBMODULES = (
    "bert_padding",
    "flash_attn_interface",
    "layers",
    "layers.rotary",
    "ops",
    "ops.triton",
    "ops.triton.rotary",
)
_ALIASES = {
    "flash_attn": "ptxwheel.flash_attn",
    **{f"flash_attn.{name}": f"ptxwheel.flash_attn.{name}" for name in _SUBMODULES},
    "flash_attn_interface": "ptxwheel.flash_attn_interface",
    "flash_attn_3.flash_attn_interface": "ptxwheel.flash_attn_interface",
}


def install() -> None:
    """Make `import flash_attn` and `import flash_attn_interface` give ptxwheel's, in this process.

    Call it before importing the libraries that use them, since many look only once. It writes no file,
    warns if it hides a real flash-attn, and does nothing when called again.
    """
    if _Finder in sys.meta_path:
        return
    hidden = [place for name in _TOP_LEVEL if (place := _installed_at(name))]
    imported = [name for name in sys.modules if name.partition(".")[0] in _TOP_LEVEL]
    for name in imported:
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder)
    if hidden or imported:
        message = "ptxwheel now hides the flash-attn that is installed"
        message += f" in {os.path.dirname(hidden[0])}." if hidden else "."
        if imported:
            message += " Modules that have already imported it keep using it: call install() earlier."
        warnings.warn(message, stacklevel=2)


def _installed_at(name: str) -> str | None:
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if spec is not None and spec.origin:
            return os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
    return None


class _Finder:
    """An import finder and loader, which `importlib.metadata` also asks for distributions."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _ALIASES and name != _EMPTY_PACKAGE:
            return None
        is_package = any(other.startswith(f"{name}.") for other in _ALIASES)
        return ModuleSpec(name, cls, origin=__file__, is_package=is_package)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if module.__name__ != _EMPTY_PACKAGE:
            sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])

    @staticmethod
    def find_distributions(context: object = None) -> Iterable[object]:
        # A tool that searches folders of its own choice, as pip does, should see only what is really there.
        if getattr(context, "path", sys.path) is not sys.path:
            return []
        from ptxwheel.flash_attn.metadata import StandIn  # importlib.metadata is slow to import

        stand_ins = (
            StandIn("flash_attn", FLASH_ATTN_VERSION, _TOP_LEVEL[:1]),
            StandIn("flash_attn_3", FLASH_ATTN_3_VERSION, _TOP_LEVEL[1:]),
        )
        return [each for each in stand_ins if each.is_named(getattr(context, "name", None))]
