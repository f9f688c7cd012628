"""What `ptxwheel doctor` finds out about Vulkan's devices."""

import os
from collections.abc import Callable
from typing import Any

from ptxwheel.devices.vulkan import VulkanDevice
from ptxwheel.errors import DriverError, Error, NoDeviceError
from ptxwheel.targets import format_version
from ptxwheel.vulkan import adapters
from ptxwheel.vulkan.quirks import imports_host_memory, quirks_of


def diagnose(wanted: str | None, note: Callable[..., None]) -> dict[str, Any]:
    """`wanted` is the Vulkan device that the environment names, if any. Only then is its lack an error."""
    report: dict[str, Any] = {"devices": [], "default": None, "reason": ""}
    try:
        report["devices"] = [_describe(each) for each in adapters.all_adapters()]
        report["default"] = (device := VulkanDevice.named(wanted)).id
        if reason := report["devices"][device.adapter.index]["reason"]:
            raise DriverError(f"{device} cannot be used: {reason}")
    except Error as error:
        report |= {"default": None, "reason": str(error)}
        if wanted or not isinstance(error, NoDeviceError):
            note("error" if wanted else "warning", error)
    return report


def _describe(adapter: adapters.Adapter) -> dict[str, Any]:
    return {
        "id": f"vulkan:{adapter.index}",
        "name": adapter.name,
        "kind": adapter.kind,
        "vulkan": format_version(adapter.version),
        "driver": adapter.driver_label,
        "shared_bytes": adapter.shared_bytes,
        "subgroup_sizes": list(adapter.granted_subgroup_sizes or [adapter.subgroup_size]),
        "matrix_shapes": ["x".join(map(str, shape)) for shape in adapter.matrix_shapes],
        "imports_host_memory": imports_host_memory(adapter),
        "quirks": sorted(quirk.value for quirk in quirks_of(adapter)),
        "reason": adapter.unfit_because() or _trial(adapter),
    }


def _trial(adapter: adapters.Adapter) -> str:
    """Why a copy to the device and back fails, if it does."""
    try:
        device, data = VulkanDevice.named(f"vulkan:{adapter.index}"), os.urandom(64)
        array = device.array(data, (len(data),), "uint8")
        return "" if device.read(array.view.pointer, len(data)) == data else "a test copy came back changed"
    except Error as error:
        return str(error)
