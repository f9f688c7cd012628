"""Flash attention's host side. `load_kernel("fattn")` returns a `FlashAttention`.

A call passes through three packages. `check` validates its arguments, `planning` chooses a tile and a
schedule without touching a device, and `launch` packs the parameters and starts the kernels.
"""

from ptxwheel.fattn.interface import FlashAttention
from ptxwheel.fattn.prepared_mask import PreparedMask, prepared_layout

__all__ = ["FlashAttention", "PreparedMask", "prepared_layout"]
