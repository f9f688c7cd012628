"""Reads `device=` and `arch=`: where code will run, and as which compute capability."""

import operator
import re
from typing import Any

from ptxwheel import driver
from ptxwheel.devices import CPU, DeviceId
from ptxwheel.devices.default import DEFAULT_CPU_ARCH, cpu_arch, cpu_is_default
from ptxwheel.errors import ArgumentError, ArgumentTypeError, NoDeviceError
from ptxwheel.targets import Target, parse_target


def choose_place(
    device: object, arch: object, call: str, usual_cpu_arch: Target = DEFAULT_CPU_ARCH
) -> tuple[DeviceId | None, Target]:
    """The device is None for an absent GPU. Errors quote `call`, with an argument in place of {}."""
    if str(device) == CPU or (device is None and arch is None and cpu_is_default()):
        return CPU, cpu_arch(arch, usual_cpu_arch)
    if arch is not None:
        if device is not None:
            raise ArgumentError(
                "Pass device= for a GPU of this machine or arch= for an absent one, not both."
            )
        return None, Target(*parse_target(arch).capability)
    try:
        index = gpu_index("cuda" if device is None else device)
        return index, driver.device(index).arch
    except NoDeviceError as error:
        on_cpu, absent = (call.replace("{}", each) for each in ('device="cpu"', 'arch="9.0"'))
        error.args = (
            f"{error}\nTo run with no GPU, slowly, use the CPU device: {on_cpu}, or PTXWHEEL_DEVICE=cpu. "
            f"To assemble or inspect with no GPU, name an architecture: {absent}. "
            "`ptxwheel doctor` reports on the whole setup.",
        )
        raise


def device_id(device: object) -> DeviceId:
    return CPU if str(device) == CPU else gpu_index(device)


def gpu_index(device: Any) -> int:
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(device)):
        return driver.current_device() if match[1] is None else int(match[1])
    message = f'device must be a GPU\'s index, a name like "cuda:1", or "cpu", not {device!r}.'
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise (ArgumentError if isinstance(device, str) else ArgumentTypeError)(message)
    if (index := operator.index(device)) < 0:
        raise ArgumentError(message)
    return index
