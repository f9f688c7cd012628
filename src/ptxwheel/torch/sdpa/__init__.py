"""`torch.nn.functional.scaled_dot_product_attention` over fattn."""

from ptxwheel.torch.sdpa.function import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
