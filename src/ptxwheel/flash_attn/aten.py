"""torch's flash attention operators, on our kernels. Its SDPA, nested tensors and `varlen_attn` call them.

Importing this must not import the torch adapter, which may be what is importing torch.
"""

import warnings
from typing import Any

import torch
from torch import Tensor


class Replacement:
    """The handle that `torch.nn.attention.activate_flash_attention_impl` keeps."""

    def __init__(self) -> None:
        self._library: Any = torch.library.Library("aten", "IMPL")
        operators = {
            "_flash_attention_forward": _forward,
            "_flash_attention_forward_no_dropout_inplace": _forward_into,
            "_flash_attention_backward": _backward,
        }
        # torch has none of its own for the CPU, and on ROCm "CUDA" is an AMD GPU.
        devices = ("CPU",) if torch.version.hip else ("CPU", "CUDA")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            for name, function in operators.items():
                for device in devices if hasattr(torch.ops.aten, name) else ():
                    self._library.impl(name, function, device)

    def remove(self) -> None:
        self._library._destroy()


def _window(left: int | None, right: int | None) -> dict[str, Any]:
    return {
        "window_size_left": -1 if left is None else left,
        "window_size_right": -1 if right is None else right,
    }


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    from ptxwheel.flash_attn import extension

    with torch.no_grad():
        out, lse, weights, state = extension.varlen_fwd(
            q, k, v, None, starts_q, starts_k, seqused_k, None, block_table, alibi_slopes,
            None if starts_q is None else max_q, None if starts_q is None else max_k, dropout_p, scale,
            is_causal=is_causal, return_softmax=return_debug_mask, num_splits=num_splits or 0,
            **_window(window_size_left, window_size_right),
        )  # fmt: skip
        return (
            _laid_out_like(q, out),
            lse,
            state.view(torch.uint64),
            state.new_zeros(()).view(torch.uint64),
            weights,
        )


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    from ptxwheel.flash_attn.arguments import write_into

    result, lse, *_ = _forward(*arguments, **options)
    write_into(out.detach(), result, "out")
    return lse


def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    from ptxwheel.flash_attn import extension

    *gradients, _ = extension.varlen_bwd(
        d_out, q, k, v, out, lse, None, None, None, starts_q, starts_k, None,
        None if starts_q is None else max_q, None if starts_q is None else max_k, dropout_p, scale,
        is_causal=is_causal, rng_state=rng_state.view(torch.int64) if dropout_p else None,
        **_window(window_size_left, window_size_right),
    )  # fmt: skip
    return tuple(map(_laid_out_like, (q, k, v), gradients))


def _laid_out_like(model: Tensor, result: Tensor) -> Tensor:
    """Compiled code relies on the strides that torch's own operators give."""
    if model.is_contiguous() or model.shape != result.shape:
        return result
    laid_out = torch.empty_like(model)
    return result if laid_out.stride() == result.stride() else laid_out.copy_(result)
