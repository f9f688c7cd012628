"""What autograd does with the attention and merge operators. Compilers trace these functions."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.torch.attention_ops.arguments import Arguments
from ptxwheel.torch.attention_ops.callers_names import renamed
from ptxwheel.torch.custom_ops.operator import refused_gradient

_REMEDIES_FOR_CONSTANTS = {
    "mask": "detach it, or pass it to scaled_dot_product_attention, which has that gradient",
    "alibi_slopes": "detach it, or pass the bias that it stands for to scaled_dot_product_attention",
    "k_scale": "detach it",
    "v_scale": "detach it",
}


def save_attention(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.plain, ctx.unsaved, tensors = {}, None, {}
    for name, value in zip(Arguments._fields, inputs, strict=True):
        if not isinstance(value, Tensor):
            ctx.plain[name] = value
        elif value.is_inference():  # saving it would raise, even if no backward pass follows
            ctx.unsaved = name
        else:
            tensors[name] = value
    ctx.tensor_names = tuple(tensors)
    ctx.save_for_backward(*output, *tensors.values())


def attention_gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    # torch does not pass on the trailing arguments that have their default values.
    needed = dict(zip(Arguments._fields, ctx.needs_input_grad, strict=False))
    if d_out is None and d_lse is None:
        return (None,) * len(needed)
    if ctx.unsaved:
        name = renamed(ctx.unsaved, ctx.plain["names"])
        raise UnsupportedError(
            f"{name} was made under torch.inference_mode(), so attention could not keep it for the "
            "backward pass: clone it outside that mode"
        )
    out, lse, *tensors = ctx.saved_tensors
    given = Arguments(**ctx.plain, **dict(zip(ctx.tensor_names, tensors, strict=True)))
    if not given.return_lse:  # the operator was called directly, traced, or exported for inference
        given, d_lse = given._replace(return_lse=True), None
        lse = torch.ops.ptxwheel.attention(*given)[1]
    if d_out is None:
        d_out = torch.zeros_like(out)

    dq, dk, dv, d_sinks = torch.ops.ptxwheel.attention_backward(d_out, d_lse, out, lse, *given)
    found = {"q": dq, "k": dk, "v": dv, "sinks": d_sinks}
    for name, remedy in _REMEDIES_FOR_CONSTANTS.items():
        if needed.get(name):
            message = f"{name} requires a gradient, and attention has no backward pass for it: {remedy}"
            found[name] = refused_gradient(d_out, getattr(given, name), renamed(message, given.names))
    return tuple(found[name] if is_needed else None for name, is_needed in needed.items())


def refuse_second_derivatives(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise UnsupportedError(
        "ptxwheel's attention has no second derivatives: use PyTorch's own attention, with its math backend"
    )


def merge_gradients(
    gradients: tuple[Tensor, Tensor], outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str
) -> tuple[list[Tensor], list[Tensor]]:
    """Each row of the result is a sum of the parts' rows, weighted by the softmax of their log-sum-exps."""

    def turned(rows: Tensor) -> Tensor:
        """From the order of a log-sum-exp's axes to that of an output's, or back."""
        return rows.transpose(-1, -2) if layout == "bshd" else rows

    d_out, d_lse = gradients[0].float(), turned(gradients[1])
    logits = turned(torch.stack(list(lses)))
    empty = logits.isinf()
    # An empty part may hold NaN, and the softmax of a row that is empty in every part would make more.
    weights = logits.masked_fill(empty, -math.inf).masked_fill(empty.all(0), 0).softmax(0) * ~empty
    d_weights = torch.stack(
        [(d_out * out.masked_fill(empty[part, ..., None], 0)).sum(-1) for part, out in enumerate(outs)]
    )
    d_logits = weights * (d_weights - (weights * d_weights).sum(0) + d_lse)
    d_outs = [(weights[part, ..., None] * d_out).to(out.dtype) for part, out in enumerate(outs)]
    return d_outs, list(turned(d_logits.masked_fill(empty, 0)).unbind())
