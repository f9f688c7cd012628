"""The emulated driver's kernels: their attributes, occupancy and launches, and tensor maps."""

import ctypes
import struct
from dataclasses import dataclass, field
from typing import Any

from ptxwheel.bundle import FunctionInfo
from ptxwheel.cpu.modules import EntryPoint, LoadedModule
from ptxwheel.cpu.tensor_map import TensorMap
from ptxwheel.devices.cpu.host_driver.handles import Handles, has_no_effect, require, takes
from ptxwheel.devices.cpu.host_driver.memory import Memory
from ptxwheel.devices.cpu.host_driver.streams import Streams
from ptxwheel.devices.host_code import Status, StatusError, put
from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.hardware import Device, Dimensions
from ptxwheel.ptx.signatures import block_size

# CUfunction_attribute
_MOST_THREADS, _STATIC_SHARED, _REGISTERS, _PTX_VERSION, _BINARY_VERSION = 0, 1, 4, 5, 6
_DYNAMIC_SHARED, _CARVEOUT, _CLUSTER_IS_REQUIRED, _CLUSTER, _LARGE_CLUSTERS = 8, 9, 10, (11, 12, 13), 14
_LAST_ATTRIBUTE = 15
_UNKNOWN_REGISTERS = 32  # few enough to limit no occupancy, as in `resident_blocks`
_USUAL_SHARED, _PORTABLE_CLUSTER, _LARGEST_CLUSTER = 48 << 10, 8, 16

_CONFIG = struct.Struct("7I P P I")  # CUlaunchConfig
_ATTRIBUTE = struct.Struct("i 4x 3I 52x")  # CUlaunchAttribute
_COOPERATIVE, _CLUSTER_SIZE = 2, 4
# CUtensorMapDataType. Those past bfloat16 are float32 with other rounding.
_MAP_TYPES = (
    "uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16",
)  # fmt: skip


@dataclass
class _Kernel:
    entry: EntryPoint
    info: FunctionInfo
    attributes: dict[int, int] = field(default_factory=dict)


