"""One layer's step of continuous batching: a batch of packed requests over a paged cache."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.torch.calls import append
from ptxwheel.torch.compatibility import HEAD_SIZE_STEP, attention_of_any_head_size
from ptxwheel.torch.fallback import why_not_kernels
from ptxwheel.transformers.mask_patterns import window_of


def is_batch_step(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("write_index") is not None or kwargs.get("block_table") is not None


def step(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    options: dict[str, Any],
    kwargs: dict[str, Any],
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Update the cache, if the layer has not, and attend to its pages where that is possible.

    Returns the output, k and v. If the output is None, k and v now hold every request's keys and values,
    and `options` and `kwargs` describe an ordinary packed batch.
    """
    options["causal"] = True
    cache = kwargs.get("cache")
    if hasattr(cache, "key_cache"):
        return _step_on_indexed_cache(module, cache, q, k, v, sinks, options, kwargs)
    if kwargs.get("k_cache") is not None:
        return _decode_on_pages(q, k, v, sinks, options, kwargs), k, v
    if kwargs.get("block_table") is not None or isinstance(kwargs.get("cu_seq_lens_k"), dict):
        raise UnsupportedError(
            f"{type(module).__name__} does not give its attention function the paged cache, so it cannot do "
            "continuous batching: use model.generate()"
        )
    return None, k, v


def _choose_layer_type(layer_type: str, kwargs: dict[str, Any]) -> None:
    for name in ("cu_seq_lens_k", "max_length_k"):
        if isinstance(kwargs.get(name), dict):
            kwargs[name] = kwargs[name][layer_type]


def _decode_on_pages(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: dict[str, Any], kwargs: dict[str, Any]
) -> Tensor:
    """Each request has one new token. Requests that only pad the batch have no pages, and give zeros."""
    q, k, v = [x.permute(2, 0, 1, 3) for x in (q, k, v)]  # [requests, 1, heads, size]
    requests = q.shape[0]
    table, starts = kwargs["block_table"][:requests], kwargs["cu_seq_lens_k"][: requests + 1]
    k_cache, v_cache = kwargs["k_cache"], kwargs["v_cache"]
    lengths = starts.diff()
    append(k_cache, v_cache, k, v, lengths - 1, block_table=table)
    out = attention_of_any_head_size(
        q, k_cache, v_cache, sinks=sinks, kv_lengths=lengths, block_table=table, **options
    )
    return out.transpose(0, 1)


def _step_on_indexed_cache(
    module: Any,
    cache: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    options: dict[str, Any],
    kwargs: dict[str, Any],
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Older releases leave the cache to the attention function, and list the slot of each token."""
    layer = module.layer_idx
    window = cache.sliding_windows[layer]  # 1 stands for none
    options["window"] = None if window == 1 else window_of(window)
    for side in "qk":
        kwargs.setdefault(f"max_length_{side}", kwargs.get(f"max_seqlen_{side}"))
    _choose_layer_type("full_attention" if window == 1 else "sliding_attention", kwargs)
    group, place = cache.layer_index_to_group_indices[layer]
    slots, new_slots = kwargs["read_index"][group], kwargs["write_index"][group]

    # A sliding layer's new tokens overwrite keys that this step still needs, so it must read a copy.
    can_page = window == 1 and slots.numel() and not q.shape[-1] % HEAD_SIZE_STEP and k.shape == v.shape
    if not can_page or why_not_kernels((q, k, v), 0.0):
        k, v = cache.update(k, v, layer, kwargs["read_index"], kwargs["write_index"])
        return None, k.transpose(0, 1)[None], v.transpose(0, 1)[None]

    # With pages of one token, each request's slots are its row of a block table.
    k_cache, v_cache = cache.key_cache[place], cache.value_cache[place]
    k_cache[new_slots], v_cache[new_slots] = k[0].transpose(0, 1), v[0].transpose(0, 1)
    starts = kwargs["cu_seq_lens_k"].int()
    columns = starts[:-1, None] + torch.arange(kwargs["max_length_k"], device=slots.device)
    out = attention_of_any_head_size(
        q[0].transpose(0, 1),
        k_cache[:, None],
        v_cache[:, None],
        sinks=sinks,
        block_table=slots[columns.clamp(max=slots.shape[0] - 1)].int(),
        kv_lengths=starts.diff(),
        cu_seqlens_q=kwargs["cu_seq_lens_q"].int(),
        max_seqlen_q=kwargs["max_length_q"],
        **options,
    )
    return out[None], k, v
