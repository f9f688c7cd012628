"""Finds the loaded kernel for a tensor's device."""

import functools
from typing import Any

import torch
from torch import Tensor

from ptxwheel import environment
from ptxwheel.devices.opening import default_settings, default_takes_host_arrays
from ptxwheel.devices.views import host_array_error
from ptxwheel.hardware import is_vulkan
from ptxwheel.loader.kernel import load_kernel


def has_kernels(tensor: Tensor) -> bool:
    """Whether kernels can run where a tensor is: on an NVIDIA GPU, or on a chosen device for host arrays."""
    return not torch.version.hip if tensor.is_cuda else bool(tensor.is_cpu and default_takes_host_arrays())


def is_on_vulkan(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu and is_vulkan(environment.DEVICE.read()))


class LoadedKernels:
    """One kernel, loaded once for each device that it is used on."""

    def __init__(self, name: str, package: str | None) -> None:
        self._load = functools.partial(load_kernel, name, package=package)
        self.on_gpus: dict[int, Any] = {}  # by `Tensor.get_device()`
        # By the settings that it was loaded under, since a process may change them.
        self._on_host: dict[object, Any] = {}

    def on(self, device: object = None) -> Any:
        """The kernel for a device, named as for `load_kernel`."""
        loaded = self._load(device=device)
        if loaded.compute_device.takes_host_arrays:
            return self._on_host.setdefault(
                (loaded.device, loaded.properties, environment.TARGET.read()), loaded
            )
        return self.on_gpus.setdefault(loaded.properties.index, loaded)

    def for_tensor(self, tensor: Tensor, name: str) -> Any:
        """`name` is what an error calls the tensor."""
        if (loaded := self.on_gpus.get(tensor.get_device())) is not None:
            return loaded
        if tensor.is_cuda:
            return self.on(tensor.device)
        if not has_kernels(tensor):
            raise host_array_error(name, "host" if tensor.is_cpu else str(tensor.device))
        settings = default_settings(), environment.TARGET.read()
        return self._on_host.get(settings) or self._on_host.setdefault(settings, self.on())


@functools.cache
def loaded_kernels(name: str, package: str | None) -> LoadedKernels:
    """Operators over the same kernel share its loaded modules."""
    return LoadedKernels(name, package)
