"""Registers ptxwheel with torch once a program imports it. A program that never does pays nothing."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "ptxwheel"
"""For `torch.nn.attention.activate_flash_attention_impl`."""


def install(sdpa: bool, versions: Callable[[], list[str]]) -> None:
    """`versions` gives torch's names for the versions of flash-attn that we stand in for, such as "FA3"."""
    _AfterTorch.versions = versions
    _AfterTorch.serves_sdpa |= sdpa
    if (torch := sys.modules.get("torch")) is not None:
        _attach(torch)
    elif _AfterTorch not in sys.meta_path:
        sys.meta_path.insert(0, _AfterTorch)


def _attach(torch: Any) -> None:
    registry = getattr(getattr(torch, "nn", None), "attention", None)
    has_registry = hasattr(registry, "register_flash_attention_impl")
    if registry and has_registry:
        # torch's own entries for those versions would look for compiled parts that we lack.
        for name in (NAME, *_AfterTorch.versions()):
            registry.register_flash_attention_impl(name, register_fn=_replace_operators)
    if not _AfterTorch.serves_sdpa or torch.nn.functional.scaled_dot_product_attention is _sdpa:
        return
    # TorchScript cannot compile ours, and so keeps PyTorch's.
    builtin = torch.nn.functional.scaled_dot_product_attention
    vars(_sdpa).update(__wrapped__=builtin)
    torch.jit._builtins._register_builtin(_sdpa, "aten::scaled_dot_product_attention")
    torch.nn.functional.scaled_dot_product_attention = _sdpa
    if registry and has_registry:
        registry.activate_flash_attention_impl(NAME)


def _replace_operators() -> object:
    from ptxwheel.flash_attn.aten import Replacement

    return Replacement()


def _sdpa(query: Any, key: Any, value: Any, *arguments: Any, **options: Any) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, on ptxwheel's kernels where they cover the call."""
    # The adapter cannot be imported with torch, since it may be what is importing torch.
    import torch

    from ptxwheel.torch.fallback import pytorch_attention
    from ptxwheel.torch.sdpa import scaled_dot_product_attention

    if isinstance(query, torch.Tensor) and isinstance(key, torch.Tensor) and isinstance(value, torch.Tensor):
        return scaled_dot_product_attention(query, key, value, *arguments, **options)
    return pytorch_attention(query, key, value, *arguments, **options)  # torch.fx traces with other objects


class _AfterTorch:
    """An import finder that gives torch a loader of this class, which runs torch's own and then attaches."""

    serves_sdpa = False
    versions: Callable[[], list[str]]
    _is_searching = False

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        _attach(module)

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or cls._is_searching:
            return None
        cls._is_searching = True  # Python asks finders under its import lock
        try:
            spec = importlib.util.find_spec(name)
        finally:
            cls._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = cls(spec.loader)  # type: ignore[assignment]
        return spec
