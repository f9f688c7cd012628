"""Facts about GPUs that every device shares: their limits, and how tensor maps number types and swizzles."""

from typing import Final

from ptxwheel.errors import ArgumentError
from ptxwheel.records import Record
from ptxwheel.targets import Target, Version

CPU: Final = "cpu"
DeviceId = int | str
"""An NVIDIA GPU's index, "cpu", or a name like "vulkan:0"."""

Dimensions = tuple[int, int, int]


def is_vulkan(device: object) -> bool:
    """Whether it is "vulkan" or a name like "vulkan:0"."""
    kind, colon, number = str(device).partition(":")
    return kind == "vulkan" and (number.isdecimal() or not colon)


class Device(Record):
    """A device's name and limits. `index` is -1 where it is no GPU of this machine."""

    index: int
    name: str
    arch: Target
    multiprocessors: int
    shared_per_block: int  # the most that a kernel can opt in to
    shared_per_multiprocessor: int
    l2_bytes: int

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """By a multiprocessor's shared memory. From 8.0 on, the driver adds 1 KB to each block's."""
        return self.shared_per_multiprocessor // max(shared_bytes + (1024 if self.arch.major >= 8 else 0), 1)


# Shared memory per block and per multiprocessor (KiB) is the same across an architecture. The
# multiprocessors and the L2 cache (KiB) are those of one common GPU, named beside them.
_LIMITS: dict[Version, tuple[int, int, int, int]] = {
    (5, 0): (48, 64, 5, 2048),  # GTX 750 Ti
    (5, 2): (48, 96, 24, 3072),  # M40
    (5, 3): (48, 64, 1, 256),  # Jetson Nano
    (6, 0): (48, 64, 56, 4096),  # P100
    (6, 1): (48, 96, 30, 3072),  # P40
    (6, 2): (48, 64, 2, 512),  # Jetson TX2
    (7, 0): (96, 96, 80, 6144),  # V100
    (7, 2): (96, 96, 8, 512),  # Jetson AGX Xavier
    (7, 5): (64, 64, 40, 4096),  # T4
    (8, 0): (163, 164, 108, 40960),  # A100
    (8, 6): (99, 100, 82, 6144),  # RTX 3090
    (8, 7): (163, 164, 16, 4096),  # Jetson AGX Orin
    (8, 9): (99, 100, 128, 73728),  # RTX 4090
    (9, 0): (227, 228, 132, 51200),  # H100
    (10, 0): (227, 228, 148, 129024),  # B200
    (10, 1): (227, 228, 20, 32768),  # Jetson Thor, as CUDA 12 numbers it
    (10, 3): (227, 228, 148, 129024),  # B300
    (11, 0): (227, 228, 20, 32768),  # Jetson Thor
    (12, 0): (99, 100, 170, 98304),  # RTX 5090
    (12, 1): (99, 100, 48, 24576),  # GB10
}


def nominal_device(arch: Target) -> Device:
    """Describe a GPU of that capability. An unknown one gets the limits of the nearest before it."""
    known = max((each for each in _LIMITS if each <= arch.capability), default=min(_LIMITS))
    per_block, per_multiprocessor, multiprocessors, l2 = _LIMITS[known]
    return Device(
        index=-1,
        name=f"nominal {arch.sm}",
        arch=arch,
        multiprocessors=multiprocessors,
        shared_per_block=per_block << 10,
        shared_per_multiprocessor=per_multiprocessor << 10,
        l2_bytes=l2 << 10,
    )


# A copy does not look at values, so a type that the driver lacks goes as another of its size.
_ELEMENT_TYPES = {
    "uint8": 0, "uint16": 1, "uint32": 2, "int32": 3, "uint64": 4, "int64": 5, "float16": 6, "float32": 7,
    "float64": 8, "bfloat16": 9, "int8": 0, "int16": 1, "float8_e4m3fn": 0, "float8_e5m2": 0,
}  # fmt: skip
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def element_type_code(dtype: str) -> int:
    if dtype not in _ELEMENT_TYPES:
        raise ArgumentError(f"A tensor map's dtype is one of {', '.join(_ELEMENT_TYPES)}, not {dtype!r}.")
    return _ELEMENT_TYPES[dtype]


def swizzle_code(swizzle: int) -> int:
    if swizzle not in _SWIZZLES:
        raise ArgumentError(f"A tensor map's swizzle is 0, 32, 64 or 128 bytes, not {swizzle!r}.")
    return _SWIZZLES[swizzle]
