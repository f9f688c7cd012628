"""Launches one kernel of a loaded module, and explains a launch that the driver refuses."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, Protocol

from ptxwheel.driver import devices
from ptxwheel.driver.api import call, creation_lock, cuda, failure, version
from ptxwheel.driver.context import context_id, in_context, outside_capture
from ptxwheel.errors import ArgumentError, Error, UnsupportedError
from ptxwheel.hardware import Dimensions

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_PORTABLE_CLUSTER_BLOCKS = 8
_HOPPER = (9, 0)  # the first GPU with clusters and dependent launches
_FIRST_DRIVER_TO_CAPTURE_DEPENDENT_LAUNCHES = (12, 3)

# CUlaunchConfig and CUlaunchAttribute. Filling the bindings' own objects would cost more than the launch.
_CONFIGURATION = struct.Struct("<7I4xQQI4x")  # grid, block, shared, stream, attributes and their count
_ATTRIBUTE = struct.Struct("<I4x3I52x")  # an ID and its values
_COOPERATIVE = _ATTRIBUTE.pack(2, 1, 0, 0)
_CLUSTER_ID = 4
_DEPENDENT = _ATTRIBUTE.pack(6, 1, 0, 0)


class _Module(Protocol):
    device: int

    def handle(self, context_id: int) -> Any: ...


class _Staging:
    """The memory that the driver reads during one launch: the parameters, and a pointer to each.

    The driver can also take the parameters as one block, but only in the cubin's own layout, which PTX does
    not fix.
    """

    def __init__(self, offsets: Sequence[int], size: int) -> None:
        self._block = (ctypes.c_char * size)()
        self._pointers = (ctypes.c_void_p * len(offsets))(
            *(ctypes.addressof(self._block) + offset for offset in offsets)
        )
        self.bytes = memoryview(self._block).cast("B") if size else memoryview(bytearray())
        self.address = ctypes.addressof(self._pointers) if offsets else 0
        self._storage = (ctypes.c_uint64 * ((_CONFIGURATION.size + 3 * _ATTRIBUTE.size) // 8))()
        self.request: tuple[Any, ...] = ()
        self.configuration: Any = None  # for cuLaunchKernelEx; None if an ordinary launch meets the request

    def configure(self, request: tuple[Any, ...], attributes: bytes) -> None:
        _, grid, block, shared, stream, _, cluster, _ = request
        start, count = ctypes.addressof(self._storage), len(attributes) // _ATTRIBUTE.size
        packed = _CONFIGURATION.pack(*grid, *block, shared, int(stream), start + _CONFIGURATION.size, count)
        memoryview(self._storage).cast("B")[: len(packed) + len(attributes)] = packed + attributes
        self.configuration = cuda().CUlaunchConfig(start) if attributes else None
        # A list could be changed by its owner, and would then seem to be the same request.
        self.request = request if type(grid) is type(block) is type(cluster or ()) is tuple else ()


class EntryPoint:
    """One kernel of a module, whose parameters lie at `offsets` in a block of `size` bytes."""

    def __init__(self, module: _Module, symbol: str, offsets: Sequence[int], size: int) -> None:
        self._module = module
        self._symbol = symbol
        self._offsets = offsets
        self._size = size
        self._handles: dict[int, Any] = {}  # by context ID
        self._idle: list[_Staging] = []  # a launch releases the GIL, so each one takes its own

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
        cu = cuda()
        handle = self._handles.get(cu.cuCtxGetId(None)[1])
        if handle is None:
            arguments = parameters, grid, block, shared, stream, cooperative, cluster, dependent
            return in_context(self._module.device, self._resolve_and_launch, arguments)
        try:
            staging = self._idle.pop()
        except IndexError:
            staging = _Staging(self._offsets, self._size)
        staging.bytes[:] = parameters
        configuration = None
        if cluster or dependent:
            request = id(handle), grid, block, shared, stream, cooperative, cluster, dependent
            if request != staging.request:  # a loop repeats its last launch
                attributes = self._attributes(handle, cooperative, cluster, dependent)
                staging.configure(request, attributes)
            configuration = staging.configuration
        if configuration is not None:
            (status,) = cu.cuLaunchKernelEx(configuration, handle, staging.address, 0)
        elif cooperative:
            (status,) = cu.cuLaunchCooperativeKernel(handle, *grid, *block, shared, stream, staging.address)
        else:
            (status,) = cu.cuLaunchKernel(handle, *grid, *block, shared, stream, staging.address, 0)
        self._idle.append(staging)
        if status:
            raise self._explain(status, handle, grid, block, shared, cluster)

    def resident_blocks(self, threads: int, shared: int) -> int:
        """How many such blocks one multiprocessor holds at once; 0 if it cannot hold one."""
        return in_context(self._module.device, outside_capture, self._resident_blocks, threads, shared)

    def registers(self) -> int:
        """How many registers each thread starts with."""
        return in_context(self._module.device, lambda: _attribute(self._handle(), "NUM_REGS"))

    def _resident_blocks(self, threads: int, shared: int) -> int:
        handle = self._handle()
        if threads > _attribute(handle, "MAX_THREADS_PER_BLOCK") or shared > self._shared_limit(handle):
            return 0
        return int(call(cuda().cuOccupancyMaxActiveBlocksPerMultiprocessor, handle, threads, shared))

    def _resolve_and_launch(self, arguments: tuple[Any, ...]) -> None:
        self._handle()
        self.launch(*arguments)

    def _handle(self) -> Any:
        """Return the driver's function in the current context."""
        context = context_id()
        if context not in self._handles:
            module = self._module.handle(context)
            with creation_lock:
                self._handles[context] = outside_capture(self._look_up, module)
        return self._handles[context]

    def _look_up(self, module: Any) -> Any:
        handle = call(cuda().cuModuleGetFunction, module, self._symbol.encode())
        # This is only a ceiling. Occupancy goes by what each launch asks for.
        if self._shared_limit(handle) > _attribute(handle, "MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            _set_attribute(handle, "MAX_DYNAMIC_SHARED_SIZE_BYTES", self._shared_limit(handle))
        return handle

    def _attributes(
        self, handle: Any, cooperative: bool, cluster: Dimensions | None, dependent: bool
    ) -> bytes:
        """Pack the attributes of a launch. They are empty if an ordinary launch does the same."""
        # A cooperative grid needs the whole GPU at once, so it gains nothing by starting early.
        attributes = _DEPENDENT if dependent and not cooperative and self._may_start_early else b""
        if cluster:
            blocks, arch = math.prod(cluster), devices.device(self._module.device).arch
            if arch.capability >= _HOPPER:
                attributes += _ATTRIBUTE.pack(_CLUSTER_ID, *cluster) + (_COOPERATIVE if cooperative else b"")
            elif blocks != 1:
                raise UnsupportedError(
                    f"Clusters need compute capability 9.0 or later, and GPU {self._module.device} has "
                    f"{arch}. Launch {self._symbol} without cluster=."
                )
            if blocks > _PORTABLE_CLUSTER_BLOCKS:
                outside_capture(_set_attribute, handle, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return attributes

    @functools.cached_property
    def _may_start_early(self) -> bool:
        # PTX for an older target cannot have `griddepcontrol.wait`, so it would read results too soon.
        target = divmod(_attribute(self._handle(), "PTX_VERSION"), 10)
        return target >= _HOPPER and version() >= _FIRST_DRIVER_TO_CAPTURE_DEPENDENT_LAUNCHES

    def _shared_limit(self, handle: Any) -> int:
        return devices.device(self._module.device).shared_per_block - _attribute(handle, "SHARED_SIZE_BYTES")

    def _explain(
        self,
        status: Any,
        handle: Any,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        cluster: Dimensions | None,
    ) -> Error:
        action = f"launching {self._symbol} with grid={grid}, block={block}, shared={shared}"
        if cluster:
            action += f", cluster={cluster}"
        if status.name == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE":
            return ArgumentError(
                f"{action}: a cooperative grid must fit on the GPU at once, so use at most "
                "resident_blocks(...) blocks for each multiprocessor"
            )
        if status.name == "CUDA_ERROR_INVALID_CLUSTER_SIZE":
            return ArgumentError(
                f"{action}: the cluster must divide the grid, match the kernel's __cluster_dims__ if it has "
                f"any, and fit the GPU. Up to {_PORTABLE_CLUSTER_BLOCKS} blocks fit a whole GPU, but a part "
                "of one, such as a green context, may need a smaller cluster"
            )
        if status.name in ("CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
            threads, room = _attribute(handle, "MAX_THREADS_PER_BLOCK"), self._shared_limit(handle)
            if shared > room:
                return ArgumentError(f"{action}: this GPU leaves it {room} bytes of dynamic shared memory")
            if math.prod(block) > threads:
                return ArgumentError(f"{action}: its blocks can have at most {threads} threads")
            for name, sizes, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
                if any(size > limit for size, limit in zip(sizes, limits, strict=True)):
                    return ArgumentError(f"{action}: a {name} can be at most {limits}")
        return failure(status, action)


def _attribute_key(name: str) -> Any:
    return getattr(cuda().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _attribute(function: Any, name: str) -> int:
    return int(call(cuda().cuFuncGetAttribute, _attribute_key(name), function))


def _set_attribute(function: Any, name: str, value: int) -> None:
    call(cuda().cuFuncSetAttribute, function, _attribute_key(name), value)
