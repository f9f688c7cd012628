"""The copies and dispatches of one call, which go to the device together."""

import contextlib
import ctypes
import itertools
import struct
import threading
import time
from collections.abc import Iterable, Iterator

from ptxwheel.errors import ArgumentError
from ptxwheel.hardware import Dimensions
from ptxwheel.vulkan import structures
from ptxwheel.vulkan.context import Context
from ptxwheel.vulkan.memory import Buffer, Heap
from ptxwheel.vulkan.pipelines import COMPUTE_STAGE, Pipeline
from ptxwheel.vulkan.structures import array

_COMPUTE_AND_COPIES, _HOST_STAGE = 0x800 | 0x1000, 0x4000
_WRITES, _READS, _HOST_READS = 0x40 | 0x1000, 0x20 | 0x800, 0x2000
_BARRIER = structures.MemoryBarrier(sourceAccess=_WRITES, targetAccess=_WRITES | _READS | _HOST_READS)
_BEGIN_ONCE = structures.CommandBufferBeginInfo(flags=1)
_COPY = struct.Struct("QQQ")  # VkBufferCopy: the two offsets, and the size

_STAGING_BYTES = 256 << 10
_MOST_STAGED_BYTES = 64 << 20


class Batch:
    """Each command waits for those before it. One thread uses a batch at a time."""

    def __init__(self, context: Context, heap: Heap) -> None:
        self._context, self._heap, self._run = context, heap, context.vulkan.run
        info = structures.CommandPoolCreateInfo(family=context.queue_family)
        self._pool = context.create("vkCreateCommandPool", info, None)
        info = structures.CommandBufferAllocateInfo(commandPool=self._pool, count=1)
        self._commands = context.create("vkAllocateCommandBuffers", info)
        self._fence = array(
            ctypes.c_uint64, [context.create("vkCreateFence", structures.FenceCreateInfo(), None)]
        )
        self._submission = structures.SubmitInfo(
            count=1, pCommandBuffers=array(ctypes.c_void_p, [self._commands])
        )
        self._is_recording = False
        self.has_work = False
        """Whether it does more than bring arrays to the device."""
        self.seconds_on_device = 0.0
        self._taken: list[Buffer] = []
        self._imported: list[Buffer] = []
        self._staging: list[Buffer] = []
        self._staged = 0  # bytes of the last staging buffer

    def scratch(self, nbytes: int) -> Buffer:
        """Device memory that lasts until `clear`."""
        self._taken.append(self._heap.take(nbytes))
        return self._taken[-1]

    def imported(self, begin: int, end: int) -> Buffer | None:
        """As `Heap.imported`, until `clear`."""
        if buffer := self._heap.imported(begin, end):
            self._imported.append(buffer)
        return buffer

    def upload(self, target: Buffer, offset: int, host: int, nbytes: int, may_import: bool) -> None:
        """The host's memory must stay as it is until the batch has run."""
        if may_import and (source := self.imported(host, host + nbytes)):
            return self._copy(source, target, [(host - source.host, offset, nbytes)])
        for done in range(0, nbytes, _MOST_STAGED_BYTES):
            size = min(nbytes - done, _MOST_STAGED_BYTES)
            self.scatter(target, [offset + done], host + done, size)

    def scatter(self, target: Buffer, offsets: list[int], source: int | bytes, size: int) -> None:
        """Copy successive pieces of `size` bytes, which are read at once, to these offsets."""
        if sum(each.size for each in self._staging) > _MOST_STAGED_BYTES:
            self.run()
            self._release(self._staging)
        staging, start = self._stage(size * len(offsets))
        ctypes.memmove(staging.host + start, source, size * len(offsets))
        self._copy(staging, target, zip(itertools.count(start, size), offsets, itertools.repeat(size)))

    def download(self, source: Buffer, offset: int, nbytes: int) -> int:
        """The host address at which the bytes are after `run`, until the next upload or `clear`."""
        staging, start = self._stage(nbytes)
        self._copy(source, staging, [(offset, start, nbytes)])
        return staging.host + start

    def dispatch(self, pipeline: Pipeline, push_constants: bytes, grid: Dimensions) -> None:
        self._barrier()
        self.has_work = True
        self._run("vkCmdBindPipeline", self._commands, 1, pipeline.handle)
        if push_constants:
            padded = push_constants + bytes(-len(push_constants) % 4)
            self._run(
                "vkCmdPushConstants", self._commands, pipeline.layout, COMPUTE_STAGE, 0, len(padded), padded
            )
        self._run("vkCmdDispatch", self._commands, *grid)

    def run(self) -> None:
        """Submit what has been recorded, and wait for it."""
        if self._is_recording:
            self._barrier()
            self._is_recording = False
            self._context.vulkan.call("vkEndCommandBuffer", self._commands)
            started = time.perf_counter()
            self._context.execute(self._submission, self._fence)
            self.seconds_on_device += time.perf_counter() - started

    def clear(self) -> None:
        """Drop what has not run, and let go of all memory."""
        self._is_recording = self.has_work = False
        while self._imported:
            self._heap.destroy(self._imported.pop())
        self._release(self._taken)
        self._release(self._staging)

    def _release(self, buffers: list[Buffer]) -> None:
        while buffers:
            self._heap.release(buffers.pop())

    def _stage(self, nbytes: int) -> tuple[Buffer, int]:
        if not self._staging or self._staged + nbytes > self._staging[-1].size:
            self._staging.append(self._heap.take(max(nbytes, _STAGING_BYTES), staging=True))
            self._staged = 0
        start, self._staged = self._staged, self._staged + nbytes + -nbytes % 64
        return self._staging[-1], start

    def _copy(self, source: Buffer, target: Buffer, pieces: Iterable[tuple[int, int, int]]) -> None:
        if regions := b"".join(_COPY.pack(*piece) for piece in pieces if piece[2]):
            self._barrier()
            count = len(regions) // _COPY.size
            self._run("vkCmdCopyBuffer", self._commands, source.handle, target.handle, count, regions)

    def _barrier(self) -> None:
        if not self._is_recording:
            self._context.call("vkResetCommandPool", self._pool, 0)
            self._context.vulkan.call("vkBeginCommandBuffer", self._commands, _BEGIN_ONCE)
            self._is_recording = True
        stages = _COMPUTE_AND_COPIES, _COMPUTE_AND_COPIES | _HOST_STAGE
        self._run("vkCmdPipelineBarrier", self._commands, *stages, 0, 1, _BARRIER, 0, None, 0, None)


