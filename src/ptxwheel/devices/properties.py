"""A device's limits, and those of a typical GPU of each architecture for planning with none at hand."""

from dataclasses import dataclass

from ptxwheel.targets import Target, Version


@dataclass(frozen=True)
class Device:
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
