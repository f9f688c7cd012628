"""A stand-in for the flash-attn 2.8 package.

    from ptxwheel.flash_attn import flash_attn_func  # was: from flash_attn import flash_attn_func

Or call `install()`, after which `import flash_attn` gives this package's functions.
"""

from ptxwheel.flash_attn.aliases import FLASH_ATTN_VERSION as __version__  # noqa: F401
from ptxwheel.flash_attn.aliases import install as install

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ptxwheel.flash_attn.flash_attn_interface import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
    )

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

if not TYPE_CHECKING:
    # torch is imported only when a function is asked for: `ptxwheel run` calls `install` in every process.
    def __getattr__(name: str) -> object:
        if name not in __all__ and name != "flash_attn_interface":
            raise AttributeError(f"module 'ptxwheel.flash_attn' has no attribute {name!r}")
        from importlib import import_module

        interface = import_module("ptxwheel.flash_attn.flash_attn_interface")
        globals().update({each: getattr(interface, each) for each in __all__ if each not in globals()})
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
