"""The host memory that a kernel on the CPU device may touch. Any other address is a fault."""

import ctypes
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.extents import extent

# Read as a float of any width, this byte gives NaN.
POISON = 0xFF
_DEFINED, _NEW_MEMORY, _COMPUTED = 0, 1, 0x80  # origins, as core/machine/undefined.hpp numbers them
ALIGNMENT = 256  # as cuMemAlloc promises
_NEAR_BYTES = 1 << 16
_QUARANTINE_BYTES = 16 << 20


class Region(NamedTuple):
    begin: int
    end: int
    writable: bool
    name: str
    origins: int = 0
    """If it started undefined, the address of a shadow that says which bytes still are."""
    is_freed: bool = False
    garbage: list[Exception] | None = None
    """If the host sees it only by copying: the fault to raise should a copy meet an undefined result."""
    is_workspace: bool = False
    """Callers lend workspaces as flat arrays of bytes, so kernels may leave garbage in those."""

    @property
    def words(self) -> tuple[int, ...]:
        """As the core takes it."""
        is_scratch = self.is_workspace or self.garbage is not None
        return self.begin, self.end, self.writable, self.origins, is_scratch


def region_of(
    pointer: int, shape: Sequence[int], byte_strides: Sequence[int], item_size: int, writable: bool, name: str
) -> Region:
    """From an array's lowest byte to its highest."""
    begin, end = extent(pointer, shape, byte_strides, item_size)
    return Region(begin, end, writable, name, is_workspace=len(shape) == item_size == 1)


def region_of_array(array: Any, name: str) -> Region:
    if getattr(array, "is_cpu", False):
        size = array.element_size()
        return region_of(array.data_ptr(), array.shape, [size * n for n in array.stride()], size, True, name)
    if hasattr(array, "__array_interface__") and hasattr(array, "strides"):
        pointer, read_only = array.__array_interface__["data"]
        return region_of(pointer, array.shape, array.strides, array.itemsize, not read_only, name)
    raise ArgumentTypeError(f"accessible takes NumPy arrays and CPU tensors, not {type(array).__name__}.")


class _Freed(NamedTuple):
    region: Region
    buffer: object
    """Kept for a while, since a stale pointer would pass for valid in a new allocation at its address."""


