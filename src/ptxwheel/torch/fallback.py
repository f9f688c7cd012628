"""Sends what the kernels do not cover to PyTorch's own attention, and says so once."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel import environment
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.options import MAX_BACKWARD_SIZE, MAX_DROPOUT_SIZE, MAX_QK_SIZE, MAX_V_SIZE
from ptxwheel.torch import modes
from ptxwheel.torch.calls import HALF_TYPES
from ptxwheel.torch.loaded_kernels import has_kernels, is_on_vulkan

# Not the name in torch.nn.functional, which a program may have pointed at our function.
pytorch_attention = getattr(
    getattr(torch._C, "_nn", None),
    "scaled_dot_product_attention",
    torch.ops.aten.scaled_dot_product_attention,
)

Attention = Callable[..., Tensor]
_reported: set[str] = set()


class FallbackWarning(UserWarning):
    """A call that ptxwheel's kernels do not cover ran on PyTorch's own attention."""


def attend_or_fall_back(
    on_kernels: Attention, on_pytorch: Attention, arguments: Sequence[Any], dropout: float
) -> Tensor:
    """Call one of two forms of the same attention, each of which applies the dropout itself.

    `arguments` are q, k, v, the mask or None, and any other tensors or None.
    """
    tensors = [each for each in arguments if each is not None]
    reason = why_not_kernels(tensors, dropout)
    if reason is None and modes.wants_gradient(tensors):
        reason = why_not_backward(*arguments[:4])
        if not dropout and not torch.compiler.is_compiling():  # so PyTorch can repeat the call later
            with torch.set_grad_enabled(reason is None):
                out = on_kernels(*arguments)
            return _GradientsByPyTorch.apply(out, reason, on_pytorch, *arguments)
        if reason is not None and not dropout:
            from ptxwheel.torch.while_compiling import run_untraced

            if run_untraced(_is_exporting):
                reason = None  # most exports are for inference, and a backward pass would say what it lacks
    if reason is None:
        return on_kernels(*arguments)
    report(reason)
    return on_pytorch(*arguments)


def _is_exporting() -> bool:
    """Where Dynamo itself traces this question, torch 2.11 answers yes for `torch.compile` too."""
    return bool(torch.compiler.is_exporting())


def why_not_backward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    """As `why_not_kernels`, for the backward pass of a call whose forward pass the kernels cover."""
    if mask is not None and mask.requires_grad:
        return "the mask requires a gradient, and the kernels have none for it"
    if is_on_vulkan(q):
        return "Vulkan has no backward pass"
    if _has_heads_above(MAX_BACKWARD_SIZE, q, v):
        return f"the kernels' backward pass takes head sizes up to {MAX_BACKWARD_SIZE}"
    return None


def _has_heads_above(size: int, q: Tensor, v: Tensor) -> bool:
    return any(each.dim() and each.shape[-1] > size for each in (q, v))


def why_not_kernels(tensors: Sequence[Tensor], dropout: float) -> str | None:
    """The end of a sentence that begins "because", or None if the kernels cover q, k, v and the rest."""
    for tensor in tensors:
        if tensor.is_nested:
            return "a tensor is nested"
        if not modes.is_ordinary(tensor):
            return f"a tensor is a {type(tensor).__name__}, a subclass that ptxwheel does not know"
        if tensor.layout != torch.strided:
            return "a tensor is not dense"
    if modes.is_transformed(tensors):
        return "the call is inside torch.vmap or another transform of torch.func"
    if modes.has_tangent(tensors):
        return "the kernels have no forward-mode derivative"
    q, _, v = tensors[:3]
    if reason := why_not_kernels_for(q):
        return reason
    if dropout and is_on_vulkan(q):
        return "Vulkan has no dropout"
    if dropout and _has_heads_above(MAX_DROPOUT_SIZE, q, v):
        return f"the kernels' dropout takes head sizes up to {MAX_DROPOUT_SIZE}"
    if q.dim() and v.dim() and not (0 < q.shape[-1] <= MAX_QK_SIZE and 0 < v.shape[-1] <= MAX_V_SIZE):
        return f"the kernels take head sizes from 1 to {MAX_QK_SIZE}, and to {MAX_V_SIZE} for the values"
    return None


def why_not_kernels_for(tensor: Tensor) -> str | None:
    """The same for one tensor's device and element type."""
    if not has_kernels(tensor):
        if tensor.is_cpu:
            return (
                "the tensors are in host memory. Move them to a GPU, or set PTXWHEEL_DEVICE=vulkan, "
                "or PTXWHEEL_DEVICE=cpu for tests"
            )
        return f"the tensors are on {tensor.device.type}, which is not an NVIDIA GPU"
    if tensor.dtype not in HALF_TYPES:
        return (
            f"the tensors are {tensor.dtype}, and the kernels take float16 or bfloat16. "
            "Cast them, load the model with dtype=torch.bfloat16, or use torch.autocast"
        )
    return None


def report(reason: str) -> None:
    """Warn, the first time that there is this reason, or raise if the setting forbids falling back."""
    if torch.compiler.is_compiling():
        from ptxwheel.torch.while_compiling import run_untraced

        refusal = run_untraced(warning_or_refusal, reason)  # a warning would break the graph
    else:
        refusal = warning_or_refusal(reason)
    if refusal is not None:
        raise UnsupportedError(refusal)


def warning_or_refusal(reason: str) -> str | None:
    """Warns and returns None, or returns the message of the error to raise."""
    if environment.FALLBACK.read() == "error":
        return f"PTXWHEEL_FALLBACK=error forbids PyTorch's own attention, which is needed because {reason}."
    if reason not in _reported:
        warnings.warn(
            f"ptxwheel is using PyTorch's own attention, because {reason}. "
            "Set PTXWHEEL_FALLBACK=error to make this an error.",
            FallbackWarning,
            stacklevel=2,
        )
        _reported.add(reason)
    return None


class _GradientsByPyTorch(torch.autograd.Function):  # type: ignore[misc]
    """Passes on the kernels' output, and repeats the call with PyTorch for gradients that they lack.

    That is decided only when a backward pass follows. Much inference is run with autograd left on, and
    should not pay for gradients that nobody asks for.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, reason: str | None, on_pytorch: Attention, *arguments: Any) -> Tensor:
        ctx.reason, ctx.on_pytorch = reason, on_pytorch
        # Saving an inference tensor would raise, even if no backward pass follows.
        ctx.save_for_backward(*[x.clone() if x is not None and x.is_inference() else x for x in arguments])
        return out.detach()  # torch forbids writing to a view that is made in here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        needed, keeps_graph = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        if ctx.reason is None and not keeps_graph:
            return gradient, None, None, *(None for _ in needed)
        report(ctx.reason or "create_graph=True asks for second derivatives, and the kernels have none")
        # The arguments have the types that the kernels read, whether or not autocast is on by this time.
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            # A view for each argument keeps their gradients apart, even if q, k and v are one tensor.
            arguments = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            out = ctx.on_pytorch(*arguments)
            learned = [each for each, is_needed in zip(arguments, needed, strict=True) if is_needed]
            found = iter(torch.autograd.grad(out, learned, gradient, create_graph=keeps_graph))
        return None, None, None, *(next(found) if is_needed else None for is_needed in needed)
