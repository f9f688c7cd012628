"""Turns flash-attn's arguments into fattn's, for both of its interfaces."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.torch.calls import append, require_tensors
from ptxwheel.torch.compatibility import number
from ptxwheel.torch.operators import attention_backward


def scoring(
    scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Tensor | None = None
) -> dict[str, Any]:
    """flash-attn takes tensors for all of these numbers, and waits for their values."""
    if isinstance(window_size, Tensor):
        window_size = window_size.tolist()
    try:
        left, right = (-1, -1) if window_size is None else window_size
    except (TypeError, ValueError):
        raise ArgumentError(f"window_size must be (left, right), not {window_size!r}") from None
    left, right = number(left, "window_size"), number(right, "window_size")
    softcap = number(softcap, "softcap")
    return {
        "scale": number(scale, "softmax_scale"),
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "alibi_slopes": slopes,
    }


def sequences(starts_q: Any, starts_k: Any, longest_q: Any, longest_k: Any) -> dict[str, Any]:
    return {
        "cu_seqlens_q": starts_q,
        "cu_seqlens_k": starts_k,
        "max_seqlen_q": number(longest_q, "max_seqlen_q"),
        "max_seqlen_k": number(longest_k, "max_seqlen_k"),
    }


def unpack(packed: Tensor, parts: str, outer: str) -> Any:
    """The views of a tensor of `[outer, parts, heads, head size]`. `parts` is "kv" or "qkv"."""
    require_tensors(**{parts: packed})
    if packed.dim() != len(outer.split(",")) + 3 or packed.shape[-3] != len(parts):
        raise ArgumentError(
            f"{parts} must be [{outer}, {len(parts)}, heads, head size], not {list(packed.shape)}"
        )
    return packed.unbind(-3)


def write_gradients(
    targets: Sequence[Tensor | None], d_out: Tensor, forward: Sequence[Tensor], options: dict[str, Any]
) -> Tensor:
    """A private backward function: fills dq, dk and dv, given `forward`, which is q, k, v, out and lse.

    flash-attn returns a workspace of its kernels, for which an empty tensor stands in.
    """
    q, k, v, out, lse = forward
    require_tensors(dout=d_out, q=q, k=k, v=v, out=out, softmax_lse=lse)
    with torch.no_grad():
        found = attention_backward(d_out, None, out, lse, q, k, v, **options)
        for name, target, gradient in zip("qkv", targets, found, strict=False):
            if target is None:
                continue
            if target.shape != gradient.shape:
                raise ArgumentError(
                    f"d{name} has shape {list(target.shape)} and must be {list(gradient.shape)}, like {name}"
                )
            target.copy_(gradient)
    return lse.new_empty(0)


def update_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """Append k and v, if given, and leave the caches' lengths in `options`. Returns q and the caches to read.

    `options` come from `scoring`, with the caller's `kv_lengths`, `kv_batch_index` and `block_table`.
    """
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    lengths, rows, table = options["kv_lengths"], options["kv_batch_index"], options["block_table"]
    starts = options.get("cu_seqlens_q")
    if q.dim() != (4 if starts is None else 3) or k_cache.dim() != 4:
        raise ArgumentError(
            f"q and k_cache need {'four' if starts is None else 'three and four'} dimensions, "
            f"but have {q.dim()} and {k_cache.dim()}"
        )
    batch = q.shape[0] if starts is None else starts.shape[0] - 1
    if table is None and rows is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if isinstance(lengths, Tensor) and lengths.dim() == 0:
        lengths = lengths.to(q.device, torch.int32).expand(batch)
    elif isinstance(lengths, (numbers.Integral, torch.SymInt)):
        _check_room(lengths, k, k_cache, table)
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    elif lengths is not None and not isinstance(lengths, Tensor):
        raise ArgumentTypeError(f"cache_seqlens must be an int or a tensor, not {type(lengths).__name__}")

    if k is not None or v is not None or cos is not None or sin is not None:
        if k is None or v is None or lengths is None:
            raise ArgumentError("appending and rotary embedding need all of k, v and cache_seqlens")
        q, lengths = append(
            k_cache,
            v_cache,
            k,
            v,
            lengths,
            q=q,
            rotary_cos=cos,
            rotary_sin=sin,
            rotary_interleaved=interleaved,
            rotate_q_in_sequence=options["causal"] or options["window"] is not None,
            block_table=table,
            kv_batch_index=rows,
            k_scale=options.get("k_scale"),
            v_scale=options.get("v_scale"),
        )
    options["kv_lengths"] = lengths
    return q, k_cache, v_cache


def _check_room(length: Any, k: Tensor | None, k_cache: Tensor, block_table: Tensor | None) -> None:
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    new = 0 if k is None else k.shape[1]
    if length < 0 or length + new > room:
        raise ArgumentError(
            f"cache_seqlens is {length} and k adds {new}, but the cache holds 0 to {room} keys"
        )
