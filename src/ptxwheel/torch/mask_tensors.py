"""The masks that PyTorch's attention takes, where they differ from fattn's."""

import math
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn import PreparedMask, prepared_layout

HIDDEN = -65504.0  # the kernels take this value, and any lower one, to hide a key


def is_causal_bias(mask: object) -> bool:
    """Whether it is from `torch.nn.attention.bias`: a tensor in name, whose memory holds nothing."""
    return isinstance(mask, Tensor) and type(mask).__module__ == "torch.nn.attention.bias"


def is_block_mask(mask: object) -> bool:
    """Whether it is FlexAttention's, whose module is slow to import."""
    return hasattr(mask, "kv_num_blocks")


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


def unprepared(mask: PreparedMask) -> Tensor:
    """A prepared mask as an additive tensor again, with -inf for each hidden key."""
    if mask.values.dtype == torch.int32:
        raise UnsupportedError(
            "this call needs a dense mask, and attn_mask was prepared from a BlockMask: pass a boolean tensor"
        )
    *rows, columns = mask.shape
    pitch = prepared_layout((2, columns))[0][0] - prepared_layout((1, columns))[0][0]
    values = mask.values[: math.prod(rows) * pitch].view(*rows, pitch)[..., :columns]
    return values.clone()  # autograd cannot save a view of a tensor from inference mode
