"""One assembled module of a kernel."""

from typing import TYPE_CHECKING, Any, Self

from ptxwheel.bundle import ModuleInfo
from ptxwheel.devices import ComputeDevice, LoadedCode
from ptxwheel.devices.programs import Program
from ptxwheel.errors import ArgumentTypeError

if TYPE_CHECKING:
    from ptxwheel.launch.function import Function


class Module:
    """Machine code, or PTX for the driver to compile, that reaches a GPU at its first launch.

    `origin` is "jit", "cache" or "driver". `device` is a GPU's index, "cpu", or None with `arch=`.
    """

    def __init__(self, info: ModuleInfo, program: Program, device: ComputeDevice) -> None:
        self.info, self.device = info, device.place
        self._program, self._device = program, device
        self._functions: dict[str, Function] = {}

    def __repr__(self) -> str:
        return f"<Module {self.info.name} from {self.origin}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def origin(self) -> str:
        return self._program.origin

    @property
    def cubin(self) -> bytes | None:
        """The machine code; None where the driver keeps it, and on the CPU device."""
        return self._program.image if self._program.is_cubin else None

    def load(self, device: Any = None) -> LoadedCode:
        """Hand the module to the driver now, by default for its own device. Raises DriverError if refused."""
        return self._program.on(self._device.at(device))

    def function(self, name: str) -> "Function":
        """A kernel, by its name in the source, such as `scale<float, 4>`, or by its symbol."""
        if name not in self._functions:
            from ptxwheel.launch.function import Function  # warming needs no launcher

            self._functions.setdefault(
                name, Function(name, self.info.function(name), self._device, self.load)
            )
        return self._functions[name]

    def write(self, name: str, value: Any, stream: object = None) -> None:
        """Set a `__constant__` or `__device__` variable from bytes, or from a NumPy or ctypes object."""
        from ptxwheel.devices.views import stream_handle

        try:
            data = value.tobytes() if hasattr(value, "__array_interface__") else memoryview(value).tobytes()
        except TypeError:
            raise ArgumentTypeError(
                f"{name} takes bytes, or a NumPy or ctypes object in host memory, not {type(value).__name__}."
            ) from None
        self.load().write(
            name, data, self._device.default_stream() if stream is None else stream_handle(stream)
        )
