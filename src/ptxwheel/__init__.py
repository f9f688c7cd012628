"""GPU kernels shipped as PTX, assembled on first use and cached.

>>> from ptxwheel import load_kernel
>>> fattn = load_kernel("fattn")  # doctest: +SKIP
"""

import sys

# Importing typing alone would double the cost of importing this package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ptxwheel.errors import (
        ArgumentError,
        ArgumentTypeError,
        AssemblyError,
        BundleError,
        DriverError,
        Error,
        KernelFault,
        KernelNotFoundError,
        NoDeviceError,
        TargetError,
        UnsupportedError,
    )
    from ptxwheel.launch.function import Function
    from ptxwheel.launch.module import Module
    from ptxwheel.loader.foreign import load_ptx
    from ptxwheel.loader.kernel import Kernel, load_kernel
    from ptxwheel.loader.warming import Warming

    __version__: str

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "AssemblyError",
    "BundleError",
    "DriverError",
    "Error",
    "Function",
    "Kernel",
    "KernelFault",
    "KernelNotFoundError",
    "Module",
    "NoDeviceError",
    "TargetError",
    "UnsupportedError",
    "Warming",
    "load_kernel",
    "load_ptx",
]

_HOMES = {
    "Function": "launch.function",
    "Kernel": "loader.kernel",
    "KernelFault": "errors",
    "Module": "launch.module",
    "Warming": "loader.warming",
    "load_kernel": "loader.kernel",
    "load_ptx": "loader.foreign",
} | {name: "errors" for name in __all__ if name.endswith("Error")}

# These are imported on first use as attributes. The adapters that need torch or transformers are not.
_SUBMODULES = (
    "arrays",
    "assemblers",
    "bundle",
    "cache",
    "cpu",
    "driver",
    "errors",
    "fattn",
    "flash_attn",
    "targets",
)


class _OldPaths:
    """Finds the modules that have moved. It comes last, so Python only asks it about missing modules."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if not name.startswith("ptxwheel.") or name == "ptxwheel._moved":
            return None
        from ptxwheel import _moved

        return _moved.find_spec(name)


sys.meta_path.append(_OldPaths)  # type: ignore[arg-type]


def _installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("ptxwheel")
    except metadata.PackageNotFoundError:
        return "0+unknown"


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            value = _installed_version()
        elif name in _HOMES:
            value = getattr(import_module(f"ptxwheel.{_HOMES[name]}"), name)
        elif name in _SUBMODULES or f"ptxwheel.{name}" in import_module("ptxwheel._moved").MOVED:
            value = import_module(f"ptxwheel.{name}")
        else:
            raise AttributeError(f"module 'ptxwheel' has no attribute {name!r}")
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
