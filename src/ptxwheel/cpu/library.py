"""The compiled core: from the cache or else the compiler, and the C interface of core/api.cpp."""

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
from contextlib import suppress
from ctypes import POINTER, Structure, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path

from ptxwheel.cache import Entry, Settings, Slot, names
from ptxwheel.cache.keys import make_key
from ptxwheel.cache.slot import publish
from ptxwheel.cpu import toolchain
from ptxwheel.errors import NoDeviceError


class Problem(Structure):
    _fields_ = (
        ("kind", ctypes.c_char * 16),
        ("message", ctypes.c_char * 1024),
        ("opcode", ctypes.c_char * 128),
        ("line", c_uint32),
        ("other_line", c_uint32),
        ("block", c_uint32 * 3),
        ("thread", c_uint32 * 3),
        ("address", c_uint64),
        ("pointer", c_uint64),
        ("parameter", ctypes.c_int32),
    )


class Request(Structure):
    _fields_ = (
        ("parameters", c_char_p),
        ("regions", POINTER(c_uint64)),
        ("suppressed_lines", POINTER(c_uint32)),
        ("parameter_bytes", c_uint32),
        ("region_count", c_uint32),
        ("suppressed_count", c_uint32),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("dynamic_shared", c_uint32),
        ("multiprocessors", c_uint32),
        ("resident_blocks", c_uint32),
        ("lockstep", c_uint32),
        ("cooperative", c_uint32),
        ("strict", c_uint32),
        ("counting", c_uint32),
    )


class KernelLimits(Structure):
    _fields_ = (
        ("most_threads", c_uint32),
        ("required_block", c_uint32 * 3),
        ("required_cluster", c_uint32 * 3),
        ("static_shared", c_uint32),
    )


_FUNCTIONS = {
    "load_module": (c_void_p, c_char_p, POINTER(Problem)),
    "free_module": (None, c_void_p),
    "find_kernel": (c_void_p, c_void_p, c_char_p, POINTER(KernelLimits)),
    "kernel_refusal": (c_int, c_void_p, POINTER(Problem)),
    "find_variable": (c_void_p, c_void_p, c_char_p, POINTER(c_uint64)),
    "describe_instruction": (c_char_p, c_void_p, c_uint64, POINTER(c_uint32)),
    "begin_launch": (c_void_p, c_void_p, c_void_p, POINTER(Request), c_uint32),
    "run_worker": (c_int, c_void_p, c_uint32, c_uint32),
    "cancel_launch": (None, c_void_p),
    "launch_problem": (c_int, c_void_p, POINTER(Problem)),
    "undefined_store": (c_int, c_void_p, c_uint32, POINTER(Problem)),
    "take_output": (c_uint64, c_void_p, c_char_p, c_uint64),
    "launch_counts": (POINTER(c_uint64), c_void_p, POINTER(c_uint64)),
    "end_launch": (None, c_void_p),
}

_core: ctypes.CDLL | None = None
_lock = threading.Lock()
_COMPILE_SECONDS = 600.0


def core_slot() -> Slot:
    settings = Settings.from_environment()
    return Slot(
        settings._replace(lock_seconds=max(settings.lock_seconds, _COMPILE_SECONDS)),
        distribution="ptxwheel",
        release="cpu-device",
        module="core",
        machine="sm_0",
        key=make_key(core=toolchain.identity()),
    )


def _cached_or_compiled() -> bytes:
    slot = core_slot()
    if entry := next(slot.entries(), None):
        return entry[0]
    with slot.turn():
        if entry := next(slot.entries(), None):
            return entry[0]
        library = toolchain.compile_core()
        slot.store(Entry(library, "c++", (0, 0)))
        return library


def _shared_file(library: bytes) -> Path | None:
    """Windows cannot delete a loaded library, so processes share one copy beside the cache's entry."""
    if (entry := core_slot().path) is None:
        return None
    path = names.library_path(entry, hashlib.sha256(library).digest())

    def is_whole() -> bool:
        with suppress(OSError):
            return path.read_bytes() == library
        return False

    if not is_whole():
        with suppress(OSError):  # another process may have written and loaded it meanwhile
            publish(path, library)
    return path if is_whole() else None


def _open(library: bytes) -> ctypes.CDLL:
    """From bytes that have passed the cache's checks, and not from a file that could change since."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create("ptxwheel-core")  # left open, since the loader knows it by its path
        with open(descriptor, "wb", closefd=False) as file:
            file.write(library)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    if sys.platform == "win32" and (shared := _shared_file(library)):
        return ctypes.CDLL(str(shared))
    with tempfile.TemporaryDirectory(prefix="ptxwheel-core-", ignore_cleanup_errors=True) as folder:
        with open(path := os.path.join(folder, "core.so"), "wb") as file:
            file.write(library)
        return ctypes.CDLL(path)


def core() -> ctypes.CDLL:
    global _core
    if _core is None:
        with _lock:
            if _core is None:
                try:
                    library = _open(_cached_or_compiled())
                except OSError as error:
                    raise NoDeviceError(
                        f"The CPU device's compiled core cannot be loaded: {error}. "
                        "`ptxwheel cache clear` makes it compile again."
                    ) from error
                for name, (result, *arguments) in _FUNCTIONS.items():
                    getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
                _core = library
    return _core
