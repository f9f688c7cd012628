"""An opened device: its one queue, and whether it has been lost."""

import ctypes
import threading
from typing import Any

from ptxwheel.errors import DriverError
from ptxwheel.vulkan import api, features, structures
from ptxwheel.vulkan.adapters import HOST_IMPORT, Adapter
from ptxwheel.vulkan.structures import array

_GRAPHICS_QUEUE, _COMPUTE_QUEUE = 1, 2
_EXTENSIONS = (*features.EXTENSIONS, HOST_IMPORT, "VK_KHR_portability_subset")
_FOR_EVER = 2**64 - 1  # Vulkan promises that a wait ends even if the device is lost


class Context:
    """It lasts as long as the process. `run`, `call` and `create` pass the device as the first argument."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.vulkan = adapter, api.instance()
        self.vulkan.require_own_process()
        families = self.vulkan.listed(
            "vkGetPhysicalDeviceQueueFamilyProperties", structures.QueueFamily, adapter.handle, can_fail=False
        )
        # A queue without graphics does not hold up the desktop.
        _, self.queue_family = min(
            (each.flags & _GRAPHICS_QUEUE, index)
            for index, each in enumerate(families)
            if each.flags & _COMPUTE_QUEUE
        )
        extensions = [name for name in _EXTENSIONS if name in adapter.extensions]
        chain = features.Chain(extensions, adapter.features)
        queue = structures.QueueCreateInfo(
            family=self.queue_family, count=1, pPriorities=structures.QUEUE_PRIORITY
        )
        info = structures.DeviceCreateInfo(
            pNext=chain.head,
            queueInfoCount=1,
            pQueueInfos=queue,
            extensionCount=len(extensions),
            ppExtensionNames=array(ctypes.c_char_p, [name.encode() for name in extensions]),
        )
        self.handle = self.vulkan.create("vkCreateDevice", adapter.handle, info, None)
        self._queue, self._submitting = ctypes.c_void_p(), threading.Lock()
        self.run("vkGetDeviceQueue", self.queue_family, 0, ctypes.byref(self._queue))
        self._loss: DriverError | None = None

    def run(self, name: str, *arguments: Any) -> int:
        return self.vulkan.run(name, self.handle, *arguments)

    def call(self, name: str, *arguments: Any) -> None:
        self.vulkan.call(name, self.handle, *arguments)

    def create(self, name: str, *arguments: Any) -> int:
        return self.vulkan.create(name, self.handle, *arguments)

    def require_usable(self) -> None:
        self.vulkan.require_own_process()
        if self._loss:
            raise DriverError(f"{self.adapter} was lost: {self._loss}", api.DEVICE_LOST)

    def execute(self, submission: Any, fence: Any) -> None:
        """Submit, and wait. An interrupt also waits, since the work uses the caller's memory."""
        self.require_usable()
        try:
            self.call("vkResetFences", 1, fence)
            try:
                with self._submitting:
                    self.vulkan.call("vkQueueSubmit", self._queue, 1, submission, fence[0])
                self.call("vkWaitForFences", 1, fence, True, _FOR_EVER)
            except BaseException as error:
                if not isinstance(error, DriverError):
                    with self._submitting:
                        self.vulkan.call("vkQueueWaitIdle", self._queue)
                raise
        except DriverError as error:
            if error.name != api.DEVICE_LOST:
                raise
            self._loss = error
        self.require_usable()
