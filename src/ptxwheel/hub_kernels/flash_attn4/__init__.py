"""kernels-community/flash-attn4."""

from ptxwheel.flash_attn.cute import flash_attn_func, flash_attn_varlen_func, interface  # noqa: F401
