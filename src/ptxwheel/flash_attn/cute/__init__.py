"""A stand-in for flash-attn-4's `flash_attn.cute`."""

from ptxwheel.flash_attn.aliases import FLASH_ATTN_4_VERSION as __version__  # noqa: F401
from ptxwheel.flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
