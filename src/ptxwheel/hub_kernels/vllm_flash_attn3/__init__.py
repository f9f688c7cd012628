"""kernels-community/vllm-flash-attn3: an earlier FlashAttention-3, with sinks as `s_aux`."""

import inspect
from collections.abc import Callable
from typing import Any

from ptxwheel import flash_attn_interface as _current
from ptxwheel.flash_attn_interface import flash_attn_combine, get_scheduler_metadata  # noqa: F401


def _earlier_form(function: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    """transformers reads the signature, and drops the sinks of a function that has no `s_aux`."""
    parameters = [
        each.replace(name="s_aux") if each.name == "sinks" else each
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("attention_chunk", "return_attn_probs")
    ]
    names = [each.name for each in parameters]

    def call(*arguments: Any, **options: Any) -> Any:
        options = dict(**dict(zip(names[: len(arguments)], arguments, strict=True)), **options)
        if "s_aux" in options:
            options["sinks"] = options.pop("s_aux")
        return function(**options, **fixed)

    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


flash_attn_func = _earlier_form(_current.flash_attn_func, return_attn_probs=True)
flash_attn_varlen_func = _earlier_form(_current.flash_attn_varlen_func, return_attn_probs=True)
flash_attn_qkvpacked_func = _earlier_form(_current.flash_attn_qkvpacked_func)
flash_attn_with_kvcache = _earlier_form(_current.flash_attn_with_kvcache)
