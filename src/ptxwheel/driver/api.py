"""Importing and starting the driver, and turning its status codes into errors."""

import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ptxwheel.errors import DriverError, NoDeviceError

_FORK = (
    "CUDA cannot be used in a process forked after CUDA was started: start workers with "
    "multiprocessing's 'spawn' or 'forkserver' method, or fork before the first use of the GPU"
)
_STICKY = "a kernel failed earlier, and this process cannot use the GPU again; compute-sanitizer can find it"
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and in a container `--gpus all`",
    "CUDA_ERROR_NOT_INITIALIZED": _FORK,
    "CUDA_ERROR_STUB_LIBRARY": "the CUDA toolkit's stubs folder is on the library path: remove it",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "libcuda and the kernel module differ in version: reboot",
    "CUDA_ERROR_JIT_COMPILATION_DISABLED": "CUDA_DISABLE_PTX_JIT is set",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "the driver's JIT library, libnvidia-ptxjitcompiler, is missing",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the driver is older than this PTX: update it",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "the code is for another kind of GPU: use `kernel.on(device)`",
    "CUDA_ERROR_INVALID_HANDLE": "is the stream alive, and on the same device as the arrays?",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _STICKY,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _STICKY,
    "CUDA_ERROR_LAUNCH_FAILED": _STICKY,
}

_started: Any = None
_c_functions: dict[str, Callable[..., int]] = {}
_forked_after_start = False
# Guards the creation of handles. A fork cannot leave it held where that matters: it is only taken once the
# driver has started, and a child forked after that is refused before it reaches the lock.
creation_lock = threading.RLock()


def _note_fork() -> None:
    global _started, _forked_after_start
    _forked_after_start = _forked_after_start or _started is not None
    _started = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        if sys.platform == "darwin":
            raise NoDeviceError("macOS has no CUDA") from error
        raise NoDeviceError(
            f"cuda-bindings cannot be imported ({error}): install ptxwheel[cu12] or ptxwheel[cu13]"
        ) from error


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver supports, such as (12, 9). Needs no GPU."""
    bindings = _bindings()
    try:
        number = call(bindings.cuDriverGetVersion)
    except (RuntimeError, OSError) as error:
        raise NoDeviceError(f"no NVIDIA driver for CUDA 12.0 or later was found ({error})") from error
    except DriverError as error:
        raise NoDeviceError(str(error), error.name) from None
    return number // 1000, number % 1000 // 10


def cuda() -> Any:
    """The `cuda.bindings.driver` module, with the driver started. Raises NoDeviceError."""
    global _started
    if _started is not None:
        return _started
    if _forked_after_start:
        raise NoDeviceError(_FORK, "CUDA_ERROR_NOT_INITIALIZED")
    bindings = _bindings()
    major, minor = version()
    if major < 12:
        raise NoDeviceError(f"the NVIDIA driver supports CUDA {major}.{minor}: update it to 525 or later")
    if major < bindings.CUDA_VERSION // 1000:
        raise NoDeviceError(
            f"cuda-bindings {bindings.CUDA_VERSION // 1000} needs a newer driver than this one, which "
            f"supports CUDA {major}.{minor}: install ptxwheel[cu{major}], or update the driver"
        )
    (status,) = bindings.cuInit(0)
    if status:
        raise NoDeviceError(str(failure(status, "starting the CUDA driver")), status.name)
    _started = bindings
    return bindings


def failure(status: Any, action: str, detail: str = "") -> DriverError:
    message = f"{action} failed with {status.name}"
    if status.name in _REMEDIES:
        message += f" ({_REMEDIES[status.name]})"
    return DriverError(f"{message}\n{detail}".rstrip(), status.name)


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call the driver, and give its first result if it has one."""
    status, *results = function(*arguments)
    if status:
        raise failure(status, function.__name__)
    return results[0] if results else None


def c_function(name: str, *parameter_types: type) -> Callable[..., int]:
    """Return a driver function as CUDA 12.0 declares it, for the few calls that the bindings do not suit."""
    cu = cuda()
    if name not in _c_functions:
        address = call(cu.cuGetProcAddress, name.encode(), 12000, 0)
        if not address:
            raise DriverError(f"the driver has no {name}: reinstall it", "CUDA_ERROR_NOT_FOUND")
        _c_functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *parameter_types)(int(address))
    return _c_functions[name]


class JitLog:
    """The options by which the driver's compiler reports errors, and the text that it leaves."""

    def __init__(self) -> None:
        option = cuda().CUjit_option
        self._buffer = bytearray(16384)
        self.options: dict[Any, object] = {
            option.CU_JIT_ERROR_LOG_BUFFER: self._buffer,
            option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: len(self._buffer),
        }

    def check(self, status: Any, action: str) -> None:
        if status:
            raise failure(status, action, self._buffer.partition(b"\0")[0].decode(errors="replace"))
