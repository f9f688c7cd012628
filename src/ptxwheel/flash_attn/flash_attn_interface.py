"""flash-attn 2.8's functions, with its arguments, defaults, shapes and meaning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ptxwheel.flash_attn import extension
from ptxwheel.flash_attn.arguments import NAMES, scoring, sequences, unpack
from ptxwheel.flash_attn.extension import attend, cached_keys
from ptxwheel.flash_attn.kv_cache import update_cache
from ptxwheel.torch.compatibility import attention_of_any_head_size, number

flash_attn_gpu = extension
USE_TRITON_ROCM = False

_ONE_PACKING_NAMES = {
    **NAMES,
    "cu_seqlens_q": "cu_seqlens",
    "cu_seqlens_k": "cu_seqlens",
    "max_seqlen_q": "max_seqlen",
    "max_seqlen_k": "max_seqlen",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, head size]`. `causal` aligns to the bottom right."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` as `[batch, length, 2, heads, head size]`."""
    k, v = unpack(kv, "kv", "batch, length")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` as `[batch, length, 3, heads, head size]`."""
    q, k, v = unpack(qkv, "qkv", "batch, length")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on sequences packed as `[total, heads, head size]`. With `block_table`, k and v are pages."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), block_table=block_table)
    return attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` as `[total, 2, heads, head size]`."""
    k, v = unpack(kv, "kv", "total")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    return attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` as `[total, 3, heads, head size]`."""
    q, k, v = unpack(qkv, "qkv", "total")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    longest = number(max_seqlen, "max_seqlen")
    options.update(sequences(cu_seqlens, cu_seqlens, longest, longest), names=_ONE_PACKING_NAMES)
    return attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v`, rotated, into the caches at `cache_seqlens`, then attend to the caches.

    `cache_seqlens` itself is left as it is.
    """
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cached_keys(cache_seqlens, cache_batch_idx, cache_leftpad, block_table, num_splits))
    tensors = update_cache(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved, options)
    return attention_of_any_head_size(*tensors, return_lse=return_softmax_lse, **options)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What ring attention and diffusers call: (output, log-sum-exp, S_dmask, generator state)."""
    return extension.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left, window_size_right,
        softcap, return_softmax,
    )  # fmt: skip


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` on packed sequences, whose keys run from `leftpad_k` up to `seqused_k`."""
    return extension.varlen_fwd(
        q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes,
        max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal, window_size_left,
        window_size_right, softcap, return_softmax, None, num_splits,
    )  # fmt: skip


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. As ring attention needs, `out` and `softmax_lse` may cover more keys than k."""
    return extension.bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, deterministic, None, rng_state,
    )[3]  # fmt: skip


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` on packed sequences."""
    return extension.varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right,
        softcap, deterministic, None, rng_state,
    )[3]  # fmt: skip


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share one maximum in `S_dmask`. Here a whole row does."""
    return 2**30


# flash-attn's forms for `torch.compile`. Ours need no others.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
