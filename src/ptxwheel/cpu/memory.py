"""The host memory that a kernel on the CPU device may touch. Any other address is a fault."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError

# Read as a float of any width, this byte gives NaN.
POISON = 0xFF
_DEFINED, _NEW_MEMORY = 0, 1  # origins, as core/machine/undefined.hpp numbers them
ALIGNMENT = 256  # as cuMemAlloc promises
_NEAR_BYTES = 1 << 16


class Region(NamedTuple):
    begin: int
    end: int
    writable: bool
    name: str
    origins: int = 0
    """If it started undefined, the address of a shadow that says which bytes still are."""


def region_of(
    pointer: int, shape: Sequence[int], byte_strides: Sequence[int], item_size: int, writable: bool, name: str
) -> Region:
    """From an array's lowest byte to its highest."""
    if 0 in shape:
        return Region(0, 0, False, name)
    reaches = [(size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True)]
    below, above = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return Region(pointer + below, pointer + above + item_size, writable, name)


def region_of_array(array: Any, name: str) -> Region:
    if getattr(array, "is_cpu", False):
        size = array.element_size()
        return region_of(array.data_ptr(), array.shape, [size * n for n in array.stride()], size, True, name)
    if hasattr(array, "__array_interface__") and hasattr(array, "strides"):
        pointer, read_only = array.__array_interface__["data"]
        return region_of(pointer, array.shape, array.strides, array.itemsize, not read_only, name)
    raise ArgumentTypeError(f"accessible takes NumPy arrays and CPU tensors, not {type(array).__name__}.")


class Grant:
    """Regions that kernels may touch, until the grant is closed or dropped."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self._owners: list[object] = []
        # With no callback, since Python would swallow a KeyboardInterrupt that fell inside one.
        self._reference = weakref.ref(self)
        _grants.add(self._reference)

    def add(self, region: Region, owner: object) -> None:
        self.keep(owner)
        if region.begin < region.end:
            self.regions.append(region)

    def add_undefined(self, pointer: int, nbytes: int, name: str, owner: object) -> None:
        """New memory. It is poisoned, and kernels must write it before they rely on it."""
        self.keep(origins := (ctypes.c_char * nbytes)())
        ctypes.memset(origins, _NEW_MEMORY, nbytes)
        ctypes.memset(pointer, POISON, nbytes)
        self.add(Region(pointer, pointer + nbytes, True, name, ctypes.addressof(origins)), owner)

    def keep(self, owner: object) -> None:
        self._owners.append(owner)

    def close(self) -> None:
        _grants.discard(self._reference)
        self.regions, self._owners = [], []


_grants: set[weakref.ref[Grant]] = set()


def granted() -> tuple[list[Region], list[object]]:
    """Every open region, and the objects that keep them allocated for as long as the caller holds them."""
    regions: list[Region] = []
    owners: list[object] = []
    for reference in _grants.copy():
        if (grant := reference()) is None:
            _grants.discard(reference)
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
        raise ArgumentError(
            f"{nbytes} bytes at {pointer:#x} are out of bounds. {explain(pointer, granted()[0])}."
        )


def note_written(pointer: int, nbytes: int, source: int = 0) -> None:
    """The host has written these bytes. If it copied them from `source`, they are as defined as those."""
    regions, _owners = granted()

    def origins_of(start: int) -> int:
        around = (each for each in regions if each.origins and each.begin <= start <= each.end - nbytes)
        return next((each.origins + start - each.begin for each in around), 0)

    if (own := origins_of(pointer)) and (copied := origins_of(source)):
        ctypes.memmove(own, copied, nbytes)
    elif own:
        ctypes.memset(own, _DEFINED, nbytes)


def explain(address: int, regions: list[Region], pointer: int = 0) -> str:
    """Where a faulting address lies among the arrays. `pointer` is the argument that it derives from."""
    regions = [each for each in regions if each.begin <= pointer < each.end] or regions
    near = min(regions, key=lambda each: max(each.begin - address, address + 1 - each.end), default=None)
    if near is None or not near.begin - _NEAR_BYTES < address < near.end + _NEAR_BYTES:
        return (
            "It is in none of the call's arrays. If it is in an array that was passed as a bare address, "
            "launch inside `with ptxwheel.cpu.accessible(array)`"
        )
    access = "" if near.writable else " and is read-only"
    offset, size = address - near.begin, near.end - near.begin
    return f"That is byte {offset} of {near.name}, which spans {size} bytes{access}"


class Allocation:
    """Poisoned memory that kernels may touch for as long as this object lives."""

    def __init__(self, nbytes: int, name: str = "an allocation", *, host_writes: bool = False) -> None:
        """If the host writes to it directly, nothing can tell which bytes are defined."""
        self._buffer = (ctypes.c_char * (nbytes + ALIGNMENT))()
        self.pointer = -(-ctypes.addressof(self._buffer) // ALIGNMENT) * ALIGNMENT
        self._grant = Grant()
        self._grant.add_undefined(self.pointer, nbytes, name, self._buffer)
        if host_writes:
            note_written(self.pointer, nbytes)
