"""ptxwheel for PyTorch: attention, and operators from your own kernels. Both work under `torch.compile`."""

from ptxwheel.torch.attention_ops.operators import kernel
from ptxwheel.torch.calls import append, attention, merge, prepare_mask
from ptxwheel.torch.custom_ops.operator import custom_op
from ptxwheel.torch.fallback import FallbackWarning
from ptxwheel.torch.flex import flex_attention
from ptxwheel.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "FallbackWarning",
    "append",
    "attention",
    "custom_op",
    "flex_attention",
    "kernel",
    "merge",
    "prepare_mask",
    "scaled_dot_product_attention",
]
