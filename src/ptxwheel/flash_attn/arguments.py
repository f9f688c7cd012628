"""Turns flash-attn's arguments into fattn's, for both of its interfaces."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.torch import modes
from ptxwheel.torch.attention_ops.callers_names import Names, as_text
from ptxwheel.torch.attention_ops.operators import attention_backward
from ptxwheel.torch.calls import append, require_tensors
from ptxwheel.torch.compatibility import number

# What flash-attn calls fattn's arguments in all of its functions. Some of them have more names of their own.
NAMES = {"scale": "softmax_scale", "dropout": "dropout_p", "k_scale": "k_descale", "v_scale": "v_descale"}
CACHE_NAMES = {
    **NAMES,
    "k": "k_cache",
    "v": "v_cache",
    "kv_lengths": "cache_seqlens",
    "kv_starts": "cache_leftpad",
    "kv_batch_index": "cache_batch_idx",
}
USED_KEYS_NAMES = {**NAMES, "kv_lengths": "seqused_k", "kv_starts": "leftpad_k"}
_LARGEST_LENGTH = 2**31 - 1
_INTEGERS = (int, torch.SymInt, numbers.Integral)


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
    if not (isinstance(left, _INTEGERS) and isinstance(right, _INTEGERS)):
        raise ArgumentTypeError(f"window_size must be two integers, not {window_size!r}")
    softcap = number(softcap, "softcap")
    return {
        "scale": number(scale, "softmax_scale"),
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "alibi_slopes": slopes,
        "names": NAMES,
    }


def sequences(starts_q: Any, starts_k: Any, longest_q: Any, longest_k: Any) -> dict[str, Any]:
    return {
        "cu_seqlens_q": starts_q,
        "cu_seqlens_k": starts_k,
        "max_seqlen_q": number(longest_q, "max_seqlen_q"),
        "max_seqlen_k": number(longest_k, "max_seqlen_k"),
    }


def use_keys(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], drops: bool = False
) -> tuple[Tensor, Tensor]:
    """Let `seqused_k` alone end each sequence's keys, as in flash-attn. Returns the k and v to read.

    `cu_seqlens_k` then says only where packed keys start, so sequences may share them. To fattn it also says
    where they end, which training needs, since each key's gradient comes from one sequence.
    """
    starts, used, padding = options["cu_seqlens_k"], options["kv_lengths"], options.get("kv_starts")
    if starts is None or used is None:
        return k, v
    require_tensors(q=q, k=k, v=v)
    if options.get("block_table") is not None:
        options["cu_seqlens_k"] = None
        return k, v
    if drops or options.get("kv_batch_index") is not None or modes.wants_gradient((q, k, v)):
        return k, v
    batch = _batch(q, options)
    vectors = [(starts, batch + 1), (used, batch), (used if padding is None else padding, batch)]
    if k.dim() != 3 or not all(_is_index_vector(each, size, q) for each, size in vectors):
        return k, v  # fattn says what is wrong
    first = starts[:-1]
    options.update(
        cu_seqlens_k=None,
        kv_batch_index=torch.zeros_like(first),
        kv_starts=first if padding is None else first + padding,
        kv_lengths=first + used,
    )
    return k[None], v[None]


def _batch(q: Tensor, options: dict[str, Any]) -> Any:
    starts = options.get("cu_seqlens_q")
    if starts is None:
        return q.shape[0]
    require_tensors(cu_seqlens_q=starts)
    return starts.numel() - 1


def _is_index_vector(vector: Any, size: Any, q: Tensor) -> bool:
    is_int32 = isinstance(vector, Tensor) and vector.dtype == torch.int32
    return is_int32 and vector.shape == (size,) and vector.device == q.device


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
    options["names"] = as_text({**options["names"], "d_out": "dout", "lse": "softmax_lse"})
    with torch.no_grad():
        found = attention_backward(d_out, None, out, lse, q, k, v, **options)
        for name, target, gradient in zip("qkv", targets, found, strict=False):
            if target is not None:
                write_into(target, gradient, f"d{name}")
    return lse.new_empty(0)


def write_into(target: Tensor, result: Tensor, name: str) -> Tensor:
    """`copy_`, which by itself would repeat the result to fit another shape, or round it to another type."""
    require_tensors(**{name: target})
    if target.shape != result.shape:
        raise ArgumentError(f"{name} has shape {list(target.shape)} and must be {list(result.shape)}")
    if torch.promote_types(target.dtype, result.dtype) != target.dtype:
        raise ArgumentTypeError(
            f"{name} is {target.dtype}, which cannot hold the result: make it {result.dtype}"
        )
    return target.copy_(result)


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
    new_names: Sequence[str] = ("k", "v"),
) -> tuple[Tensor, Tensor, Tensor]:
    """Append k and v, if given, and leave the caches' lengths in `options`. Returns q and the caches to read.

    `options` come from `scoring`, with the caller's `kv_lengths`, `kv_batch_index` and `block_table`.
    `new_names` are what the caller calls k and v.
    """
    names = options["names"]
    names = {**names, "k_cache": names.get("k", "k"), "v_cache": names.get("v", "v")}
    names["k"], names["v"] = new_names
    require_tensors(**{"q": q, names["k_cache"]: k_cache, names["v_cache"]: v_cache})
    lengths, rows, table = options["kv_lengths"], options["kv_batch_index"], options["block_table"]
    is_packed = options.get("cu_seqlens_q") is not None
    if q.dim() != (3 if is_packed else 4) or k_cache.dim() != 4:
        raise ArgumentError(
            f"q and {names['k_cache']} need {'three and four' if is_packed else 'four'} dimensions, "
            f"but have {q.dim()} and {k_cache.dim()}"
        )
    batch = _batch(q, options)
    if table is None and rows is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if isinstance(lengths, Tensor) and lengths.dim() == 0:
        if lengths.dtype != torch.int32 and not lengths.is_floating_point():
            lengths = lengths.long().clamp(-1, _LARGEST_LENGTH).int()
        lengths = lengths.to(q.device).expand(batch)
    elif isinstance(lengths, _INTEGERS):
        _check_room(lengths, k, k_cache, table, names)
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    elif lengths is not None and not isinstance(lengths, Tensor):
        raise ArgumentTypeError(
            f"{names['kv_lengths']} must be an int or a tensor, not {type(lengths).__name__}"
        )

    if k is not None or v is not None or cos is not None or sin is not None:
        if k is None or v is None or lengths is None:
            raise ArgumentError(
                f"appending and rotary embedding need all of {names['k']}, {names['v']} "
                f"and {names['kv_lengths']}"
            )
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
            names=names,
        )
    options["kv_lengths"] = lengths
    return q, k_cache, v_cache


def _check_room(
    length: Any, k: Tensor | None, k_cache: Tensor, block_table: Tensor | None, names: Names
) -> None:
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    new = 0 if k is None else k.shape[1]
    if length < 0 or length + new > room:
        raise ArgumentError(
            f"{names['kv_lengths']} is {length} and {names['k']} adds {new}, "
            f"but the cache holds 0 to {room} keys"
        )
