"""The one forward pass behind the functions of FlashAttention-3 and flash-attn-4."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.flash_attn.arguments import trains, use_keys, write_into
from ptxwheel.flash_attn.pieces import cut_into_pieces
from ptxwheel.torch.calls import merge, require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, number

FP8 = torch.float8_e4m3fn


def is_fp8(tensor: object) -> bool:
    return getattr(tensor, "dtype", None) is FP8


def widened(tensor: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    """The kernels read fp8 only from a cache. Both 16-bit types hold every fp8 value."""
    return tensor.to(dtype) if is_fp8(tensor) else tensor


def scales(
    k: Tensor, v: Tensor, qv: Tensor | None, q_descale: Any, k_descale: Any, v_descale: Any
) -> dict[str, Any]:
    """fattn's scales for those of k and v that are fp8. As in FlashAttention-3, a missing one is 1."""
    found = {}
    for name, cache, descale in (("k", k, k_descale), ("v", v, v_descale)):
        if is_fp8(cache):
            found[f"{name}_scale"] = 1.0 if descale is None else descale
        elif descale is not None:
            raise UnsupportedError(f"{name}_descale is only for a {name} in float8_e4m3fn: leave it out")
    if q_descale is not None and "k_scale" not in found:
        raise UnsupportedError("q_descale is only for a k in float8_e4m3fn: leave it out")
    if found and qv is not None:
        raise UnsupportedError("ptxwheel takes no qv with an fp8 cache: convert k and v to q's type")
    return found


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    *,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    used_queries: Tensor | None = None,
    chunk: Any = 0,
    splits: Any = 1,
    return_lse: bool = False,
) -> Any:
    """`options` are fattn's. An fp8 q gives a result in bf16."""
    require_tensors(q=q, k=k, v=v)
    q = widened(q)
    if q_descale is not None:  # it too has a value for each KV head, and the scores are linear in both
        options["k_scale"] = q_descale * options["k_scale"]
    if qv is not None:  # the scores are q·k + qv·v, which is one product over both
        require_tensors(qv=qv)
        if qv.dtype != q.dtype:
            raise ArgumentTypeError(f"qv is {qv.dtype} and must be {q.dtype}, like q: cast it")
        if qv.shape != (shape := (*q.shape[:-1], v.shape[-1])):
            raise ArgumentError(f"qv has shape {list(qv.shape)} and must be {list(shape)}, like the result")
        q, k = torch.cat([q, qv], dim=-1), torch.cat([k, v], dim=-1)
        v = k[..., -v.shape[-1] :]
    options.update(num_splits=max(number(splits, "num_splits"), 0) or None, return_lse=bool(return_lse))
    if options.get("cu_seqlens_k") is not None:
        k, v = use_keys(q, k, v, options)
    chunk = number(chunk, "attention_chunk") or 0
    if used_queries is None and not chunk:
        return attention_of_any_head_size(q, k, v, **options)

    is_packed, tokens = options.get("cu_seqlens_q") is not None, q.shape[:2]
    q, k, v = cut_into_pieces(q, k, v, used_queries, chunk, trains(q, k, v, options), options)
    result = attention_of_any_head_size(q, k, v, **options)
    if is_packed:
        return result
    if not return_lse:
        return result.unflatten(0, tokens)
    return result[0].unflatten(0, tokens), result[1].unflatten(1, tokens).transpose(0, 1).contiguous()


def combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Join results over disjoint keys: `[parts, batch, length, heads, size]`, and the same less the size."""
    require_tensors(out_partial=out_partial, lse_partial=lse_partial)
    if out_partial.dim() < 4 or lse_partial.shape != out_partial.shape[:-1]:
        raise ArgumentError(
            f"out_partial has shape {list(out_partial.shape)} and lse_partial {list(lse_partial.shape)}: "
            "they must be [parts, batch, length, heads, head size] and [parts, batch, length, heads]"
        )
    joined, lse = merge(out_partial.unbind(), lse_partial.mT.unbind())
    joined = joined.to(out_dtype or (joined if out is None else out).dtype)
    return joined if out is None else write_into(out, joined, "out"), lse.mT
