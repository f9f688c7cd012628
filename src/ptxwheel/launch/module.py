"""One assembled module of a kernel."""

import functools
from collections.abc import Hashable
from typing import Any, Self

from ptxwheel import arrays, driver
from ptxwheel.bundle import ModuleInfo
from ptxwheel.devices import CPU, ComputeDevice, DeviceId, LoadedCode
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.launch.function import Function


@functools.cache
def _load_once(
    identity: Hashable, image: bytes, device: ComputeDevice, options: tuple[str, ...]
) -> LoadedCode:
    """Modules are never unloaded, so calling `load_kernel` in a loop must not load copies.

    Two modules whose code is the same still have variables of their own, which `identity` keeps apart.
    """
    return device.load(image, options)


class Module:
    """Machine code, or PTX for the driver to compile, that reaches a GPU at its first launch.

    `origin` is "jit", "cache" or "driver". `device` is a GPU's index, "cpu", or None with `arch=`.
    """

    def __init__(
        self,
        info: ModuleInfo,
        image: bytes,
        origin: str,
        device: DeviceId | None,
        cpu: ComputeDevice | None = None,
        *,
        identity: Hashable = None,
    ) -> None:
        self._identity = info.name if identity is None else identity
        self.info = info
        self._origin = origin
        self.device = device
        self._image = image
        self._loaded: dict[DeviceId, LoadedCode] = {}
        self._cpu = cpu
        self._functions: dict[str, Function] = {}

    def __repr__(self) -> str:
        return f"<Module {self.info.name} from {self.origin}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def origin(self) -> str:
        return self._origin

    @property
    def cubin(self) -> bytes | None:
        """The machine code; None where the driver keeps it, and on the CPU device."""
        return None if self.origin == "driver" or self._cpu else self._image

    def load(self, device: Any = None) -> LoadedCode:
        """Hand the module to the driver now, by default for its own device. Raises DriverError if refused."""
        if device is None:
            device = driver.current_device() if self.device is None else self.device
        if device not in self._loaded:
            if (device == CPU) != (self.device == CPU):
                raise ArgumentError(f"{self} was not loaded for device {device!r}: use `kernel.on(device)`.")
            options = self.info.assembler_options if self.cubin is None else ()
            loaded = _load_once(self._identity, self._image, self._cpu or driver.Gpu(device), options)
            self._loaded.setdefault(device, loaded)
        return self._loaded[device]

    def function(self, name: str) -> Function:
        """A kernel, by its name in the source, such as `scale<float, 4>`, or by its symbol."""
        if name not in self._functions:
            self._functions.setdefault(name, Function(name, self.info.function(name), self.device, self.load))
        return self._functions[name]

    def write(self, name: str, value: Any, stream: object = None) -> None:
        """Set a `__constant__` or `__device__` variable from bytes, or from a NumPy or ctypes object."""
        try:
            data = value.tobytes() if hasattr(value, "__array_interface__") else memoryview(value).tobytes()
        except TypeError:
            raise ArgumentTypeError(
                f"{name} takes bytes, or a NumPy or ctypes object in host memory, not {type(value).__name__}."
            ) from None
        loaded = self.load()
        handle = arrays.default_stream(loaded.device) if stream is None else arrays.stream_handle(stream)
        loaded.write(name, data, handle)
