"""The mask that a model makes once per forward pass, and hands to each layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ptxwheel.fattn import PreparedMask
from ptxwheel.torch import prepare_mask


class CausalMask(NamedTuple):
    """Causality, a sliding window and padding, with no array of queries x keys.

    `shape` and `ndim` make transformers pass it along as a finished mask.
    """

    shape: tuple[int, int, int, int]
    window: int | None
    kv_lengths: Tensor | None  # how much of a static cache is filled
    padding: Tensor | None  # [batch, 1, 1, keys], true where there is a token
    prepared_padding: PreparedMask | None

    @property
    def ndim(self) -> int:
        return 4


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | CausalMask | None = None,
    **kwargs: Any,
) -> CausalMask | Tensor | None:
    """The function for `AttentionMaskInterface`. A pattern that is not plainly causal becomes a tensor."""
    if isinstance(attention_mask, CausalMask):  # `generate` made it ahead of a compiled forward pass
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    filled = q_offset + q_length - kv_offset
    is_static = isinstance(filled, Tensor)
    if _is_plain_causal(mask_function, is_static, kwargs) and (is_static or filled <= kv_length):
        lengths = None
        if is_static or filled < kv_length:
            lengths = torch.zeros(batch_size, dtype=torch.int32, device=kwargs.get("device")) + filled
        # Keys past the end of the given mask are not yet in the cache, so they are no reason for a mask.
        padding = _key_padding(attention_mask, kv_length, kv_offset)
        prepared = None if padding is None else prepare_mask(padding)
        return CausalMask(shape, kwargs.get("local_size"), lengths, padding, prepared)

    if mask_function is masking_utils.bidirectional_mask_function and kwargs.get(
        "allow_is_bidirectional_skip"
    ):
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        padding = _key_padding(padded, kv_length, kv_offset)
        if padding is None:
            return None
        dtype = kwargs.get("dtype", torch.float32)
        return torch.where(padding, 0.0, torch.finfo(dtype).min).to(dtype).expand(shape)

    # Additive, since a model that works on its mask takes any implementation but SDPA to be like eager.
    return masking_utils.eager_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **kwargs
    )


def _is_plain_causal(mask_function: object, is_static: bool, kwargs: dict[str, Any]) -> bool:
    # A model forbids skipping when it adds a pattern or needs a tensor, and for a static cache's decoding.
    may_skip, window = kwargs.get("allow_is_causal_skip", True), kwargs.get("local_size")
    if window is None:
        return mask_function is masking_utils.causal_mask_function and (may_skip or is_static)
    config = kwargs.get("config")
    is_chunked = getattr(config, "attention_chunk_size", None) == window
    return bool(may_skip and not is_chunked and getattr(config, "sliding_window", None) == window)


def _key_padding(tokens: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    if tokens is None or (not is_tracing(tokens) and tokens.all()):
        return None
    tokens = masking_utils.prepare_padding_mask(tokens, kv_length, kv_offset)
    return tokens[:, None, None, kv_offset : kv_offset + kv_length].bool()


class _Preparation(NamedTuple):
    mask: PreparedMask
    identity: tuple[int, int]  # the model's configuration and the tensor's version
    layers: set[int]


_preparations = WeakIdKeyDictionary()


def prepared_once(mask: Tensor, layer: object) -> PreparedMask | Tensor:
    """A mask tensor, prepared by the first layer of a forward pass that uses it.

    Under inference mode nothing records a change in place. So a layer that comes back means a new pass.
    """
    if torch.compiler.is_compiling() or mask.requires_grad:
        return mask
    identity = id(getattr(layer, "config", layer)), -1 if mask.is_inference() else mask._version
    known: _Preparation | None = _preparations.get(mask)
    if known is None or known.identity != identity or id(layer) in known.layers:
        known = _preparations[mask] = _Preparation(prepare_mask(mask), identity, set())
    known.layers.add(id(layer))
    return known.mask
