"""Calling one kernel."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

from ptxwheel.bundle import FunctionInfo
from ptxwheel.bundle.manifest import SourceParameter
from ptxwheel.devices import ComputeDevice, DeviceId, Dimensions, LoadedCode
from ptxwheel.devices.interface import Launchable, Scope
from ptxwheel.devices.torch_tensors import mark_as_written
from ptxwheel.devices.views import stream_handle
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.launch import arguments, structs
from ptxwheel.ptx.signatures import block_size

_LARGEST_SIZE = 2**31 - 1


class _Shape(NamedTuple):
    grid: Dimensions
    block: Dimensions
    shared: int
    cluster: Dimensions | None


class Function:
    """A `__global__` function. Call it with Python values, or `launch` it with a packed parameter block."""

    def __init__(
        self, name: str, info: FunctionInfo, device: ComputeDevice, load: Callable[[DeviceId], LoadedCode]
    ) -> None:
        self.name = name
        self.info = info
        self.parameter_bytes = block_size(info.parameters)
        self._device = device
        self._load = load
        self._entries: dict[DeviceId | None, Launchable] = {}
        self._outputs = {i for i, each in enumerate(info.source_parameters) if arguments.may_write(each)}

    def __repr__(self) -> str:
        return f"<Function {self.name}({self._signature()})>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __call__(
        self,
        *args: object,
        grid: int | Sequence[int],
        block: int | Sequence[int] | None = None,
        shared: int = 0,
        stream: object = None,
        cooperative: bool = False,
        cluster: int | Sequence[int] | None = None,
        dependent: bool = False,
    ) -> None:
        """Launch on the arrays' device, and on `stream` or else the first array's current stream.

        `grid`, `block` and `cluster` are one to three sizes, and `shared` is bytes of dynamic shared memory.
        A shader has its own `block`. An empty grid launches nothing.
        A kernel that synchronises its whole grid needs `cooperative`.
        `dependent` lets a kernel that uses `griddepcontrol.wait` start before the previous one has ended.
        """
        self._call(
            args,
            _shape(grid, self._block(block), shared, cluster),
            stream,
            cooperative,
            dependent,
            exactly=False,
        )

    def checked(
        self,
        *args: object,
        grid: int | Sequence[int],
        block: int | Sequence[int] | None = None,
        shared: int = 0,
        stream: object = None,
        cooperative: bool = False,
        cluster: int | Sequence[int] | None = None,
        dependent: bool = False,
    ) -> None:
        """Launch like a plain call, but take only arrays of exactly the declared element type."""
        if self.info.parameters and not self.info.source_parameters:
            warnings.warn(
                f"{self.name} is launched unchecked, since the types of its parameters were not recorded. "
                "Build it from CUDA source with the present ptxwheel.",
                RuntimeWarning,
                stacklevel=2,
            )
        shape = _shape(grid, self._block(block), shared, cluster)
        self._call(args, shape, stream, cooperative, dependent, exactly=True)

    def launch(
        self,
        parameters: bytes,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        stream: int,
        cooperative: bool = False,
        cluster: Dimensions | None = None,
        dependent: bool = False,
    ) -> None:
        """Launch on the module's device, converting nothing. `info.parameters` gives the block's layout."""
        if len(parameters) != self.parameter_bytes:
            raise ArgumentError(
                f"{self.name} takes {self.parameter_bytes} bytes of parameters, but got {len(parameters)}"
            )
        if 0 not in grid:
            entry = self._entries.get(self._device.place) or self._entry(self._device.id)
            entry.launch(parameters, grid, block, shared, stream, cooperative, cluster, dependent)

    def launcher(self) -> Callable[..., None]:
        """Return `launch` without its checks, which saves a Python call. Its grid cannot be empty."""
        return self._entry(self._device.id).launch

    def resident_blocks(self, block: int | Sequence[int], shared: int = 0) -> int:
        """How many blocks of this size one multiprocessor holds at once; 0 if it cannot hold one."""
        threads = min(math.prod(_dimensions(block, "block", 1)), _LARGEST_SIZE)
        return self._entry(self._device.id).resident_blocks(threads, _size(shared, "shared", 0))

    def statistics(self) -> dict[str, float]:
        """What a Vulkan driver reports of a shader's machine code, such as its registers and spills."""
        if not self.info.workgroup[0]:
            raise UnsupportedError(
                f"{self.name} is not a shader: `ptxwheel inspect` has the figures for PTX."
            )
        report: dict[str, float] = cast(Any, self._entry(self._device.id)).statistics()
        return report

    def _block(self, given: int | Sequence[int] | None) -> int | Sequence[int]:
        own = self.info.workgroup
        if given is None and not own[0]:
            raise ArgumentTypeError(f"{self.name} needs block=, the threads of one block")
        if given is not None and own[0] and _dimensions(given, "block", 1) != own:
            raise ArgumentError(f"{self.name} is a shader with workgroups of {own}: leave out block={given}")
        return own if given is None else given

    def _call(
        self,
        args: Sequence[object],
        shape: _Shape,
        stream: object,
        cooperative: bool,
        dependent: bool,
        exactly: bool,
    ) -> None:
        parameters = self.info.parameters
        if len(args) != len(parameters):
            raise ArgumentTypeError(
                f"{self.name}({self._signature()}) takes {len(parameters)} arguments, but got {len(args)}"
            )
        packed = bytearray(self.parameter_bytes)
        scope: Scope | None = None
        views = []  # they may be all that holds an exported array until the launch
        outputs = []

        def address_of(array: object, name: str, declared: SourceParameter, index: int | None = None) -> int:
            nonlocal scope
            is_output = arguments.may_write(declared) if index is None else index in self._outputs
            if self.info.workgroup[0]:  # the build found what a shader writes, and only that is copied back
                scope = scope or cast(Any, self._device).scope(array, name, stream, trusts_writable=True)
                views.append(scope.view(array, name, is_output))
            else:
                scope = scope or self._device.scope(array, name, stream)
                views.append(scope.view(array, name))
                if is_output:
                    outputs.append(array)
            if declared.type:
                arguments.check_element_type(views[-1].dtype, declared, name, exactly=exactly)
            return views[-1].pointer

        try:
            for index, (value, parameter) in enumerate(zip(args, parameters, strict=True)):
                name, declared = self._declared[index]
                if parameter.kind == "struct":
                    data = structs.pack(value, declared, parameter.size, name, address_of)
                else:
                    if arguments.is_array_for(parameter, value):
                        value = address_of(value, name, declared, index)
                    data = arguments.encode(value, parameter, name, declared.type)
                packed[parameter.offset : parameter.offset + parameter.size] = data
            if scope is not None:
                device, handle = scope.device, scope.stream
            else:
                device = self._device.id
                handle = self._device.default_stream() if stream is None else stream_handle(stream)
            grid, block, shared, cluster = shape
            if 0 not in grid:
                entry = self._entry(device)
                if not arguments.writes_are_listed.get():
                    for array in outputs:
                        mark_as_written(array)
                entry.launch(bytes(packed), grid, block, shared, handle, cooperative, cluster, dependent)
        finally:
            if scope is not None:
                scope.close()

    @functools.cached_property
    def _declared(self) -> list[tuple[str, SourceParameter]]:
        """Each parameter as errors name it, and as the source declares it."""
        sources = self.info.source_parameters or [SourceParameter("", "")] * len(self.info.parameters)
        places = (f"argument {index + 1} of {self.name}" for index in range(len(sources)))
        pairs = zip(sources, places, strict=True)
        return [(f"{each.name} ({place})" if each.name else place, each) for each, place in pairs]

    def _entry(self, device: DeviceId) -> Launchable:
        if device not in self._entries:
            offsets = [parameter.offset for parameter in self.info.parameters]
            entry = self._load(device).entry(self.info.symbol, offsets, self.parameter_bytes)
            self._entries.setdefault(device, entry)
        return self._entries[device]

    def _signature(self) -> str:
        if self.info.source_parameters:
            return ", ".join(f"{each.type} {each.name}".rstrip() for each in self.info.source_parameters)
        return ", ".join(
            f"struct[{p.size}]" if p.kind == "struct" else f"{p.kind}{8 * p.size}"
            for p in self.info.parameters
        )


def _shape(grid: Any, block: Any, shared: Any, cluster: Any) -> _Shape:
    grid = _dimensions(grid, "grid", 0)
    if cluster is not None:
        cluster = _dimensions(cluster, "cluster", 1)
        if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
            raise ArgumentError(f"grid={grid} counts blocks, so it must be a multiple of cluster={cluster}")
    return _Shape(grid, _dimensions(block, "block", 1), _size(shared, "shared", 0), cluster)


def _size(value: Any, name: str, least: int) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} takes integers, not {value!r}") from None
    if not least <= size <= _LARGEST_SIZE:
        raise ArgumentError(f"{name} takes sizes from {least} to {_LARGEST_SIZE}, not {size}")
    return size


def _dimensions(value: Any, name: str, least: int) -> Dimensions:
    sizes = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{name} takes one to three sizes, not {len(sizes)}")
    x, y, z = (_size(size, name, least) for size in (*sizes, 1, 1)[:3])
    return x, y, z
