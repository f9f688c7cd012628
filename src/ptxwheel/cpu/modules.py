"""A module on the CPU device, and its kernels with the limits that a GPU would put on a launch."""

import ctypes
import functools
import math
import weakref
from collections.abc import Sequence

from ptxwheel.cpu import decoder, launching, suppressions
from ptxwheel.cpu.decoder.image import MAGIC, Image
from ptxwheel.cpu.decoder.program import StatementError
from ptxwheel.cpu.library import KernelLimits, Problem, Request, core
from ptxwheel.cpu.memory import Region
from ptxwheel.cpu.sources import Source
from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.hardware import CPU, Device, DeviceId, Dimensions
from ptxwheel.targets import Target, parse_target

_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_MAX_CLUSTER = 16
_THREADS_PER_MULTIPROCESSOR = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536}


def threads_per_multiprocessor(arch: Target) -> int:
    return _THREADS_PER_MULTIPROCESSOR.get(arch.capability, 2048)


class RefusalError(UnsupportedError):
    """Every kernel of a module reaches what the device lacks. A caller that knows its source can say more."""

    problem: Problem


class LoadedModule:
    device: DeviceId = CPU

    def __init__(self, image: bytes, properties: Device) -> None:
        self.properties = properties
        decoded = Image(image if image.startswith(MAGIC) else decoder.decode(image.decode().rstrip("\0")))
        self.source = Source(decoded)
        """For reports. A loader replaces it with one that has the bundle's names and lines."""
        # Before 7.0, the lanes of a warp run in step, and need no barrier among themselves.
        self.lockstep = parse_target(decoded.target).major < 7
        problem = Problem()
        self.handle = core().load_module(decoded.words, problem)
        decoded.words = b""
        if not self.handle:
            raise self._load_error(problem)
        weakref.finalize(self, core().free_module, self.handle).atexit = False

    def _load_error(self, problem: Problem) -> Exception:
        from ptxwheel.cpu import reports

        if problem.kind != b"unsupported":
            return StatementError(problem.message.decode(errors="replace")).at(problem.line)
        error = RefusalError(reports.refusal(problem, self.source))
        error.problem = problem
        return error

    def entry(self, symbol: str, offsets: Sequence[int], size: int) -> "EntryPoint":
        return EntryPoint(self, symbol)

    def variable(self, symbol: str) -> tuple[int, int]:
        """Its address and size."""
        size = ctypes.c_uint64()
        address = core().find_variable(self.handle, symbol.encode(), size)
        if not address:
            raise ArgumentError(
                f"The module has no variable {symbol!r}. Declare it __constant__ or __device__, "
                "outside any namespace, and use it in a kernel."
            )
        return address, size.value

    def write(self, symbol: str, data: bytes, stream: int) -> None:
        address, size = self.variable(symbol)
        if len(data) != size:
            raise ArgumentError(
                f"{symbol} has {size} bytes and the value {len(data)}: match its type and size."
            )
        ctypes.memmove(address, data, len(data))


class EntryPoint:
    def __init__(self, module: LoadedModule, symbol: str) -> None:
        self._module, self._symbol, self.limits = module, symbol, KernelLimits()
        self._handle = core().find_kernel(module.handle, symbol.encode(), self.limits)
        if not self._handle:
            raise ArgumentError(f"The module has no kernel {symbol!r}.")
        if core().kernel_refusal(self._handle, problem := Problem()):
            raise self._error_of(b"", problem, [])

    def resident_blocks(self, threads: int, shared: int) -> int:
        """By threads and shared memory. Only an assembler knows the registers, which may allow fewer."""
        device, shared = self._module.properties, shared + self.limits.static_shared
        if threads > (self.limits.most_threads or _MAX_THREADS) or shared > device.shared_per_block:
            return 0
        by_threads = threads_per_multiprocessor(device.arch) // (-(-threads // 32) * 32)
        return min(by_threads, device.blocks_that_fit(shared), 32)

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
        """The kernel before has always finished, so a dependent launch is an ordinary one."""
        device, required = self._module.properties, tuple(self.limits.required_cluster)
        blocks = tuple(cluster or (required if any(required) else (1, 1, 1)))
        if math.prod(blocks) > 1 and device.arch.major < 9:
            raise UnsupportedError('Clusters need compute capability 9.0 or later: pass arch="9.0".')
        if fault := self.broken_limit(grid, block, shared, blocks, cooperative):
            raise ArgumentError(
                f"launching {self._symbol} with grid={grid}, block={block}, shared={shared}: {fault}"
            )
        request = Request(
            parameters=bytes(parameters),
            parameter_bytes=len(parameters),
            grid=tuple(grid),
            block=tuple(block),
            cluster=blocks,
            dynamic_shared=shared,
            multiprocessors=device.multiprocessors,
            resident_blocks=self.resident_blocks(math.prod(block), shared) * device.multiprocessors,
            lockstep=self._module.lockstep,
            cooperative=cooperative,
        )
        if suppressed := suppressions.active():
            lines = suppressions.ptx_lines(self._module.source, suppressed)
            request.suppressed_lines = (ctypes.c_uint32 * len(lines))(*lines)
            request.suppressed_count = len(lines)
        error_of = functools.partial(self._error_of, bytes(parameters))
        launching.run(self._symbol, self._module.handle, self._handle, request, error_of)

    def _error_of(self, parameters: bytes, problem: Problem, regions: list[Region]) -> Exception:
        from ptxwheel.cpu import reports  # a launch that succeeds needs no parser

        source = self._module.source
        for symbol in source.image.global_variables:
            address, size = self._module.variable(symbol)
            regions = [Region(address, address + size, True, f"`{symbol}`"), *regions]
        return reports.error_of(problem, reports.Launch(source, self._symbol, parameters, regions))

    def broken_limit(
        self, grid: Dimensions, block: Dimensions, shared: int, cluster: tuple[int, ...], cooperative: bool
    ) -> str | None:
        device, limits = self._module.properties, self.limits
        room, threads = (
            device.shared_per_block - limits.static_shared,
            min(limits.most_threads or _MAX_THREADS, _MAX_THREADS),
        )
        if not 0 <= shared <= room:
            return f"this GPU leaves it {room} bytes of dynamic shared memory"
        if math.prod(block) > threads:
            return f"its blocks can have at most {threads} threads"
        for name, sizes, most in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
            if not all(0 < size <= limit for size, limit in zip(sizes, most, strict=True)):
                return f"a {name} can be at most {most}"
        for name, given, required in (
            ("blocks", block, limits.required_block),
            ("clusters", cluster, limits.required_cluster),
        ):
            if any(required) and tuple(given) != tuple(required):
                return f"it was compiled for {name} of {tuple(required)}"
        if not 0 < math.prod(cluster) <= _MAX_CLUSTER or any(
            n % each for n, each in zip(grid, cluster, strict=True)
        ):
            return f"the cluster {cluster} must divide the grid and have at most {_MAX_CLUSTER} blocks"
        if (
            cooperative
            and math.prod(grid) > self.resident_blocks(math.prod(block), shared) * device.multiprocessors
        ):
            return "a cooperative grid must fit on the GPU at once, so use fewer blocks"
        return None
