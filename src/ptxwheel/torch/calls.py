"""fattn's calls on torch tensors, in a form that `torch.compile` and autograd can follow.

Plain eager calls go straight to the kernel. All others go through the operators.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentTypeError, Error, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.fattn.check.merge import check_parts
from ptxwheel.torch import modes
from ptxwheel.torch.attention_ops import operators
from ptxwheel.torch.attention_ops.arguments import new_seed, operands
from ptxwheel.torch.attention_ops.callers_names import rename_in
from ptxwheel.torch.loaded_kernels import has_kernels
from ptxwheel.torch.mask_tensors import collapsed, is_block_mask, is_causal_bias
from ptxwheel.torch.modes import is_watched, may_autocast

HALF_TYPES = (torch.float16, torch.bfloat16)
_kernel_on_gpu = operators._kernels.get
_is_grad_enabled = torch.is_grad_enabled


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`fattn(q, k, v, **options)`, without `out` and `stream`, and with gradients for q, k, v and `sinks`.

    seed: for `dropout`. By default it is drawn from torch's generator.
    deterministic: makes the gradients repeat bit for bit, as `torch.use_deterministic_algorithms` does.
    names: for an adapter, what its caller calls the arguments, such as {"kv_lengths": "cache_seqlens"}.
    """
    if "out" in options or "stream" in options:
        raise ArgumentTypeError('out= and stream= cannot be traced: call load_kernel("fattn") itself')
    if not type(q) is type(k) is type(v) is Tensor:
        require_tensors(q=q, k=k, v=v)
    if may_autocast():
        q, k, v = _of_one_half_type(q, k, v)
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = new_seed(q)
    tensors = _tensors_among(q, k, v, *options.values())
    if not modes.needs_operator(tensors):
        options.pop("deterministic", None)
        names = options.pop("names", None)
        try:
            return operators.kernel_for(q, "q")(q, k, v, **options)
        except Error as error:
            rename_in(error, names)
            raise
    returns_lse = options.get("return_lse")
    # torch.jit.trace repeats a call without autograd, and requires the same graph.
    if modes.wants_gradient(tensors) and not torch.jit.is_tracing():
        options["return_lse"] = True
    out, lse = operators.attention.dispatch(tensors, (q, k, v), operands(options, q))
    return (out, lse) if returns_lse else out


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd") -> tuple[Tensor, Tensor]:
    """`fattn.merge`: join results over disjoint keys into (out, lse). Gradients flow to both lists."""
    check_parts(outs, lses)
    for name, parts in (("outs", outs), ("lses", lses)):
        require_tensors(**{f"{name}[{index}]": part for index, part in enumerate(parts)})
        _require_dense(parts)
    result: tuple[Tensor, Tensor] = operators.merge(list(outs), list(lses), layout)
    return result


def prepare_mask(mask: Any, *, batch: int | None = None, heads: int | None = None) -> PreparedMask:
    """`fattn.prepare_mask(mask)`: copy and classify a mask once, for all layers.

    A `BlockMask` gives a sparse mask, and waits for the GPU. If its blocks are shared by sequences or heads
    that its `mask_mod` tells apart, pass their numbers as `batch` and `heads`.
    """
    if is_block_mask(mask):
        from ptxwheel.torch.sparse_masks.block_masks import prepare

        sparse: PreparedMask = prepare(mask, batch, heads)
        return sparse
    if batch is not None or heads is not None:
        raise ArgumentTypeError("batch and heads are for a BlockMask: a tensor broadcasts by its shape")
    require_tensors(mask=mask)
    tensors = _tensors_among(mask)
    if modes.wants_gradient(tensors):
        raise UnsupportedError("mask requires a gradient, which preparing it would lose: detach it")
    if not modes.needs_operator(tensors):
        prepared: PreparedMask = operators.kernel_for(mask, "mask").prepare_mask(mask)
        return prepared
    # The result's size must follow from the shape alone, as a compiler may change strides.
    mask = collapsed(mask[(None,) * (4 - mask.dim())]).contiguous()
    values, classes = operators.prepare_mask(mask)
    return PreparedMask(values, classes, tuple(mask.shape))


def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, **options: Any
) -> tuple[Any, Any]:
    """`fattn.append(...)`: write new keys and values into a cache. Gives q, rotated, and the new lengths."""
    if not type(k_cache) is type(v_cache) is type(k) is type(v) is Tensor:
        require_tensors(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    arguments = k_cache, v_cache, k, v, kv_lengths
    tensors = _tensors_among(*arguments, *options.values())
    if not modes.needs_operator(tensors):
        names = options.pop("names", None)
        try:
            result: tuple[Any, Any] = operators.kernel_for(k_cache, "k_cache").append(*arguments, **options)
        except Error as error:
            rename_in(error, names)
            raise
        return result
    rotated, lengths = operators.append.dispatch(tensors, arguments, operands(options, k))
    q = options.get("q")
    return q if q is None or options.get("rotary_cos") is None else rotated, lengths


def direct_kernel(q: Any, k: Any, v: Any) -> Any:
    """fattn, if these are plain half-precision tensors in a plain eager call, and otherwise None.

    It runs once for each layer and token of a model, so it asks torch as little as it can.
    """
    if (
        is_watched()
        or not (type(q) is type(k) is type(v) is Tensor)
        or q.dtype not in HALF_TYPES
        or q.is_nested
        or may_autocast()
        or (_is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
    ):
        return None
    return _kernel_on_gpu(q.get_device()) or (operators.kernel_for(q, "q") if has_kernels(q) else None)


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def _of_one_half_type(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Applies autocast, unless the kernels take the tensors as they are. A quantised cache is never cast."""
    castable = (*HALF_TYPES, torch.float32)
    is_ready = q.dtype in HALF_TYPES and all(x.dtype == q.dtype or x.dtype not in castable for x in (k, v))
    if is_ready or (dtype := modes.autocast_type(q)) is None:
        return q, k, v
    return [x.to(dtype) if x.dtype in castable else x for x in (q, k, v)]


def _tensors_among(*values: object) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    _require_dense(tensors)
    return tensors


def _require_dense(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is not Tensor and is_causal_bias(tensor):
            raise ArgumentTypeError(
                "a CausalBias holds no values: pass causal=True, or give it to scaled_dot_product_attention"
            )
        if tensor.is_nested:
            raise ArgumentTypeError(
                "the kernels take no nested tensors: pass their values() with cu_seqlens, "
                "or give them to scaled_dot_product_attention"
            )
