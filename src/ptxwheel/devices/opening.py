"""Reads `device=` and `arch=`, and opens the device that they name."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ptxwheel import environment
from ptxwheel.errors import ArgumentError, ArgumentTypeError, NoDeviceError, TargetError
from ptxwheel.hardware import CPU, DeviceId, is_vulkan
from ptxwheel.targets import VULKAN, Target, parse_target

if TYPE_CHECKING:
    from ptxwheel.bundle import Bundle
    from ptxwheel.devices.host_code import HostDriver
    from ptxwheel.devices.interface import ComputeDevice

USUAL_CPU_ARCH = Target(8, 0)


def open_device(
    device: object = None, arch: object = None, *, call: str = "", usual_arch: Target = USUAL_CPU_ARCH
) -> ComputeDevice:
    """`device` and `arch` are as for `load_kernel`. With `arch` alone, it is a GPU that need not be present.

    `usual_arch` is what the CPU device acts as unless it is told. If there is no GPU, the error quotes `call`
    with other arguments in place of its {}.
    """
    if device is None and arch is None and default_takes_host_arrays():
        device = environment.DEVICE.read()
    if is_vulkan(device):
        if arch is not None:
            raise ArgumentError(
                "arch= is a CUDA compute capability, and does not apply to Vulkan: leave it out."
            )
        return device_at(str(device), VULKAN)
    if str(device) == CPU:
        return device_at(
            CPU, _capability((environment.CPU_ARCH.read() or usual_arch) if arch is None else arch)
        )
    if arch is not None:
        if device is not None:
            raise ArgumentError(
                "Pass device= for a GPU of this machine or arch= for an absent one, not both."
            )
        return device_at(None, _capability(arch))
    from ptxwheel.devices.cuda import CudaDevice

    try:
        return CudaDevice.present(_gpu_index("cuda" if device is None else device))
    except NoDeviceError as error:
        keywords = 'device="vulkan"', 'device="cpu"', 'arch="9.0"'
        on_vulkan, on_cpu, absent = ((call or "{}").replace("{}", each) for each in keywords)
        error.args = (
            f"{error}\nFor a GPU from Intel, AMD or Apple, use {on_vulkan}, or PTXWHEEL_DEVICE=vulkan. "
            f"To run with no GPU, slowly, use the CPU device: {on_cpu}, or PTXWHEEL_DEVICE=cpu. "
            f"To assemble or inspect with no GPU, name an architecture: {absent}. "
            "`ptxwheel doctor` reports on the whole setup.",
        )
        raise


def device_at(place: DeviceId | None, arch: Target) -> ComputeDevice:
    """The device whose `place` and `arch` these are. Nothing is checked."""
    if place == CPU:
        from ptxwheel.devices.cpu import EmulatedDevice

        return EmulatedDevice.acting_as(arch)
    if isinstance(place, str):
        from ptxwheel.devices.vulkan import VulkanDevice

        return VulkanDevice.named(place)
    from ptxwheel.devices.cuda import CudaDevice

    return CudaDevice(place, arch)


def default_devices() -> Sequence[ComputeDevice]:
    """Every device of the default kind. Raises NoDeviceError if there is none."""
    if default_takes_host_arrays():
        return [open_device()]
    from ptxwheel.devices.cuda import CudaDevice

    return CudaDevice.all_present()


def open_host_driver() -> HostDriver:
    """CUDA's driver on the default kind of device, for an extension's host code. Nothing is started."""
    kind = environment.DEVICE.read()
    if kind == CPU:
        from ptxwheel.devices.cpu.host_driver import emulated_driver

        return emulated_driver(_capability(environment.CPU_ARCH.read() or USUAL_CPU_ARCH))
    if kind not in (None, "cuda"):
        raise ArgumentError(f"An extension needs CUDA or the CPU device, and PTXWHEEL_DEVICE is {kind}.")
    from ptxwheel.devices.cuda.host_driver import NvidiaDriver

    return NvidiaDriver()


def diagnose(
    archs: Sequence[Target], bundles: Sequence[Bundle], note: Callable[..., None], forced: Target | None
) -> dict[str, Any]:
    """What `ptxwheel doctor` reports on the devices. `note(severity, message, remedy)` takes each problem."""
    from ptxwheel.devices.cuda.diagnosis import Diagnosis
    from ptxwheel.devices.vulkan import diagnosis

    try:
        named = environment.DEVICE.read()
    except ArgumentError as error:
        note("error", error)
        named = None
    vulkan = diagnosis.diagnose(named if is_vulkan(named) else None, note)
    needs_cuda = not (archs or is_vulkan(named) or (vulkan["default"] and named != "cuda"))
    return Diagnosis(note, forced).run(archs, bundles, needs_cuda) | {"vulkan": vulkan}


def default_takes_host_arrays() -> bool:
    return environment.DEVICE.read() not in (None, "cuda")


def default_settings() -> object:
    """Changes whenever the environment would make `open_device()` give another device."""
    return environment.DEVICE.read(), environment.CPU_ARCH.read(), environment.CPU_MULTIPROCESSORS.read()


def _capability(arch: object) -> Target:
    if (target := parse_target(arch)).format != "ptx":
        raise TargetError(
            f'{target} is no compute capability. Only its driver compiles for it: use device="vulkan".'
        )
    return Target(*target.capability)


def _gpu_index(device: Any) -> int | None:
    """None for the current GPU."""
    kind, colon, number = str(device).partition(":")
    if kind == "cuda" and (number.isdecimal() or not colon):
        return int(number) if colon else None
    message = f'device must be a GPU\'s index, a name like "cuda:1" or "vulkan:0", or "cpu", not {device!r}.'
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise (ArgumentError if isinstance(device, str) else ArgumentTypeError)(message)
    if (index := operator.index(device)) < 0:
        raise ArgumentError(message)
    return index
