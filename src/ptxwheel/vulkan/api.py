"""Finds the system's Vulkan loader, makes the one instance, and calls Vulkan's functions."""

import ctypes
import functools
import os
import sys
import threading
from typing import Any

from ptxwheel.errors import DriverError, NoDeviceError
from ptxwheel.vulkan import structures
from ptxwheel.vulkan.structures import array

VERSION = 1, 2

_LOADERS = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
    ],
}.get(sys.platform, ["libvulkan.so.1"])
INSTALL_ADVICE = {
    "win32": "Install the graphics driver from your GPU's maker, which includes Vulkan.",
    "darwin": "Install MoltenVK and the loader: brew install molten-vk vulkan-loader.",
}.get(
    sys.platform,
    "Install the loader and your GPU's driver: the packages libvulkan1 and mesa-vulkan-drivers on Debian and "
    "Ubuntu, or vulkan-loader and mesa-vulkan-drivers on Fedora. Under WSL2, Mesa must include Dozen (dzn).",
)

DEVICE_LOST = "VK_ERROR_DEVICE_LOST"
_NO_MEMORY = "Free some arrays, or divide the call."
_ERRORS = {
    -1: ("VK_ERROR_OUT_OF_HOST_MEMORY", _NO_MEMORY),
    -2: ("VK_ERROR_OUT_OF_DEVICE_MEMORY", _NO_MEMORY),
    -3: ("VK_ERROR_INITIALIZATION_FAILED", INSTALL_ADVICE),
    -4: (
        DEVICE_LOST,
        "The driver reset the GPU, after a shader faulted or ran too long. Start a new process.",
    ),
    -6: ("VK_ERROR_LAYER_NOT_PRESENT", "Check VK_INSTANCE_LAYERS and VK_LAYER_PATH."),
    -9: ("VK_ERROR_INCOMPATIBLE_DRIVER", INSTALL_ADVICE),
    -10: ("VK_ERROR_TOO_MANY_OBJECTS", "Keep fewer, larger arrays on the device, and pass slices of them."),
}
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK


class Instance:
    """Every argument of the functions that we call is an integer or a pointer, and so fits a register."""

    def __init__(self) -> None:
        self.process, self.handle = os.getpid(), 0
        self._functions: dict[str, Any] = {}
        self._address_of = _open_loader().vkGetInstanceProcAddr
        self._address_of.argtypes, self._address_of.restype = [ctypes.c_void_p] * 2, ctypes.c_void_p
        offered = self.listed("vkEnumerateInstanceExtensionProperties", structures.ExtensionProperties, None)
        wanted = [each.name for each in offered if each.name.decode() == _PORTABILITY]
        application = structures.ApplicationInfo(
            pEngineName=b"ptxwheel", apiVersion=VERSION[0] << 22 | VERSION[1] << 12
        )
        info = structures.InstanceCreateInfo(
            flags=len(wanted),
            pApplicationInfo=application,
            extensionCount=len(wanted),
            ppExtensionNames=array(ctypes.c_char_p, wanted),
        )
        try:
            self.handle = self.create("vkCreateInstance", info, None)
        except DriverError as error:
            raise NoDeviceError(f"Vulkan has no driver here: {error}", error.name) from None

    def run(self, name: str, *arguments: Any) -> int:
        """For a function that returns no VkResult."""
        function = self._functions.get(name)
        if function is None:
            prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_void_p] * len(arguments))
            function = self._functions[name] = prototype(self._address_of(self.handle, name.encode()))
        result: int = function(*arguments)
        return result

    def call(self, name: str, *arguments: Any) -> None:
        result = ctypes.c_int32(self.run(name, *arguments)).value
        if result < 0:
            code, remedy = _ERRORS.get(result, (f"VkResult {result}", "A newer driver may mend this."))
            raise DriverError(f"{name} failed with {code}. {remedy}", code)

    def create(self, name: str, *arguments: Any) -> int:
        """For a function whose last parameter receives a handle."""
        handle = ctypes.c_uint64()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle.value

    def listed(self, name: str, kind: Any, *arguments: Any, can_fail: bool = True) -> list[Any]:
        """For a function whose last parameters are a count and an array."""
        count, call = ctypes.c_uint32(), self.call if can_fail else self.run
        call(name, *arguments, ctypes.byref(count), None)
        items = array(kind, [kind()] * count.value)
        call(name, *arguments, ctypes.byref(count), items)
        return list(items[: count.value])

    def require_own_process(self) -> None:
        if os.getpid() != self.process:
            raise DriverError(
                "This process was forked after Vulkan was opened, and a driver does not survive that. "
                'Start workers with multiprocessing.get_context("spawn").'
            )


def _open_loader() -> ctypes.CDLL:
    for name in _LOADERS:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            problem = error
    raise NoDeviceError(f"The Vulkan loader {_LOADERS[0]} cannot be opened ({problem}). {INSTALL_ADVICE}")


opening = threading.RLock()
"""Held while something that a process has only once is made."""

_instance = functools.cache(Instance)


def instance() -> Instance:
    with opening:
        return _instance()
