"""ptxwheel's attention for PyTorch: eager, under `torch.compile`, and in CUDA graphs."""

from ptxwheel.torch.calls import append, attention, prepare_mask
from ptxwheel.torch.operators import kernel
from ptxwheel.torch.sdpa import scaled_dot_product_attention

__all__ = ["append", "attention", "kernel", "prepare_mask", "scaled_dot_product_attention"]
