"""gelu(x + bias) in one kernel, with gradients."""

import torch

from bias_gelu._C import forward  # importing it also registers the operators

__all__ = ["bias_gelu", "forward"]


def bias_gelu(
    x: torch.Tensor, bias: torch.Tensor | None = None, *, approximate: bool = False
) -> torch.Tensor:
    """`bias` is added along the last dimension. `approximate` uses tanh in place of the error function."""
    return torch.ops.bias_gelu.forward(x, bias, approximate)


@torch.library.register_fake("bias_gelu::forward")
def _(x, bias, approximate):
    return x.new_empty(x.shape)


@torch.library.register_fake("bias_gelu::backward")
def _(y_grad, x, bias, approximate):
    return x.new_empty(x.shape), x.new_empty(x.shape[-1])


def _remember(ctx, inputs, output):
    x, bias, ctx.approximate = inputs
    ctx.save_for_backward(x, bias)


def _gradients(ctx, y_grad):
    x, bias = ctx.saved_tensors
    x_grad, bias_grad = torch.ops.bias_gelu.backward(y_grad, x, bias, ctx.approximate)
    return x_grad, None if bias is None else bias_grad, None


torch.library.register_autograd("bias_gelu::forward", _gradients, setup_context=_remember)
