"""One assembled module of a kernel."""

import functools
from typing import Any, Self

from ptxwheel import arrays, driver
from ptxwheel.bundle import ModuleInfo
from ptxwheel.errors import ArgumentTypeError
from ptxwheel.launch.function import Function


@functools.cache
def _load_once(image: bytes, device: int, options: tuple[str, ...]) -> driver.LoadedModule:
    """Modules are never unloaded, so calling `load_kernel` in a loop must not load copies."""
    return driver.load_module(image, device, options)


class Module:
    """Machine code, or PTX for the driver to compile, that reaches a GPU at its first launch.

    `origin` is "jit", "cache" or "driver". `device` is None for a module made for `arch=`.
    """

    def __init__(self, info: ModuleInfo, image: bytes, origin: str, device: int | None) -> None:
        self.info = info
        self.origin = origin
        self.device = device
        self._image = image
        self._loaded: dict[int, driver.LoadedModule] = {}
        self._functions: dict[str, Function] = {}

    def __repr__(self) -> str:
        return f"<Module {self.info.name} from {self.origin}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def cubin(self) -> bytes | None:
        """The machine code; None where the driver keeps it."""
        return None if self.origin == "driver" else self._image

    def load(self, device: Any = None) -> driver.LoadedModule:
        """Hand the module to the driver now, by default for its own device. Raises DriverError if refused."""
        if device is None:
            device = driver.current_device() if self.device is None else self.device
        if device not in self._loaded:
            options = self.info.assembler_options if self.cubin is None else ()
            self._loaded.setdefault(device, _load_once(self._image, device, options))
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
