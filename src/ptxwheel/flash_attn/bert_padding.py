"""flash-attn's helpers that take the padding out of a batch and put it back. Gradients flow through them."""

import sys
from typing import Any

import torch
from torch import Tensor

from ptxwheel.flash_attn import missing


def __getattr__(name: str) -> Any:
    """Libraries take einops' functions from here, since flash-attn's module imports them."""
    if name not in ("rearrange", "repeat"):
        raise missing.attribute_error("flash_attn.bert_padding", name, sys._getframe(1))
    try:
        import einops
    except ModuleNotFoundError:
        message = f"{name} is einops', which flash-attn installs and ptxwheel does not: pip install einops"
        raise ModuleNotFoundError(message, name="einops") from None
    return getattr(einops, name)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The reverse of `index_first_axis`, with zeros in the other rows."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen rows, and the input for a residual connection."""
    return index_first_axis(input, indices), input


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `[batch, length, ...]` that either mask of `[batch, length]` marks.

    Returns the packed tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and
    how many tokens of each sequence `attention_mask` alone marks.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, where each row holds several sequences, and the mask's row lists their lengths."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`: `[batch, seqlen, ...]`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = lengths.max().item() if lengths.numel() else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, starts, longest
