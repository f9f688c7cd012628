"""Assembles PTX into a cubin with the driver's own linker."""

import ctypes
import re
from collections.abc import Iterable
from typing import Any

from ptxwheel.driver.api import JitLog, call, cuda
from ptxwheel.driver.context import in_context, outside_capture
from ptxwheel.errors import DriverError

# The ptxas options that the driver's compiler also has. A missing number means 1.
_JIT_OPTIONS = {
    r"--?maxrregcount[= ](\d+)": "CU_JIT_MAX_REGISTERS",
    r"(?:-O|--opt-level[= ])(\d)": "CU_JIT_OPTIMIZATION_LEVEL",
    r"-lineinfo|--generate-line-info": "CU_JIT_GENERATE_LINE_INFO",
    r"-g|--device-debug": "CU_JIT_GENERATE_DEBUG_INFO",
}


def jit_options(options: Iterable[str]) -> dict[Any, object]:
    """Translate ptxas options for the driver. One that the driver lacks is an error."""
    translated: dict[Any, object] = {}
    for option in options:
        for pattern, name in _JIT_OPTIONS.items():
            if match := re.fullmatch(pattern, option):
                translated[getattr(cuda().CUjit_option, name)] = int(match[1]) if match.groups() else 1
                break
        else:
            message = f"the driver's compiler has no option like {option}: use ptxas"
            raise DriverError(message, "CUDA_ERROR_NOT_SUPPORTED")
    return translated


def link(ptx: str | bytes, device: int, options: Iterable[str] = ()) -> bytes:
    """Assemble PTX for a device. `options` are spelt as for ptxas. Threads link in parallel."""
    text = (ptx.encode() if isinstance(ptx, str) else ptx) + b"\0"
    return in_context(device, outside_capture, _link, text, jit_options(options))


def _link(text: bytes, options: dict[Any, object]) -> bytes:
    cu, log = cuda(), JitLog()
    settings = log.options | options
    state = call(cu.cuLinkCreate, len(settings), list(settings), list(settings.values()))
    try:
        kind = cu.CUjitInputType.CU_JIT_INPUT_PTX
        (status,) = cu.cuLinkAddData(state, kind, text, len(text), b"module.ptx", 0, [], [])
        log.check(status, "cuLinkAddData")
        status, address, size = cu.cuLinkComplete(state)
        log.check(status, "cuLinkComplete")
        return ctypes.string_at(address, size)
    finally:
        cu.cuLinkDestroy(state)
