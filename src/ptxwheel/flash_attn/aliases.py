"""`install`, which makes flash-attn's import names and package metadata lead to ptxwheel."""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ptxwheel.errors import ArgumentError
from ptxwheel.flash_attn import missing, torch_hooks

FLASH_ATTN_VERSION = "2.8.3"
FLASH_ATTN_3_VERSION = "3.0.0"
FLASH_ATTN_4_VERSION = "4.0.0"

_OURS = "ptxwheel.flash_attn"
# Packages that hold only other modules. Those that we lack come from a real flash-attn, if there is one.
_FOLDERS = {
    "flash_attn": 2,
    **{f"flash_attn.{name}": 2 for name in ("layers", "losses", "ops", "ops.triton", "utils")},
    "flash_attn_3": 3,
}
# These compute no attention, or are flash-attn-4's, so an installed module is kept.
_UNLESS_INSTALLED = {
    "flash_attn.cute": 4,
    "flash_attn.cute.interface": 4,
    "flash_attn.losses.cross_entropy": 2,
    "flash_attn.ops.triton.cross_entropy": 2,
    "flash_attn.utils.distributed": 2,
}
_RENAMED = {
    "flash_attn_2_cuda": f"{_OURS}.extension",
    "flash_attn_interface": "ptxwheel.flash_attn_interface",
    "flash_attn_3.flash_attn_interface": "ptxwheel.flash_attn_interface",
}
# Each import name, and the major version of flash-attn that brings it.
_NAMES = {
    **_FOLDERS,
    **_UNLESS_INSTALLED,
    "flash_attn.bert_padding": 2,
    "flash_attn.flash_attn_interface": 2,
    "flash_attn.layers.rotary": 2,
    "flash_attn.ops.triton.rotary": 2,
    "flash_attn_2_cuda": 2,
    "flash_attn_interface": 3,
    "flash_attn_3.flash_attn_interface": 3,
}
_MARKER = "PTXWHEEL"  # a file that packages/flash-attn installs


def install(*, up_to: int = 4, sdpa: bool = False) -> None:
    """Make flash-attn's import names give ptxwheel's modules, in this process.

    Call it before importing the libraries that use them, since many look only once. It writes no file,
    warns if it hides a real flash-attn, and may be called again.

    up_to: the newest major version of flash-attn to offer: 2, 3 or 4.
    sdpa: also serve torch's `scaled_dot_product_attention` and `torch.nn.attention.varlen`.
    """
    if up_to not in (2, 3, 4):
        raise ArgumentError(f"up_to is a major version of flash-attn, so 2, 3 or 4, and not {up_to!r}")
    _Finder.up_to = up_to
    if not _Finder.gives_metadata:
        _hide_the_real_one()
    _Finder.gives_metadata = True
    _put_first()
    torch_hooks.install(sdpa, _later_versions)


def serve_distribution(name: str) -> None:
    """Take the place of the module of packages/flash-attn that is being imported.

    That distribution is flash-attn 2 alone, and its metadata is on disk.
    """
    _put_first()
    torch_hooks.install(sdpa=False, versions=_later_versions)
    del sys.modules[name]
    importlib.import_module(name)


def _put_first() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _hide_the_real_one() -> None:
    top_level = [name for name, version in _NAMES.items() if "." not in name and version <= _Finder.up_to]
    hidden = [place for name in top_level if (place := _real_one_at(name))]
    imported = [name for name in sys.modules if name.partition(".")[0] in top_level]
    if _Finder in sys.meta_path:  # then they came from packages/flash-attn
        imported = []
    # flash-attn-4 has only a folder in common with the others.
    replaced = [name for name in imported if not name.startswith("flash_attn.cute")]
    was_used = any(getattr(sys.modules[name], "__file__", None) for name in replaced)
    for name in replaced:
        del sys.modules[name]
    if hidden or was_used:
        message = "ptxwheel now hides the flash-attn that is installed"
        message += f" in {hidden[0]}." if hidden else "."
        if was_used:
            message += " Modules that have already imported it keep using it: call install() earlier."
        warnings.warn(message, stacklevel=3)


def _real_one_at(name: str) -> str | None:
    spec = _installed(name, None)
    if spec is None or not spec.origin:
        return None
    folder = os.path.dirname(os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin)
    is_ours = _NAMES[name] == 2 and os.path.exists(os.path.join(folder, "flash_attn", _MARKER))
    return None if is_ours else folder


