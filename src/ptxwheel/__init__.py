"""GPU kernels shipped as PTX, assembled on first use and cached.

>>> from ptxwheel import load_kernel
>>> fattn = load_kernel("fattn")  # doctest: +SKIP
"""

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
        KernelNotFoundError,
        NoDeviceError,
        TargetError,
        UnsupportedError,
    )
    from ptxwheel.function import Function
    from ptxwheel.kernel import Kernel, load_kernel
    from ptxwheel.module import Module
    from ptxwheel.warming import Warming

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
    "KernelNotFoundError",
    "Module",
    "NoDeviceError",
    "TargetError",
    "UnsupportedError",
    "Warming",
    "load_kernel",
]

_HOMES = {
    "Function": "function",
    "Kernel": "kernel",
    "Module": "module",
    "Warming": "warming",
    "load_kernel": "kernel",
} | {name: "errors" for name in __all__ if name.endswith("Error")}


def _installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("ptxwheel")
    except metadata.PackageNotFoundError:
        return "0+unknown"


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            value = _installed_version()
        elif name in _HOMES:
            from importlib import import_module

            value = getattr(import_module(f"ptxwheel.{_HOMES[name]}"), name)
        else:
            raise AttributeError(f"module 'ptxwheel' has no attribute {name!r}")
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
