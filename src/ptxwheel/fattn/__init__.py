"""Flash attention's host side. `load_kernel("fattn")` returns a `FlashAttention`.

A call is checked (`call`), planned by pure functions (`tiles`, `splits`, `plan`) and launched (`launch`).
Calls that differ only in their arrays' addresses share the first two steps.
"""

from ptxwheel.fattn.interface import FlashAttention
from ptxwheel.fattn.masks import PreparedMask, prepared_layout

__all__ = ["FlashAttention", "PreparedMask", "prepared_layout"]