def _installed(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What an import would find without us."""
    for finder in sys.meta_path:
        if finder is not _Finder and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None


def _installed_folders(name: str, path: Sequence[str] | None) -> list[str]:
    """flash-attn and flash-attn-4 may each have a folder of this name, in different places."""
    spec = _installed(name, path)
    folders = [
        os.path.join(parent, name.rpartition(".")[2]) for parent in (sys.path if path is None else path)
    ]
    known = (spec and spec.submodule_search_locations) or []
    return list(dict.fromkeys([*known, *filter(os.path.isdir, folders)]))


def _offers_version_4() -> bool:
    return _Finder.up_to >= 4 and not _installed("flash_attn.cute", _installed_folders("flash_attn", None))


def _later_versions() -> list[str]:
    return ["FA3"] * (_Finder.up_to >= 3) + ["FA4"] * _offers_version_4()


def _attribute_of_folder(folder: ModuleType, name: str) -> Any:
    """A folder's `__getattr__`. Only `flash_attn` itself has functions, which import torch."""
    if (submodule := sys.modules.get(f"{folder.__name__}.{name}")) is not None:
        return submodule
    ours = sys.modules[_OURS]
    if folder.__name__ != "flash_attn" or name not in (*ours.__all__, "flash_attn_interface"):
        raise missing.attribute_error(folder.__name__, name, sys._getframe(1))
    setattr(folder, name, getattr(ours, name))
    return getattr(folder, name)


class _Finder:
    """An import finder and loader, which `importlib.metadata` also asks for distributions."""

    up_to = 2
    gives_metadata = False

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith("flash_attn"):
            return None
        if name not in _NAMES or _NAMES[name] > cls.up_to:
            top, dot, _ = name.partition(".")
            is_inside_ours = dot and top in _FOLDERS and _FOLDERS[top] <= cls.up_to
            if is_inside_ours and missing.is_import(sys._getframe(1)) and not _installed(name, path):
                raise missing.module_error(name)
            return None
        if name in _UNLESS_INSTALLED and name != "flash_attn.cute.interface" and _installed(name, path):
            return None
        if name == "flash_attn.cute.interface" and not _offers_version_4():
            return None
        spec = ModuleSpec(name, cls, origin=__file__)  # type: ignore[arg-type]
        if name in _FOLDERS or name == "flash_attn.cute":
            spec.submodule_search_locations = _installed_folders(name, path)
        spec.has_location = True
        return spec

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        name = module.__name__
        if name == "flash_attn":
            ours = sys.modules[_OURS]
            vars(module).update(__version__=FLASH_ATTN_VERSION, __all__=ours.__all__, __dir__=ours.__dir__)
        if name in _FOLDERS:
            vars(module)["__getattr__"] = functools.partial(_attribute_of_folder, module)
        elif name == "flash_attn.cute":  # not our package itself, whose submodules would load twice
            ours = importlib.import_module(f"ptxwheel.{name}")
            vars(module).update({each: getattr(ours, each) for each in (*ours.__all__, "__version__")})
            vars(module).update(interface=ours.interface, __getattr__=missing.attributes_of(name))
        else:
            ours = sys.modules[name] = importlib.import_module(_RENAMED.get(name, f"ptxwheel.{name}"))
            vars(ours).setdefault("__getattr__", missing.attributes_of(name))

    @classmethod
    def find_distributions(cls, context: object = None) -> Iterable[object]:
        # A tool that searches folders of its own choice, as pip does, should see only what is really there.
        if not cls.gives_metadata or getattr(context, "path", sys.path) is not sys.path:
            return []
        from ptxwheel.flash_attn.metadata import StandIn  # importlib.metadata is slow to import

        versions = {
            2: StandIn("flash_attn", FLASH_ATTN_VERSION, ["flash_attn", "flash_attn_2_cuda"]),
            3: StandIn("flash_attn_3", FLASH_ATTN_3_VERSION, ["flash_attn_interface", "flash_attn_3"]),
            4: StandIn("flash_attn_4", FLASH_ATTN_4_VERSION, ["flash_attn"]),
        }
        return [
            each
            for version, each in versions.items()
            if version <= cls.up_to
            and each.is_named(getattr(context, "name", None))
            and (version < 4 or _offers_version_4())
        ]
