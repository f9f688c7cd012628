"""Vulkan compute, through ctypes on the system's loader. docs/vulkan.md is the manual.

`adapters` describes the devices, and `context` opens one. `memory`, `pipelines` and `batch` work on that.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptxwheel.devices.vulkan import VulkanArray, asarray

__all__ = ["VulkanArray", "asarray"]

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("ptxwheel.devices.vulkan"), name)
