"""`torch.nn.attention.flex_attention.flex_attention` over fattn, with no compiler."""

from typing import Any

from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.torch import fallback, modes
from ptxwheel.torch.calls import require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, autocast
from ptxwheel.torch.mask_tensors import is_block_mask
from ptxwheel.torch.sdpa.shapes import memory_order

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "block_mask"}


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's function, on `[batch, heads, length, head size]`. A `score_mod` goes to PyTorch's own.

    A `BlockMask` is prepared at its first use, which waits for the GPU, and again only if it changes.
    `block_mask` may also come from `prepare_mask`. `kernel_options` steer only PyTorch's kernels.
    """
    from torch.nn.attention import flex_attention as pytorch  # it imports the compiler, which is slow

    require_tensors(query=query, key=key, value=value)
    if not (block_mask is None or isinstance(block_mask, PreparedMask) or is_block_mask(block_mask)):
        raise ArgumentTypeError(
            f"block_mask must be a BlockMask or be prepared, not {type(block_mask).__name__}"
        )
    if return_lse and return_aux is not None:
        raise ArgumentError("return_lse and return_aux both say what to return: pass only return_aux")
    q, k, v = autocast(query, key, value)
    if reason := _why_not_kernels(q, k, v, score_mod, return_aux):
        if isinstance(block_mask, PreparedMask):
            raise UnsupportedError(
                f"this call needs PyTorch's attention, because {reason}: pass the BlockMask"
            )
        fallback.report(reason)
        return pytorch.flex_attention(
            query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options,
            return_aux=return_aux,
        )  # fmt: skip

    if not q.dim() == k.dim() == v.dim() == 4 or not (enable_gqa or q.shape[1] == k.shape[1]):
        raise ArgumentError(
            f"query, key and value have shapes {[list(each.shape) for each in (q, k, v)]}: they must be "
            "[batch, heads, length, head size], and for grouped heads pass enable_gqa=True"
        )
    if k.shape[0] == v.shape[0] == 1:  # as for a paged cache, which all sequences share
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    if is_block_mask(block_mask):
        block_mask = _prepared(block_mask, q, k)
    has_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    heads_inside = memory_order(q) == [0, 2, 1]
    result = attention_of_any_head_size(
        q, k, v, mask=block_mask, scale=scale, return_lse=has_lse, layout="bhsd",
        out_layout="bshd" if heads_inside else "bhsd", names=_NAMES,
    )  # fmt: skip
    out, lse = result if has_lse else (result, None)
    out = out.transpose(1, 2) if heads_inside else out
    if return_aux is not None:
        return out, pytorch.AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _why_not_kernels(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, return_aux: Any) -> str | None:
    if score_mod is not None:
        return "the kernels cannot run a score_mod. ptxwheel.torch.attention has softcap, ALiBi and biases"
    if return_aux is not None and return_aux.max_scores:
        return "the kernels do not return max_scores"
    if reason := fallback.why_not_kernels((q, k, v), 0.0):
        return reason
    if not q.dtype == k.dtype == v.dtype:
        return "query, key and value have different types"
    return fallback.why_not_backward(q, k, v, None) if modes.wants_gradient((q, k, v)) else None


def _prepared(block_mask: Any, q: Tensor, k: Tensor) -> PreparedMask:
    from ptxwheel.torch.sparse_masks.memo import prepared_once

    if tuple(block_mask.seq_lengths) != (q.shape[2], k.shape[2]):
        raise ArgumentError(
            f"block_mask is for {block_mask.seq_lengths[0]} queries and {block_mask.seq_lengths[1]} keys, "
            f"but there are {q.shape[2]} and {k.shape[2]}: create one for these lengths"
        )
    prepared: PreparedMask = prepared_once(block_mask, q.shape[0], q.shape[1])
    return prepared
