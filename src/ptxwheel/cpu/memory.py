"""The host memory that a kernel on the CPU device may touch. Any other address is a fault."""

import ctypes
import threading
import weakref
from typing import NamedTuple

# Read as a float of any width, this byte gives NaN.
POISON = 0xFF
ALIGNMENT = 256  # as cuMemAlloc promises


class Region(NamedTuple):
    begin: int
    end: int
    writable: bool
    name: str


class Grant:
    """Regions that kernels may touch, until the grant is closed or dropped."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self._owners: list[object] = []
        with _lock:
            _grants.add(self)

    def add(self, region: Region, owner: object) -> None:
        if region.begin < region.end:
            self.regions.append(region)
            self._owners.append(owner)

    def close(self) -> None:
        self.regions, self._owners = [], []


_grants: weakref.WeakSet[Grant] = weakref.WeakSet()
_lock = threading.RLock()


def granted() -> tuple[list[Region], list[object]]:
    """Every open region, and the objects that keep them allocated for as long as the caller holds them."""
    with _lock:
        grants = list(_grants)
    owners = [owner for grant in grants for owner in grant._owners]
    return [region for grant in grants for region in grant.regions], owners


class Allocation:
    """Poisoned memory that kernels may touch for as long as this object lives."""

    def __init__(self, nbytes: int, name: str = "an allocation") -> None:
        self._buffer = (ctypes.c_char * (nbytes + ALIGNMENT))()
        self.pointer = -(-ctypes.addressof(self._buffer) // ALIGNMENT) * ALIGNMENT
        ctypes.memset(self.pointer, POISON, nbytes)
        self._grant = Grant()
        self._grant.add(Region(self.pointer, self.pointer + nbytes, True, name), self._buffer)
