"""One call's device and stream, and the arrays that it reads and makes."""

import sys
from collections.abc import Sequence
from typing import Protocol, Self

from ptxwheel import driver
from ptxwheel.arrays.general_scope import GeneralScope
from ptxwheel.arrays.host import HostScope, is_host_array
from ptxwheel.arrays.recognition import by_type, require_library
from ptxwheel.arrays.stream import stream_handle
from ptxwheel.arrays.torch_scope import TorchScope
from ptxwheel.arrays.torch_tensors import Torch
from ptxwheel.arrays.view import ArrayView
from ptxwheel.devices import CPU, DeviceId
from ptxwheel.devices.default import cpu_is_default


class Scope(Protocol):
    """One call. Use it in a `with` block, or close it after the call's last launch."""

    @property
    def device(self) -> DeviceId: ...

    @property
    def stream(self) -> int: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None:
        """End the call. Its arrays are let go as soon as the device no longer needs them."""

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        """Describe an argument, and order the call after the work that makes it. Errors use `name`.

        `writable` says that the call writes to it, which torch's autograd is then told.
        """

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        """Contiguous memory for a result or a workspace, freed in stream order when the view is dropped."""

    def workspace(self, nbytes: int) -> int:
        """The address, a multiple of 256, of scratch memory that lasts until the scope is closed."""

    def result(self, view: ArrayView) -> object:
        """After the launches: a view from `empty` as the caller's kind of array."""


def default_stream(device: DeviceId) -> int:
    """The stream for a call with no array: the current one of torch or CuPy, if either is in use."""
    if device == CPU:
        return 0
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return stream_handle(torch.cuda.current_stream(device))
    return 0 if cupy is None else stream_handle(cupy.cuda.get_current_stream(device))


def scope_for(array: object, name: str, stream: object = None) -> Scope:
    """Begin a call on an array's device, and on `stream`, or else its library's current one.

    A host array is refused unless `PTXWHEEL_DEVICE=cpu`. `Kernel.scope_for` goes by the kernel's device.
    """
    if is_host_array(array) and cpu_is_default():
        return HostScope(array, name)
    return gpu_scope_for(array, name, stream)


def gpu_scope_for(array: object, name: str, stream: object = None) -> Scope:
    library = by_type.get(type(array)) or require_library(array, name)
    device = library.device(array, name)
    if device is None:
        device = driver.current_device()
    if type(library) is Torch:
        current = library.current_stream(device)
        if stream is None or driver.same_stream(stream_handle(stream), current):
            return TorchScope(library, array, name, device, current)
    if stream is None:
        return GeneralScope(library, array, name, device, *(library.stream(array, device) or (0, None)))
    return GeneralScope(library, array, name, device, stream_handle(stream), stream)
