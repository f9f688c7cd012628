"""Whether the environment makes the CPU device the default. Nothing else ever does."""

import os

from ptxwheel.errors import ArgumentError, TargetError
from ptxwheel.targets import Target, parse_target

DEFAULT_CPU_ARCH = Target(8, 0)


def cpu_is_default() -> bool:
    choice = os.environ.get("PTXWHEEL_DEVICE", "").strip().lower()
    if choice not in ("", "cpu", "cuda"):
        raise ArgumentError(
            f"PTXWHEEL_DEVICE={choice} names no device. Set it to cpu for the CPU device, or unset it. "
            "CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    return choice == "cpu"


def cpu_arch(arch: object = None, usual: Target = DEFAULT_CPU_ARCH) -> Target:
    """The compute capability that the CPU device acts as: `arch`, else `PTXWHEEL_CPU_ARCH`, else 8.0."""
    if arch is not None:
        return Target(*parse_target(arch).capability)
    try:
        return cpu_arch(os.environ.get("PTXWHEEL_CPU_ARCH", "").strip() or usual)
    except TargetError as error:
        raise TargetError(f"PTXWHEEL_CPU_ARCH: {error}") from None
