"""A layer's attention over what a quantised cache has given it."""

from typing import Any

from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.torch import modes
from ptxwheel.torch.calls import attention
from ptxwheel.torch.fallback import why_not_kernels
from ptxwheel.transformers.mask_options import biased, read_mask
from ptxwheel.transformers.masks import prepared_once
from ptxwheel.transformers.quantised_states import USE_PLAIN_CACHE, QuantisedStates
from ptxwheel.transformers.token_sinks import with_sinks


def require_kernels_for_cache(tensors: list[Tensor]) -> None:
    """Only the kernels can read a quantised cache, so no call can fall back. q, k and v come first."""
    if modes.wants_gradient(tensors):
        raise UnsupportedError(
            "no gradient can pass through a QuantisedCache. For inference, call the model under "
            "torch.no_grad(). For training, pass no cache"
        )
    if reason := why_not_kernels(tensors, 0.0):
        raise UnsupportedError(
            f"a QuantisedCache needs ptxwheel's kernels, which cannot run because {reason}"
        )


def require_plain_read(module: Any, k: Any, v: Any, dropout: float, kwargs: dict[str, Any]) -> None:
    if type(k) is not type(v) or k.options is not v.options:
        raise UnsupportedError(
            f"{type(module).__name__} mixes a QuantisedCache's keys or values with others. {USE_PLAIN_CACHE}"
        )
    if dropout:
        raise UnsupportedError("a QuantisedCache cannot be read with dropout: call model.eval()")
    if kwargs.get("cu_seq_lens_q") is not None:
        raise UnsupportedError("a QuantisedCache cannot hold a packed batch: pad the sequences instead")


def on_quantised_cache(
    module: Any,
    q: Tensor,
    k: QuantisedStates,
    v: QuantisedStates,
    attention_mask: Any,
    bias: Tensor | None,
    sinks: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    q = q.to(k.dtype)
    mask, prepared = read_mask(module, attention_mask, q, k, options)
    require_kernels_for_cache([q, q, q, *(each for each in (mask, bias, sinks) if each is not None)])
    if bias is not None:
        prepared = biased(mask, bias)
    elif mask is not None and prepared is None:
        prepared = prepared_once(mask, module)
    options = {**options, **k.options, "mask": prepared}
    return with_sinks(attention, q.transpose(1, 2), k.stored, v.stored, sinks, options)
