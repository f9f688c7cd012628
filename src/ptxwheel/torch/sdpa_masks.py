"""The masks that PyTorch's attention takes, where they differ from fattn's."""

import math
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn import PreparedMask, prepared_layout

HIDDEN = -65504.0  # the kernels take this value, and any lower one, to hide a key
_NEARLY_HIDDEN = -60000.0
_ABSORBS_SCORES = -(2.0**26)  # in fp32, adding a score to this leaves it as it was


def is_causal_bias(mask: object) -> bool:
    """Whether it is from `torch.nn.attention.bias`: a tensor in name, whose memory holds nothing."""
    return isinstance(mask, Tensor) and type(mask).__module__ == "torch.nn.attention.bias"


def is_top_left(bias: Any) -> bool:
    """Whether a causal bias means the same as `is_causal=True`."""
    return bool(bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv)


def lower_triangle(queries: int, keys: int, diagonal: int, device: Any) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(diagonal)


def restricted(mask: Tensor | None, visible: Tensor) -> Tensor:
    """A boolean or additive mask that also hides what `visible` does."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)


def collapsed(mask: Tensor) -> Tensor:
    """With one element in each expanded dimension."""
    for axis in range(mask.dim()):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:
            mask = mask.narrow(axis, 0, 1)
    return mask


def unprepared(mask: PreparedMask, dtype: torch.dtype) -> Tensor:
    """A prepared mask as an additive tensor again."""
    *rows, columns = mask.shape
    pitch = prepared_layout((2, columns))[0][0] - prepared_layout((1, columns))[0][0]
    values = mask.values[: math.prod(rows) * pitch].view(*rows, pitch)[..., :columns]
    return restricted(values.to(dtype), values > HIDDEN)


def with_low_rows_raised(query: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A 4-D query and an additive mask on which the kernels give PyTorch's result.

    In a row whose values are all very low, the kernels see no key and give 0. PyTorch, for which only -inf
    hides a key, still takes the softmax. Raising such a row by its maximum does not change that softmax.
    If the row is so low that PyTorch loses the scores to rounding, a query of zeros loses them too.
    """
    if mask.dim() > 4 or any(
        a not in (1, b) for a, b in zip(mask.shape[-2::-1], query.shape[-2::-1], strict=False)
    ):
        raise ArgumentError(
            f"attn_mask has shape {list(mask.shape)}, which does not broadcast to "
            f"[batch, heads, queries] = {list(query.shape[:3])} and the keys"
        )
    if mask.numel() == 0:
        return query, mask
    values = collapsed(mask)
    highest = values.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    raised = values - highest * (highest <= _NEARLY_HIDDEN)
    return query * (highest > _ABSORBS_SCORES), raised.expand(mask.shape)
