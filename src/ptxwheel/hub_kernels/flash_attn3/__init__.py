"""kernels-community/flash-attn3."""

from ptxwheel import flash_attn_interface  # noqa: F401
from ptxwheel.flash_attn_interface import *  # noqa: F403
