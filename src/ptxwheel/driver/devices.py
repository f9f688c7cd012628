"""Which GPUs there are, and their limits."""

import functools
import sys

from ptxwheel.driver.api import call, cuda
from ptxwheel.errors import NoDeviceError
from ptxwheel.hardware import Device
from ptxwheel.targets import Target


def device_count() -> int:
    """How many GPUs can be used. Where there is none, `device(0)` says why."""
    try:
        return int(call(cuda().cuDeviceGetCount))
    except NoDeviceError:
        return 0


def current_device() -> int:
    """The calling thread's device: torch's, else the current context's, else 0."""
    cu = cuda()
    # torch changes its device without making a context current, until it next needs one.
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if torch_cuda is not None and torch_cuda.is_initialized():
        return int(torch_cuda.current_device())
    status, index = cu.cuCtxGetDevice()
    return 0 if status else int(index)


def attribute(index: int, name: str) -> int:
    cu = cuda()
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, key, index))


@functools.cache
def device(index: int) -> Device:
    """Describe a GPU. This creates no context, and so takes none of its memory."""
    cu = cuda()
    count = device_count()
    if not 0 <= index < count:
        raise NoDeviceError(
            f"there is no GPU {index}: this process sees {count} (check CUDA_VISIBLE_DEVICES)",
            "CUDA_ERROR_INVALID_DEVICE",
        )
    read = functools.partial(attribute, index)
    return Device(
        index=index,
        name=call(cu.cuDeviceGetName, 256, index).partition(b"\0")[0].decode(errors="replace"),
        arch=Target(read("COMPUTE_CAPABILITY_MAJOR"), read("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=read("MULTIPROCESSOR_COUNT"),
        shared_per_block=max(read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), read("MAX_SHARED_MEMORY_PER_BLOCK")),
        shared_per_multiprocessor=read("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        l2_bytes=read("L2_CACHE_SIZE"),
    )
