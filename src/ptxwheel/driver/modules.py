"""Loading code into contexts, and launching it."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from ptxwheel.devices import Dimensions
from ptxwheel.driver import devices
from ptxwheel.driver.api import JitLog, call, creation_lock, cuda, failure
from ptxwheel.driver.context import Activation, relaxed_capture
from ptxwheel.driver.linker import jit_options
from ptxwheel.driver.streams import is_capturing
from ptxwheel.errors import ArgumentError, Error

_MAX_GRID = (2**31 - 1, 65535, 65535)


class LoadedModule:
    """A cubin, or PTX, on one device. It is loaded again into each context that launches it.

    It is never unloaded: a captured graph may use it for as long as the context lives.
    """

    def __init__(self, image: bytes, device: int, options: Iterable[str] = ()) -> None:
        self.device = device
        self._image = image
        self._options = jit_options(options)
        self._handles: dict[int, Any] = {}

    def handle(self, context_id: int) -> Any:
        """The module in the current context, whose ID is given."""
        if context_id not in self._handles:
            # No lock: compiling PTX takes long, and a race only loads a spare copy.
            cu, log = cuda(), JitLog()
            settings = log.options | self._options
            with relaxed_capture():
                status, handle = cu.cuModuleLoadDataEx(
                    self._image, len(settings), list(settings), list(settings.values())
                )
                log.check(status, f"loading a module on GPU {self.device}")
                if self._handles.setdefault(context_id, handle) is not handle:
                    cu.cuModuleUnload(handle)
        return self._handles[context_id]

    def entry(self, symbol: str, offsets: Sequence[int], size: int) -> "EntryPoint":
        return EntryPoint(self, symbol, offsets, size)

    def write(self, symbol: str, data: bytes, stream: int) -> None:
        """Set a variable in stream order. The driver has taken the bytes by the time this returns."""
        cu = cuda()
        if is_capturing(self.device, stream):
            raise ArgumentError(
                f"A graph cannot hold the host's value for {symbol}: write it before the capture."
            )
        with Activation(self.device) as context_id:
            status, address, size = cu.cuModuleGetGlobal(self.handle(context_id), symbol.encode())
            if status.name == "CUDA_ERROR_NOT_FOUND":
                raise ArgumentError(
                    f"The module has no variable {symbol!r}. Declare it __constant__ or __device__, "
                    "outside any namespace, and use it in a kernel."
                )
            if status:
                raise failure(status, f"looking up the variable {symbol}")
            if len(data) != size:
                raise ArgumentError(
                    f"{symbol} has {size} bytes and the value {len(data)}: match its type and size."
                )
            call(cu.cuMemcpyHtoDAsync, address, data, size, stream)


def load_module(image: bytes, device: int, options: Iterable[str] = ()) -> LoadedModule:
    """Hand a cubin or PTX to the driver now. `options`, spelt as for ptxas, apply to PTX."""
    module = LoadedModule(image, device, options)
    with Activation(device) as context_id:
        module.handle(context_id)
    return module


class _Staging:
    """A parameter block, and the pointers into it that the driver takes.

    The driver can also take the block whole, but only in the cubin's own layout, which PTX does not fix.
    """

    def __init__(self, offsets: Sequence[int], size: int) -> None:
        self._block = (ctypes.c_char * size)()
        self._pointers = (ctypes.c_void_p * len(offsets))(
            *(ctypes.addressof(self._block) + o for o in offsets)
        )
        self.bytes = memoryview(self._block).cast("B") if size else memoryview(bytearray())
        self.address = ctypes.addressof(self._pointers) if offsets else 0


class EntryPoint:
    """One kernel of a module, whose parameters lie at `offsets` in a block of `size` bytes."""

    def __init__(self, module: LoadedModule, symbol: str, offsets: Sequence[int], size: int) -> None:
        self._module = module
        self._symbol = symbol
        self._offsets = offsets
        self._size = size
        self._handles: dict[int, Any] = {}
        self._idle: list[_Staging] = []  # the GIL is released in a launch, so each takes its own

    def launch(
        self,
        parameters: bytes,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        stream: int,
        cooperative: bool = False,
    ) -> None:
        cu = cuda()
        handle = self._handles.get(cu.cuCtxGetId(None)[1])
        if handle is None:
            with Activation(self._module.device) as context_id:
                self._resolve(context_id)
                return self.launch(parameters, grid, block, shared, stream, cooperative)
        try:
            staging = self._idle.pop()
        except IndexError:
            staging = _Staging(self._offsets, self._size)
        staging.bytes[:] = parameters
        if cooperative:
            (status,) = cu.cuLaunchCooperativeKernel(handle, *grid, *block, shared, stream, staging.address)
        else:
            (status,) = cu.cuLaunchKernel(handle, *grid, *block, shared, stream, staging.address, 0)
        self._idle.append(staging)
        if status:
            raise self._explain(status, handle, grid, block, shared)

    def _resolve(self, context_id: int) -> None:
        if context_id in self._handles:
            return
        cu, module = cuda(), self._module.handle(context_id)
        with creation_lock, relaxed_capture():
            handle = call(cu.cuModuleGetFunction, module, self._symbol.encode())
            # Only a ceiling: occupancy goes by what each launch asks for.
            key = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if self._shared_limit(handle) > call(cu.cuFuncGetAttribute, key, handle):
                call(cu.cuFuncSetAttribute, handle, key, self._shared_limit(handle))
            self._handles[context_id] = handle

    def _shared_limit(self, handle: Any) -> int:
        return devices.device(self._module.device).shared_per_block - _attribute(handle, "SHARED_SIZE_BYTES")

    def _explain(self, status: Any, handle: Any, grid: Dimensions, block: Dimensions, shared: int) -> Error:
        action = f"launching {self._symbol} with grid={grid}, block={block}, shared={shared}"
        if status.name == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE":
            return ArgumentError(
                f"{action}: a cooperative grid must fit on the GPU at once, so use fewer blocks"
            )
        if status.name in ("CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
            threads, room = _attribute(handle, "MAX_THREADS_PER_BLOCK"), self._shared_limit(handle)
            if shared > room:
                return ArgumentError(f"{action}: this GPU leaves it {room} bytes of dynamic shared memory")
            if block[0] * block[1] * block[2] > threads:
                return ArgumentError(f"{action}: its blocks can have at most {threads} threads")
            if any(size > limit for size, limit in zip(grid, _MAX_GRID, strict=True)):
                return ArgumentError(f"{action}: a grid can be at most {_MAX_GRID}")
        return failure(status, action)


def _attribute(function: Any, name: str) -> int:
    cu = cuda()
    key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(call(cu.cuFuncGetAttribute, key, function))
