"""The kernel as a torch operator, which works under `torch.compile`, in CUDA graphs and with autograd."""

import torch
from torch import Tensor

from ptxwheel.torch import custom_op
from rmsnorm import RMSNorm


@custom_op("rmsnorm::rms_norm", kernel="rmsnorm", package="rmsnorm", fake=lambda x, *_: x.new_empty(x.shape))
def rms_norm(kernel: RMSNorm, x: Tensor, weight: Tensor, eps: float = 1e-6, add_one: bool = False) -> Tensor:
    """`rms_norm(x, weight)` normalises the last axis of `x`. Callers do not pass `kernel`."""
    return kernel(x.contiguous(), weight.contiguous(), eps=eps, add_one=add_one)


@rms_norm.register_backward
def _gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, eps: float, add_one: bool
) -> tuple[Tensor, Tensor]:
    """In torch's own operations, which `torch.compile` fuses. It could call a second operator instead."""
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    normed, d_normed = x * scale, gradient * (weight.float() + float(add_one))
    d_x = scale * (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True))
    return d_x.to(x.dtype), (gradient * normed).sum_to_size(weight.shape).to(weight.dtype)
