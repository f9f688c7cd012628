"""What a device does for an extension's host code: it supplies the functions of CUDA's driver."""

from __future__ import annotations

import ctypes
import enum
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ptxwheel.errors import KernelFault

if TYPE_CHECKING:
    from ptxwheel.bundle import FunctionInfo
    from ptxwheel.devices.interface import ComputeDevice, LoadedCode


class Status(enum.IntEnum):
    """CUDA's error codes."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    ILLEGAL_ADDRESS = 700
    ASSERT = 710
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    UNKNOWN = 999

    @classmethod
    def of_fault(cls, fault: KernelFault) -> Status:
        return {"assert": cls.ASSERT, "bounds": cls.ILLEGAL_ADDRESS}.get(fault.kind, cls.LAUNCH_FAILED)


class StatusError(Exception):
    """What a GPU's driver would only return. Host code may handle it, so it never reaches Python's caller."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


C_TYPES: dict[str, Any] = {
    "p": ctypes.c_size_t,  # a pointer or a size
    "u": ctypes.c_uint,
    "i": ctypes.c_int,
    "s": ctypes.c_char_p,
    "d": ctypes.c_double,
}


class Callback(NamedTuple):
    """A C function that is written in Python. It returns None for success."""

    parameters: str
    """A letter of `C_TYPES` for each."""
    function: Callable[..., int | None]


def put(address: int, value: int, size: int = 4) -> None:
    """Store a C function's result."""
    if not address:
        raise StatusError(Status.INVALID_VALUE, "the place for a result is null")
    ctypes.memmove(address, int(value).to_bytes(size, sys.byteorder, signed=value < 0), size)


class Contents(enum.Enum):
    """What the CPU device is to assume of host memory that kernels may touch."""

    WRITTEN = enum.auto()
    UNDEFINED = enum.auto()
    WORKSPACE = enum.auto()


class HostDriver(Protocol):
    takes_host_memory: bool

    def device_count(self) -> int: ...

    def device(self, index: int) -> ComputeDevice: ...

    def function_named(self, name: str, address_of: Callable[[Callback], int]) -> int | Callback:
        """A function of the driver, or of one of NVIDIA's libraries, by its symbol."""

    def kernel(self, code: LoadedCode, info: FunctionInfo) -> int:
        """Its CUfunction in the current context."""

    def variable(self, code: LoadedCode, symbol: str) -> int:
        """Its address in the current context."""

    def allow(self, pointer: int, nbytes: int, name: str, contents: Contents) -> int:
        """Where `takes_host_memory`, let kernels touch a range until `revoke` is given the result."""

    def revoke(self, token: int) -> None: ...

    def forget_fault(self) -> None:
        """The thread's last fault has been raised in Python, so no later call is to report it."""
