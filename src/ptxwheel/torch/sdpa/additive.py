"""Gives PyTorch's results and gradients for an additive mask with rows that are far from zero.

In a row whose values are all very low, the kernels see no key and give 0. PyTorch, for which only -inf hides
a key, still takes the softmax. Subtracting such a row's maximum does not change that softmax, and it keeps
the log-sum-exp small, as the backward pass needs.

In a row that is lower still, PyTorch loses the scores to rounding. A query of zeros loses them too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.torch import modes
from ptxwheel.torch.compatibility import attention_of_any_head_size
from ptxwheel.torch.mask_tensors import collapsed

_FAR_FROM_ZERO = 2.0**10
_ABSORBS_SCORES = 2.0**26  # in fp32, adding a score to this leaves it as it was


def attention_as_pytorch_adds(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    """On `[batch, heads, length, head size]`. `options` are fattn's, and have a seed if they have dropout."""

    def attend(q: Tensor, k: Tensor, v: Tensor, values: Tensor) -> Tensor:
        return attention_of_any_head_size(q, k, v, mask=values.expand(mask.shape), **options)

    _require_broadcast(mask, q)
    if mask.numel() == 0:
        return attend(q, k, v, mask)
    values = collapsed(mask)
    highest = values.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    distance = highest.abs()
    values = values - highest * (distance >= _FAR_FROM_ZERO)
    if mask.dtype == torch.float16:  # too narrow to absorb a score
        return attend(q, k, v, values)
    keeps_scores = distance < _ABSORBS_SCORES
    if not modes.wants_gradient((q, k)):
        return attend(q * keeps_scores, k, v, values)

    # PyTorch's gradients still pass through the scores that it lost. So the zeros keep q's gradient, and a
    # second call, over keys of zeros, gives k's. It sees only those rows, so most of its tiles are skipped.
    lost = q.detach() * ~keeps_scores
    out = attend(q - lost, k, v, values)
    if not k.requires_grad:
        return out
    again = attend(lost, k - k.detach(), v.detach(), values.masked_fill(keeps_scores, -math.inf))
    return out + (again - again.detach())


def _require_broadcast(mask: Tensor, q: Tensor) -> None:
    if mask.dim() > 4 or any(
        a not in (1, b) for a, b in zip(mask.shape[-2::-1], q.shape[-2::-1], strict=False)
    ):
        raise ArgumentError(
            f"attn_mask has shape {list(mask.shape)}, which does not broadcast to "
            f"[batch, heads, queries] = {list(q.shape[:3])} and the keys"
        )
