"""Wraps the few places where transformers checks the implementation's name against a list of its own.

Each wrapper acts only for ptxwheel's name, and is left out in a release that lacks what it wraps.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation import continuous_batching

from ptxwheel.torch import fallback

Function = Callable[..., Any]

# transformers' own modules that support neither SDPA nor flash-attn. Eager attention never reads a layer's
# `is_causal`, so there it can be wrong, as in BridgeTower.
eager_only_modules: set[str] = set()


@functools.cache
def install(name: str) -> None:
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _admit_model, name)
    _wrap(
        continuous_batching.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _stay_when_batching, name
    )
    settings = getattr(continuous_batching, "initialization", None)
    if hasattr(settings, "ATTN_TYPE_TO_ALLOCATOR") and hasattr(settings, "group_layers_by_attn_type"):
        _wrap(settings, "ensure_block_table_is_available", _keep_block_table, name)
        _wrap(settings, "is_flash_attention_requested", _needs_no_mask, name)


def _wrap(owner: object, attribute: str, wrapper: Function, name: str) -> None:
    original = getattr(owner, attribute, None)
    if original is not None:
        wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, name, *args, **kwargs))
        setattr(owner, attribute, wrapped)


def _admit_model(original: Function, name: str, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Let a model with attention code of its own run that code, and say that it does."""
    chosen = original(model, *args, **kwargs)
    if chosen != name:
        return chosen
    families = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel)][:-1]
    if not (model._supports_sdpa or model._supports_flash_attn):
        homes = {kind.__module__ for kind in families}
        eager_only_modules.update(home for home in homes if home.startswith("transformers.models."))
    modules = [vars(sys.modules[kind.__module__]) for kind in families if kind.__module__ in sys.modules]
    tables = [
        table
        for module in modules
        for key, table in module.items()
        if "ATTENTION" in key and isinstance(table, dict) and "eager" in table
    ]
    for table in tables:  # a layer's class or function is looked up there by the implementation's name
        table.setdefault(name, table["eager"])
    uses_interface = any("ALL_ATTENTION_FUNCTIONS" in module for module in modules)
    if tables or (not uses_interface and any(map(_defines_attention, modules))):
        family = families[0].__module__.rpartition(".modeling_")[2]
        fallback.report(f"the {family} models have attention layers that do not use AttentionInterface")
    return chosen


def _defines_attention(module: dict[str, Any]) -> bool:
    return any(
        key.endswith("Attention")
        and isinstance(kind, type)
        and issubclass(kind, torch.nn.Module)
        and kind.__module__ == module["__name__"]
        for key, kind in module.items()
    )


def _stay_when_batching(
    original: Function, name: str, manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """Continuous batching would refuse our name, or switch the model to flash-attn."""
    if model.config._attn_implementation != name:
        original(manager, model, *args, **kwargs)
    elif reason := fallback.why_not_kernels_for(torch.empty(0, dtype=model.dtype, device=model.device)):
        fallback.report(reason)
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        original(manager, model, *args, **kwargs)
        manager._original_attn_impl = name  # restored when the manager stops


def _keep_block_table(original: Function, name: str, config: Any, *args: Any, **kwargs: Any) -> None:
    """transformers decodes straight from its pages only for flash-attn, and otherwise copies the cache."""
    settings = continuous_batching.initialization
    if config._attn_implementation != name or not all(
        settings.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
        for kind in settings.group_layers_by_attn_type(config)
    ):
        original(config, *args, **kwargs)


def _needs_no_mask(original: Function, name: str, config: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Continuous batching turns on CUDA graphs by default only where no mask is built, as for flash-attn."""
    is_ours = getattr(config, "_attn_implementation", None) == name and not args and not kwargs
    return is_ours or bool(original(config, *args, **kwargs))