class Grant:
    """Regions that kernels may touch, until the grant is closed or dropped."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self._owners: list[object] = []
        # With no callback, since Python would swallow a KeyboardInterrupt that fell inside one.
        self._reference = weakref.ref(self)
        _grants[self._reference] = None

    def add(self, region: Region, owner: object) -> None:
        self.keep(owner)
        if region.begin < region.end:
            self.regions.append(region)

    def add_undefined(
        self, pointer: int, nbytes: int, name: str, owner: object, *, is_scratch: bool = False
    ) -> None:
        """New memory. It is poisoned, and kernels must write it before they rely on it."""
        self.keep(origins := (ctypes.c_char * nbytes)())
        ctypes.memset(origins, _NEW_MEMORY, nbytes)
        ctypes.memset(pointer, POISON, nbytes)
        region = Region(pointer, pointer + nbytes, True, name, ctypes.addressof(origins))
        self.add(region._replace(garbage=[] if is_scratch else None), owner)

    def keep(self, owner: object) -> None:
        self._owners.append(owner)

    def frees_at_its_end(self, buffer: object = None) -> None:
        """A later fault in its one region is then a use after free."""
        for region in self.regions:
            is_small = region.end - region.begin <= _QUARANTINE_BYTES
            _grants[self._reference] = _Freed(region._replace(is_freed=True), buffer if is_small else None)

    def close(self) -> None:
        _forget(self._reference)
        self.regions, self._owners = [], []


_grants: dict[weakref.ref[Grant], _Freed | None] = {}
_freed: deque[Region] = deque(maxlen=256)
_quarantine: deque[_Freed] = deque(maxlen=256)


def _forget(reference: weakref.ref[Grant]) -> None:
    if freed := _grants.pop(reference, None):
        _freed.appendleft(freed.region)
    if freed and freed.buffer is not None:
        _quarantine.append(freed)
        with suppress(IndexError):  # another thread may be emptying it too
            while sum(each.region.end - each.region.begin for each in _quarantine.copy()) > _QUARANTINE_BYTES:
                _quarantine.popleft()


def granted() -> tuple[list[Region], list[object]]:
    """Every open region, and the objects that keep them allocated for as long as the caller holds them."""
    regions: list[Region] = []
    owners: list[object] = []
    for reference in _grants.copy():
        if (grant := reference()) is None:
            _forget(reference)
        else:
            owners.append(grant._owners)
            regions += grant.regions
    return regions, owners


@contextmanager
def accessible(*arrays: Any) -> Iterator[None]:
    """Let kernels touch NumPy arrays or CPU tensors that reach them only as addresses, as in a struct."""
    grant = Grant()
    for number, array in enumerate(arrays, 1):
        grant.add(region_of_array(array, f"accessible array {number}"), array)
    try:
        yield
    finally:
        grant.close()


def require_granted(pointer: int, nbytes: int, *, writable: bool) -> None:
    regions = [each for each in granted()[0] if each.writable or not writable]
    if nbytes and not any(each.begin <= pointer <= pointer + nbytes <= each.end for each in regions):
        where = describe(pointer, region_near(pointer, granted()[0]))
        raise ArgumentError(f"{nbytes} bytes at {pointer:#x} are out of bounds. {where}.")


def note_written(pointer: int, nbytes: int, source: int = 0) -> None:
    """The host has written these bytes. If it copied them from `source`, they are as defined as those."""
    regions, _owners = granted()

    def region_at(start: int) -> Region | None:
        return next(
            (each for each in regions if each.origins and each.begin <= start <= each.end - nbytes), None
        )

    own, copied = region_at(pointer), region_at(source)
    if own and copied and own.garbage is not None:
        ctypes.memmove(own.origins + pointer - own.begin, copied.origins + source - copied.begin, nbytes)
        own.garbage[:] = copied.garbage or own.garbage
        return
    if own:
        ctypes.memset(own.origins + pointer - own.begin, _DEFINED, nbytes)
    require_no_garbage(source, nbytes)


def note_garbage(address: int, fault: Exception, regions: Sequence[Region]) -> None:
    """A kernel has stored an undefined value there."""
    for each in regions:
        if each.garbage is not None and each.begin <= address < each.end:
            each.garbage[:] = [fault]


def require_no_garbage(pointer: int, nbytes: int) -> None:
    """The host is about to take these bytes as a result."""
    regions, _owners = granted()
    for each in regions:
        if each.garbage and each.begin <= pointer <= each.end - nbytes:
            origins = ctypes.string_at(each.origins + pointer - each.begin, nbytes)
            if origins.translate(None, bytes(range(_COMPUTED))):
                raise each.garbage[0]


def region_near(address: int, regions: Sequence[Region], pointer: int = 0) -> Region | None:
    """What a faulting address was meant for. `pointer` is the argument that it derives from, if known."""

    def distance(region: Region) -> int:
        return max(region.begin - address, address + 1 - region.end, 0)

    for start in (pointer, address):
        for among in (regions, _freed.copy()):
            if holding := [each for each in among if each.begin <= start < each.end]:
                return min(holding, key=distance)
    near = [each for each in regions if (each.end == pointer if pointer else distance(each) < _NEAR_BYTES)]
    return min(near, key=distance, default=None)


def describe(address: int, region: Region | None) -> str:
    if region is None:
        return (
            "It is in none of the call's arrays. If it is in an array that was passed as a bare address, "
            "launch inside `with ptxwheel.cpu.accessible(array)`"
        )
    size = region.end - region.begin
    state = " and has been freed" if region.is_freed else "" if region.writable else " and is read-only"
    return f"That is byte {address - region.begin} of {region.name}, which spans {size} bytes{state}"


class Allocation:
    """Poisoned memory that kernels may touch for as long as this object lives."""

    def __init__(self, nbytes: int, name: str = "an allocation", *, host_writes: bool = False) -> None:
        """If the host writes to it directly, nothing can tell which bytes are defined."""
        self._buffer = (ctypes.c_char * (nbytes + ALIGNMENT))()
        self.pointer = -(-ctypes.addressof(self._buffer) // ALIGNMENT) * ALIGNMENT
        self._grant = Grant()
        self._grant.add_undefined(self.pointer, nbytes, name, self._buffer, is_scratch=not host_writes)
        self._grant.frees_at_its_end(self._buffer)
        if host_writes:
            note_written(self.pointer, nbytes)
