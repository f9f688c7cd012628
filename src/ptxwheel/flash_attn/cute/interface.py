"""flash-attn-4's functions, with its arguments, defaults, shapes and meaning.

Both return (output, log-sum-exp). The second is None unless it is asked for or an input requires a gradient.
Arguments that only steer flash-attn-4's speed are ignored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.options import MAX_QK_SIZE, MAX_V_SIZE
from ptxwheel.flash_attn import later_versions
from ptxwheel.flash_attn.arguments import NAMES, scoring, sequences
from ptxwheel.torch import modes

_NAMES = {**NAMES, "kv_lengths": "seqused_k", "block_table": "page_table", "sinks": "learnable_sink"}
_IN_THE_DSL = "it is written in flash-attn-4's CuTe DSL. Use ptxwheel.torch.flex_attention"
_BLOCKS = "its lists go with a function in the CuTe DSL. Give a BlockMask to ptxwheel.torch.flex_attention"
_REFUSED = {
    "score_mod": _IN_THE_DSL,
    "score_mod_bwd": _IN_THE_DSL,
    "mask_mod": _IN_THE_DSL,
    "block_sparse_tensors": _BLOCKS,
    "block_sparse_tensors_bwd": _BLOCKS,
    "gather_kv_indices": "the kernels gather no keys for each query. Give ptxwheel.torch.attention a mask",
    "scales": "pass fp8 scales to the functions of flash_attn_interface",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: None = None,
    score_mod_bwd: None = None,
    mask_mod: None = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    block_sparse_tensors: None = None,
    block_sparse_tensors_bwd: None = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on `[batch, length, heads, head size]`. `learnable_sink` is `[heads]`, and has a gradient."""
    _refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, learnable_sink=learnable_sink, softcap=softcap, num_splits=num_splits,
        deterministic=deterministic, score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors, return_lse=return_lse, scales=scales,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: None = None,
    score_mod_bwd: None = None,
    mask_mod: None = None,
    block_sparse_tensors: None = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each of q and k is packed if it has its `cu_seqlens`. With `page_table`, k and v are pages."""
    _refuse(
        score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors, gather_kv_indices=gather_kv_indices, scales=scales,
    )  # fmt: skip
    if isinstance(window_size, (tuple, list)):
        window_size = [-1 if side is None else side for side in window_size]
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), names=_NAMES)
    options.update(kv_lengths=seqused_k, block_table=page_table, sinks=learnable_sink)
    options.update(later_versions.scales(k, v, qv, None, None, None), deterministic=bool(deterministic))
    inputs = modes.tensors_among((q, k, v, qv, learnable_sink))
    has_lse = return_lse or any(each.requires_grad for each in inputs)
    # With MLA's latent cache, flash-attn-4 has the heads last in the log-sum-exp.
    is_latent = qv is not None or (k is v and v.shape[-1] == 512)
    if q is None and k is None and qv is not None:
        q, k, qv = qv, v, None
    result = later_versions.attend(
        q, k, v, options, qv=qv, used_queries=seqused_q, splits=num_splits, return_lse=has_lse
    )
    if not has_lse:
        return result, None
    return result[0], result[1].mT.contiguous() if is_latent else result[1]


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Join results over disjoint keys. Every row is joined, so the three index vectors are not needed."""
    joined, lse = later_versions.combine(out_partial, lse_partial, out, out_dtype)
    return joined, lse if return_lse else None


def _validate_head_dims(head_dim: int, head_dim_v: int, compute_capability: int, alignment: int) -> None:
    """Libraries call this to choose a version of flash-attn, and expect an AssertionError."""
    if not (0 < head_dim <= MAX_QK_SIZE and 0 < head_dim_v <= MAX_V_SIZE):
        raise AssertionError(
            f"ptxwheel takes head sizes up to {MAX_QK_SIZE}, and {MAX_V_SIZE} for the values"
        )


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(
                f"ptxwheel takes no {name}: {_REFUSED[name]}, or install flash-attn-4, which ptxwheel leaves "
                "as it is."
            )