class Streams:
    """Numbers a device's open batches, so that a launch can name its call's as it would a CUDA stream."""

    def __init__(self, context: Context, heap: Heap) -> None:
        self._context, self._heap = context, heap
        self._idle: list[Batch] = []
        self._open: dict[int, Batch] = {}
        self._numbers = itertools.count(1)
        self.copying_back = threading.RLock()
        """Held from the upload of a host array until its copy back, which could undo another's writes."""

    def open(self, asked: object = None) -> tuple[int, Batch]:
        """`asked` is the stream that a caller gave, if any."""
        if asked not in (None, 0):
            raise ArgumentError(
                "A call on Vulkan has ended when it returns, and takes no stream: leave it out."
            )
        self._context.require_usable()
        try:
            batch = self._idle.pop()
        except IndexError:
            batch = Batch(self._context, self._heap)
        stream = next(self._numbers)
        self._open[stream] = batch
        return stream, batch

    def close(self, stream: int) -> None:
        batch = self._open.pop(stream)
        batch.clear()
        self._idle.append(batch)

    @contextlib.contextmanager
    def batch(self, stream: int = 0) -> Iterator[Batch]:
        """A stream's batch. For stream 0 it is a new one, which runs when the block ends."""
        if stream in self._open:
            yield self._open[stream]
            return
        stream, batch = self.open(stream)
        try:
            yield batch
            batch.run()
        finally:
            self.close(stream)
