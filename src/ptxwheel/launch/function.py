"""Calling one kernel."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

from ptxwheel import arrays, driver
from ptxwheel.bundle import FunctionInfo
from ptxwheel.bundle.signature import block_size
from ptxwheel.devices import CPU, DeviceId, Dimensions, LoadedCode
from ptxwheel.devices.interface import Launchable
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.launch import arguments


class Function:
    """A `__global__` function. Call it with Python values, or `launch` it with a packed parameter block."""

    def __init__(
        self, name: str, info: FunctionInfo, device: DeviceId | None, load: Callable[[DeviceId], LoadedCode]
    ) -> None:
        self.name = name
        self.info = info
        self.parameter_bytes = block_size(info.parameters)
        self._device = device
        self._load = load
        self._entries: dict[DeviceId, Launchable] = {}
        self._scope_for = arrays.HostScope if device == CPU else arrays.gpu_scope_for
        self._argument_names = [f"argument {i + 1} of {name}" for i in range(len(info.parameters))]

    def __repr__(self) -> str:
        return f"<Function {self.name}({self._signature()})>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __call__(
        self,
        *args: object,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared: int = 0,
        stream: object = None,
        cooperative: bool = False,
    ) -> None:
        """Launch on the arrays' device, and on `stream` or else the first array's current stream.

        `grid` and `block` are one to three sizes, and `shared` is bytes of dynamic shared memory.
        An empty grid launches nothing. A kernel that synchronises its whole grid needs `cooperative`.
        """
        parameters = self.info.parameters
        if len(args) != len(parameters):
            raise ArgumentTypeError(
                f"{self.name}({self._signature()}) takes {len(parameters)} arguments, but got {len(args)}"
            )
        sizes = _dimensions(grid, "grid", 0), _dimensions(block, "block", 1), _size(shared, "shared", 0)
        packed = bytearray(self.parameter_bytes)
        scope = None
        views = []  # they may be all that holds an exported array until the launch
        for value, parameter, name in zip(args, parameters, self._argument_names, strict=True):
            if arguments.is_array_for(parameter, value):
                scope = scope or self._scope_for(value, name, stream)
                views.append(scope.view(value, name))
                value = views[-1].pointer
            packed[parameter.offset : parameter.offset + parameter.size] = arguments.encode(
                value, parameter, name
            )
        if scope is not None:
            device, handle = scope.device, scope.stream
        else:
            device = self._own_device()
            handle = arrays.default_stream(device) if stream is None else arrays.stream_handle(stream)
        if 0 not in sizes[0]:
            self._entry(device).launch(bytes(packed), *sizes, handle, cooperative)

    def launch(
        self,
        parameters: bytes,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        stream: int,
        cooperative: bool = False,
    ) -> None:
        """Launch on the module's device, converting nothing. `info.parameters` gives the block's layout."""
        if len(parameters) != self.parameter_bytes:
            raise ArgumentError(
                f"{self.name} takes {self.parameter_bytes} bytes of parameters, but got {len(parameters)}"
            )
        if 0 not in grid:
            self._entry(self._own_device()).launch(parameters, grid, block, shared, stream, cooperative)

    def _own_device(self) -> DeviceId:
        return driver.current_device() if self._device is None else self._device

    def _entry(self, device: DeviceId) -> Launchable:
        if device not in self._entries:
            offsets = [parameter.offset for parameter in self.info.parameters]
            entry = self._load(device).entry(self.info.symbol, offsets, self.parameter_bytes)
            self._entries.setdefault(device, entry)
        return self._entries[device]

    def _signature(self) -> str:
        return ", ".join(
            f"struct[{p.size}]" if p.kind == "struct" else f"{p.kind}{8 * p.size}"
            for p in self.info.parameters
        )


def _size(value: Any, name: str, least: int) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} takes integers, not {value!r}") from None
    if not least <= size < 2**31:
        raise ArgumentError(f"{name} takes sizes from {least} to {2**31 - 1}, not {size}")
    return size


def _dimensions(value: Any, name: str, least: int) -> Dimensions:
    sizes = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{name} takes one to three sizes, not {len(sizes)}")
    x, y, z = (_size(size, name, least) for size in (*sizes, 1, 1)[:3])
    return x, y, z