class Kernels:
    def __init__(self, device: Device, streams: Streams, memory: Memory) -> None:
        self._device, self._streams, self._memory = device, streams, memory
        self._kernels: Handles[_Kernel] = Handles("kernel")

    def add(self, module: LoadedModule, info: FunctionInfo) -> int:
        entry = EntryPoint(module, info.symbol)
        limits, (major, minor) = entry.limits, self._device.arch.capability
        attributes = {
            _MOST_THREADS: min(limits.most_threads or 1024, 1024),
            _STATIC_SHARED: limits.static_shared,
            _REGISTERS: info.registers or _UNKNOWN_REGISTERS,
            **dict.fromkeys([_PTX_VERSION, _BINARY_VERSION], 10 * major + minor),
            _DYNAMIC_SHARED: _USUAL_SHARED - limits.static_shared,
            _CARVEOUT: -1,
            _CLUSTER_IS_REQUIRED: any(limits.required_cluster),
            **dict(zip(_CLUSTER, limits.required_cluster, strict=True)),
        }
        return self._kernels.add(_Kernel(entry, info, attributes))

    cuFuncSetCacheConfig = has_no_effect

    @takes("pip")
    def cuFuncGetAttribute(self, value: int, attribute: int, function: int) -> None:
        require(0 <= attribute <= _LAST_ATTRIBUTE, f"a kernel has no attribute {attribute}")
        put(value, self._kernels[function].attributes.get(attribute, 0))

    @takes("pii")
    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        attributes = self._kernels[function].attributes
        room = self._device.shared_per_block - attributes[_STATIC_SHARED]
        require(_DYNAMIC_SHARED <= attribute <= _LAST_ATTRIBUTE, f"attribute {attribute} cannot be set")
        require(
            attribute != _DYNAMIC_SHARED or 0 <= value <= room, f"there are {room} bytes of shared memory"
        )
        attributes[attribute] = value

    @takes("ppip")
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, blocks: int, function: int, threads: int, shared: int
    ) -> None:
        kernel = self._kernels[function]
        require(threads > 0, "a block has no threads")
        fits = shared <= kernel.attributes[_DYNAMIC_SHARED]
        put(blocks, kernel.entry.resident_blocks(threads, shared) if fits else 0)

    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = cuOccupancyMaxActiveBlocksPerMultiprocessor

    @takes("ppii")
    def cuOccupancyAvailableDynamicSMemPerBlock(
        self, shared: int, function: int, blocks: int, threads: int
    ) -> None:
        kernel = self._kernels[function]
        require(threads > 0 and blocks > 0, "there are no threads")
        sizes = range(kernel.attributes[_DYNAMIC_SHARED] // 128 * 128, 0, -128)
        put(
            shared,
            next((size for size in sizes if kernel.entry.resident_blocks(threads, size) >= blocks), 0),
            8,
        )

    @takes("ppp")
    def cuOccupancyMaxActiveClusters(self, clusters: int, function: int, config: int) -> None:
        kernel = self._kernels[function]
        _, (x, y, z), shared, _, _, cluster = _read_config(config)
        blocks = kernel.entry.resident_blocks(x * y * z, shared) * self._device.multiprocessors
        x, y, z = self._cluster(kernel, cluster) or (1, 1, 1)
        put(clusters, blocks // (x * y * z))

    @takes("ppp")
    def cuOccupancyMaxPotentialClusterSize(self, size: int, function: int, config: int) -> None:
        put(size, _largest_cluster(self._kernels[function]))

    @takes("puuuuuuuppp")
    def cuLaunchKernel(self, function: int, *words: int) -> None:
        gx, gy, gz, bx, by, bz, shared, stream, arguments, extra = words
        if extra:
            raise UnsupportedError("The CPU device takes a kernel's arguments as a list, not in `extra`.")
        self._launch(function, arguments, (gx, gy, gz), (bx, by, bz), shared, stream, False, None)

    @takes("puuuuuuupp")
    def cuLaunchCooperativeKernel(self, function: int, *words: int) -> None:
        gx, gy, gz, bx, by, bz, shared, stream, arguments = words
        self._launch(function, arguments, (gx, gy, gz), (bx, by, bz), shared, stream, True, None)

    @takes("ppp")
    def cuLaunchKernelEx(self, config: int, function: int, arguments: int) -> None:
        self._launch(function, arguments, *_read_config(config))

    def _cluster(self, kernel: _Kernel, given: Dimensions | None) -> Dimensions | None:
        x, y, z = given or (kernel.attributes[axis] for axis in _CLUSTER)
        require(x * y * z <= _largest_cluster(kernel), "the cluster is too large")
        return (x, y, z) if x * y * z else None

    def _launch(
        self,
        function: int,
        arguments: int,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        stream: int,
        cooperative: bool,
        cluster: Dimensions | None,
    ) -> None:
        kernel = self._kernels[function]
        cluster = self._cluster(kernel, cluster)
        require(shared <= kernel.attributes[_DYNAMIC_SHARED], f"{shared} bytes need cudaFuncSetAttribute")
        if fault := kernel.entry.broken_limit(grid, block, shared, cluster or (1, 1, 1), cooperative):
            is_too_large = fault.startswith("a cooperative")
            raise StatusError(
                Status.COOPERATIVE_LAUNCH_TOO_LARGE if is_too_large else Status.INVALID_VALUE, fault
            )
        parameters = kernel.info.parameters
        require(arguments or not parameters, "there are no arguments")
        packed = bytearray(block_size(parameters))
        for each, at in zip(parameters, _array(ctypes.c_size_t, len(parameters), arguments), strict=True):
            packed[each.offset : each.offset + each.size] = ctypes.string_at(at, each.size)

        def work() -> None:
            with self._memory.reaching(memoryview(packed)[: len(packed) // 8 * 8].cast("Q")):
                kernel.entry.launch(bytes(packed), grid, block, shared, 0, cooperative, cluster)

        self._streams.enqueue(stream, work)

    @takes("piupppppiiii")
    def cuTensorMapEncodeTiled(self, result: int, code: int, rank: int, pointer: int, *words: int) -> None:
        shape, strides, box, steps, interleave, swizzle, _, fills_nan = words
        require(self._device.arch.major >= 9, "tensor maps need 9.0", Status.NOT_SUPPORTED)
        require(result and result % 64 == 0 and 1 <= rank <= 5, "the map's address or rank is wrong")
        is_dense = all(step == 1 for step in _array(ctypes.c_uint32, rank, steps))
        if not (is_dense and 0 <= code < len(_MAP_TYPES) and 0 <= swizzle <= 3) or interleave or fills_nan:
            raise UnsupportedError(
                "The CPU device has no tensor map that interleaves, skips, packs or rounds elements, or that "
                "fills with NaN. Run it on a GPU."
            )
        try:
            described = TensorMap(
                _array(ctypes.c_uint64, rank, shape),
                _array(ctypes.c_uint64, rank - 1, strides),
                _array(ctypes.c_uint32, rank, box),
                _MAP_TYPES[code],
                swizzle and 16 << swizzle,
            ).at(pointer)
        except ArgumentError as error:
            raise StatusError(Status.INVALID_VALUE, str(error)) from None
        ctypes.memmove(result, described, len(described))

    @takes("pp")
    def cuTensorMapReplaceAddress(self, described: int, pointer: int) -> None:
        require(pointer and pointer % 16 == 0, "the address is no multiple of 16")
        put(described, pointer, 8)


def _largest_cluster(kernel: _Kernel) -> int:
    return _LARGEST_CLUSTER if kernel.attributes.get(_LARGE_CLUSTERS) else _PORTABLE_CLUSTER


def _array(kind: Any, length: int, address: int) -> list[int]:
    return list((kind * length).from_address(address)) if length else []


def _read_config(config: int) -> tuple[Dimensions, Dimensions, int, int, bool, Dimensions | None]:
    """The grid, block, shared bytes, stream, whether it is cooperative, and the cluster."""
    gx, gy, gz, bx, by, bz, shared, stream, at, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
    listed = _ATTRIBUTE.iter_unpack(ctypes.string_at(at, count * _ATTRIBUTE.size) if count else b"")
    values = {kind: (x, y, z) for kind, x, y, z in listed}
    is_cooperative = bool(values.get(_COOPERATIVE, (0,))[0])
    return (gx, gy, gz), (bx, by, bz), shared, stream, is_cooperative, values.get(_CLUSTER_SIZE)
