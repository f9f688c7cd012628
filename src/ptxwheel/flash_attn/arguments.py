"""Turns flash-attn's arguments into fattn's, for both of its interfaces."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.torch import modes
from ptxwheel.torch.attention_ops.callers_names import as_text
from ptxwheel.torch.attention_ops.operators import attention_backward
from ptxwheel.torch.calls import require_tensors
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
INTEGERS = (int, torch.SymInt, numbers.Integral)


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
    if not (isinstance(left, INTEGERS) and isinstance(right, INTEGERS)):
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
    starts, used, padding = options["cu_seqlens_k"], options.get("kv_lengths"), options.get("kv_starts")
    if starts is None or used is None:
        return k, v
    require_tensors(q=q, k=k, v=v)
    if options.get("block_table") is not None:
        options["cu_seqlens_k"] = None
        return k, v
    if drops or options.get("kv_batch_index") is not None or trains(q, k, v, options):
        return k, v
    batch = batch_of(q, options)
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


def trains(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    return modes.wants_gradient(modes.tensors_among((q, k, v, options.get("sinks"))))


def capacity_of(k_cache: Tensor, block_table: Tensor | None) -> Any:
    """The most keys that one sequence can have."""
    return k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])


def batch_of(q: Tensor, options: dict[str, Any]) -> Any:
    starts = options.get("cu_seqlens_q")
    if starts is None:
        return q.shape[0]
    require_tensors(cu_seqlens_q=starts)
    return starts.numel() - 1


def _is_index_vector(vector: Any, size: Any, q: Tensor) -> bool:
    is_int32 = isinstance(vector, Tensor) and vector.dtype == torch.int32
    return is_int32 and vector.shape == (size,) and vector.device == q.device


def require_index_vectors(q: Tensor, size: Any, **vectors: Any) -> None:
    """None passes."""
    for name, vector in vectors.items():
        if vector is not None and not _is_index_vector(vector, size, q):
            require_tensors(**{name: vector})
            error = ArgumentError if vector.dtype == torch.int32 else ArgumentTypeError
            raise error(
                f"{name} is {vector.dtype} {list(vector.shape)} on {vector.device}, "
                f"and must be torch.int32 [{size}] on {q.device}"
            )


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A private backward function: gives dq, dk and dv, in the `targets` that are not None.

    `forward` is q, k, v, out and lse. The last result is empty, in place of a workspace of flash-attn's.
    """
    q, k, v, out, lse = forward
    require_tensors(dout=d_out, q=q, k=k, v=v, out=out, softmax_lse=lse)
    options["names"] = as_text({**options["names"], "d_out": "dout", "lse": "softmax_lse"})
    with torch.no_grad():
        found = attention_backward(d_out, None, out, lse, q, k, v, **options)
        dq, dk, dv = [
            gradient if target is None else write_into(target, gradient, f"d{name}")
            for name, target, gradient in zip("qkv", targets, found, strict=False)
        ]
    return dq, dk, dv, lse.new_empty(0)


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
