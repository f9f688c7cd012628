"""FlashAttention-3's functions, with its arguments, defaults, shapes and meaning.

An argument that would change the result, and that the kernels cannot honour, raises UnsupportedError.
Those that only steer FlashAttention-3's speed are ignored: `pack_gqa`, `sm_margin`, `scheduler_metadata`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.flash_attn.aliases import FLASH_ATTN_3_VERSION as __version__  # noqa: F401
from ptxwheel.flash_attn.arguments import (
    CACHE_NAMES,
    NAMES,
    USED_KEYS_NAMES,
    scoring,
    sequences,
    unpack,
    update_cache,
    use_keys,
    write_gradients,
    write_into,
)
from ptxwheel.torch.calls import merge, require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, number

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_REMEDIES = {
    "attention_chunk": "give each chunk as a sequence of its own, or pass a mask to ptxwheel.torch.attention",
    "cu_seqlens_k_new": "append the same number of tokens to each sequence",
    "q_descale": "pass q in fp16 or bf16, with its scale applied",
    "rotary_seqlens": "rotate q and k before the call",
    "seqlens_rotary": "rotate q and k before the call",
    "sequed_q": "pack only the queries that are used",
    "seqused_q": "pack only the queries that are used",
}
_CACHE_NAMES = {**CACHE_NAMES, "block_table": "page_table"}
_FORWARD_NAMES = {**USED_KEYS_NAMES, "block_table": "page_table", "kv_batch_index": "kv_batch_idx"}
_BACKWARD_NAMES = {**NAMES, "kv_lengths": "sequed_k"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, head size]`. `return_attn_probs` adds the log-sum-exp."""
    _refuse(attention_chunk, q_descale=q_descale)
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(_scales(k, v, qv, k_descale, v_descale), deterministic=bool(deterministic))
    return _attend(q, k, v, qv, num_splits, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, length, 3, heads, size]`, or `[batch, length, heads, size]` with `num_heads_q`."""
    _refuse(attention_chunk, q_descale=q_descale)
    require_tensors(qkv=qkv)
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise ArgumentError(f"qkv has {qkv.shape[2]} heads, which is not {num_heads_q} + 2 x kv heads")
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], dim=2)
    else:
        q, k, v = unpack(qkv, "qkv", "batch, length")
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(_scales(k, v, None, k_descale, v_descale), deterministic=bool(deterministic))
    return _attend(q, k, v, None, 1, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on sequences packed as `[total, heads, head size]`."""
    _refuse(attention_chunk, q_descale=q_descale, seqused_q=seqused_q)
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), kv_lengths=seqused_k)
    options.update(_scales(k, v, qv, k_descale, v_descale), deterministic=bool(deterministic))
    options["names"] = USED_KEYS_NAMES
    k, v = use_keys(q, k, v, options)
    return _attend(q, k, v, qv, num_splits, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v`, rotated, into the caches at `cache_seqlens`, then attend to the caches."""
    _refuse(
        attention_chunk, q_descale=q_descale, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens
    )
    _refuse_packed_rotation(cu_seqlens_q, rotary_cos)
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(sequences(cu_seqlens_q, None, max_seqlen_q, None), names=_CACHE_NAMES)
    options.update(
        kv_lengths=cache_seqlens,
        kv_starts=cache_leftpad,
        kv_batch_index=cache_batch_idx,
        block_table=page_table,
    )
    options.update(_scales(k_cache, v_cache, qv, k_descale, v_descale))
    q, k, v = update_cache(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved, options)
    result = _attend(q, k, v, qv, num_splits, return_softmax_lse, options)
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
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


def get_scheduler_metadata(*arguments: Any, **options: Any) -> Tensor:
    """An empty tensor: the kernels divide their work without any."""
    return torch.empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: int | Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every form in one. Returns the output, the log-sum-exp, and two empty tensors for the splits' parts."""
    _refuse(
        attention_chunk, q_descale=q_descale,
        seqused_q=seqused_q, cu_seqlens_k_new=cu_seqlens_k_new, seqlens_rotary=seqlens_rotary,
    )  # fmt: skip
    _refuse_packed_rotation(cu_seqlens_q, rotary_cos)
    if softmax_scale is None and qv is not None:  # unlike the public functions, this one does not count qv
        softmax_scale = q.shape[-1] ** -0.5
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), names=_FORWARD_NAMES)
    options.update(
        kv_lengths=seqused_k, kv_starts=leftpad_k, kv_batch_index=kv_batch_idx, block_table=page_table
    )
    options.update(_scales(k, v, qv, k_descale, v_descale))
    if cu_seqlens_k is None:
        q, k, v = update_cache(
            q, k, v, k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, options, ("k_new", "v_new")
        )
    elif k_new is not None or v_new is not None or rotary_cos is not None:
        raise ArgumentError("new keys go into a cache with a row or pages for each sequence, not packed keys")
    k, v = use_keys(q, k, v, options)
    out, lse = _attend(q, k, v, qv, num_splits, True, options)
    return out if out_ is None else write_into(out_, out, "out_"), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # FlashAttention-3's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv, given the results of `_flash_attn_forward`."""
    _refuse(0, sequed_q=sequed_q)
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(kv_lengths=sequed_k, deterministic=bool(deterministic), names=_BACKWARD_NAMES)
    return write_gradients((dq, dk, dv), dout, (q, k, v, out, softmax_lse), options)


def _refuse(attention_chunk: int, **others: Tensor | None) -> None:
    given = [name for name, value in others.items() if value is not None]
    given += ["attention_chunk"] if attention_chunk else []
    if given:
        raise UnsupportedError(f"ptxwheel has no {given[0]}: {_REMEDIES[given[0]]}")


def _refuse_packed_rotation(cu_seqlens_q: Tensor | None, rotary_cos: Tensor | None) -> None:
    if cu_seqlens_q is not None and rotary_cos is not None:
        raise UnsupportedError("ptxwheel cannot rotate packed queries: rotate q and k before the call")


def _scales(k: Tensor, v: Tensor, qv: Tensor | None, *descales: Tensor | None) -> dict[str, Any]:
    """fattn's scales for those of k and v that are fp8. As in FlashAttention-3, a missing one is 1."""
    scales = {}
    for name, cache, descale in zip("kv", (k, v), descales, strict=True):
        if getattr(cache, "dtype", None) is torch.float8_e4m3fn:
            scales[f"{name}_scale"] = 1.0 if descale is None else descale
        elif descale is not None:
            raise UnsupportedError(f"{name}_descale is only for a {name} in float8_e4m3fn: leave it out")
    if scales and qv is not None:
        raise UnsupportedError("ptxwheel takes no qv with an fp8 cache: convert k and v to q's type")
    return scales


def _attend(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, splits: Any, return_lse: bool, options: dict[str, Any]
) -> Any:
    require_tensors(q=q, k=k, v=v)
    if qv is not None:  # the scores are q·k + qv·v, which is one product over both
        require_tensors(qv=qv)
        if qv.dtype != q.dtype:
            raise ArgumentTypeError(f"qv is {qv.dtype} and must be {q.dtype}, like q: cast it")
        if qv.shape != (shape := (*q.shape[:-1], v.shape[-1])):
            raise ArgumentError(f"qv has shape {list(qv.shape)} and must be {list(shape)}, like the result")
        q, k = torch.cat([q, qv], dim=-1), torch.cat([k, v], dim=-1)
        v = k[..., -v.shape[-1] :]
    splits = max(number(splits, "num_splits"), 0) or None
    return attention_of_any_head_size(q, k, v, num_splits=splits, return_lse=bool(return_lse), **options)
