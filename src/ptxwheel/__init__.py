"""GPU kernels shipped as PTX, assembled on first use and cached.

>>> from ptxwheel import load_kernel
>>> fattn = load_kernel("fattn")  # doctest: +SKIP
"""

# Importing typing alone would double the cost of importing this package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, overload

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
    from ptxwheel.fattn import FlashAttention
    from ptxwheel.host.library import load_library
    from ptxwheel.launch.function import Function
    from ptxwheel.launch.module import Module
    from ptxwheel.loader.foreign import load_ptx
    from ptxwheel.loader.kernel import Kernel
    from ptxwheel.loader.warming import Warming

    __version__: str

    # So that an editor completes attention's methods. Another kernel's class is known only at run time.
    @overload
    def load_kernel(
        name: Literal["fattn"], *, package: str | None = None, device: object = None, arch: object = None
    ) -> FlashAttention: ...
    @overload
    def load_kernel(
        name: str, *, package: str | None = None, device: object = None, arch: object = None
    ) -> Any: ...
    def load_kernel(
        name: str, *, package: str | None = None, device: object = None, arch: object = None
    ) -> Any:
        """Find an installed kernel and choose its target. Nothing is compiled until it is used."""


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
    "load_library",
    "load_ptx",
]

_HOMES = {
    "Function": "launch.function",
    "Kernel": "loader.kernel",
    "KernelFault": "errors",
    "Module": "launch.module",
    "Warming": "loader.warming",
    "load_kernel": "loader.kernel",
    "load_library": "host.library",
    "load_ptx": "loader.foreign",
} | {name: "errors" for name in __all__ if name.endswith("Error")}

# These are imported on first use as attributes. The adapters that need torch or transformers are not.
_SUBMODULES = (
    "arrays",
    "assemblers",
    "bundle",
    "cache",
    "cpu",
    "devices",
    "driver",
    "errors",
    "fattn",
    "flash_attn",
    "targets",
    "vulkan",
)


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
        elif name in _SUBMODULES:
            value = import_module(f"ptxwheel.{name}")
        else:
            raise AttributeError(f"module 'ptxwheel' has no attribute {name!r}")
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
