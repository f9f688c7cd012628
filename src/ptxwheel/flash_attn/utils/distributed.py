"""flash-attn's collectives over a tensor's first dimension. Gradients flow through all but the raw ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from ptxwheel.errors import ArgumentError

_Collective = Callable[[Tensor, Any], tuple[Tensor, Any]]


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The result, and with `async_op` the handle to wait on."""
    out = input_.new_empty(distributed.get_world_size(process_group) * len(input_), *input_.shape[1:])
    return out, distributed.all_gather_into_tensor(out, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    ranks = distributed.get_world_size(process_group)
    if len(input_) % ranks:
        raise ArgumentError(f"{len(input_)} rows cannot be shared equally among {ranks} ranks: pad them")
    out = input_.new_empty(len(input_) // ranks, *input_.shape[1:])
    return out, distributed.reduce_scatter_tensor(
        out, input_.contiguous(), group=process_group, async_op=async_op
    )


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """In place, if the tensor is contiguous."""
    out = input_.contiguous()
    return out, distributed.all_reduce(out, group=process_group, async_op=async_op)


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: Any, collective: _Collective, reverse: _Collective | None
    ) -> Tensor:
        ctx.group, ctx.reverse = group, reverse
        return collective(x, group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.reverse(gradient, ctx.group)[0] if ctx.reverse else gradient, None, None, None


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    return _Differentiable.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    return _Differentiable.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    """As in tensor parallelism, every rank is taken to compute the same loss from the sum."""
    return _Differentiable.apply(input_, process_group, all_reduce_raw, None)
