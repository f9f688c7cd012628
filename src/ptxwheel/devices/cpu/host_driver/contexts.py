"""The emulated driver's one device and its one context."""

import ctypes

from ptxwheel.cpu.modules import threads_per_multiprocessor
from ptxwheel.devices.cpu.host_driver.handles import has_no_effect, require, takes
from ptxwheel.devices.cpu.host_driver.memory import Memory, host_bytes
from ptxwheel.devices.host_code import Status, put
from ptxwheel.hardware import Device

_CONTEXT = 0x100
_VERSION = 13000
_LAST_ATTRIBUTE = 147
# By CUlimit: the stack, printf's buffer and the heap, as a GPU starts with them.
_LIMITS = {0: 1 << 10, 1: 1 << 20, 2: 8 << 20}


def _attributes(device: Device) -> dict[int, int]:
    """By CUdevice_attribute. The others are 0, such as textures' sizes and virtual memory management."""
    major, minor = device.arch.capability
    return {
        1: 1024,  # threads in a block
        2: 1024,
        3: 1024,
        4: 64,  # a block's sizes
        5: 2**31 - 1,
        6: 65535,
        7: 65535,  # a grid's
        8: 48 << 10,  # shared memory, without opting in
        9: 64 << 10,  # constant memory
        10: 32,  # the warp
        11: 2**31 - 1,  # a copy's pitch
        12: 65536,
        82: 65536,  # registers
        13: 1_000_000,
        36: 1_000_000,
        37: 256,  # nominal clocks and bus, which programs divide by
        14: 512,
        51: 32,  # alignments
        16: device.multiprocessors,
        38: device.l2_bytes,
        39: threads_per_multiprocessor(device.arch),
        75: major,
        76: minor,
        81: device.shared_per_multiprocessor,
        97: device.shared_per_block,
        106: 32,  # blocks on a multiprocessor
        111: 1024 if major >= 8 else 0,  # reserved shared memory
        # Overlap, mapped, unified, managed and registered memory, priorities, and memory pools.
        **dict.fromkeys([15, 19, 31, 40, 41, 78, 79, 80, 83, 89, 91, 99, 115], 1),
        95: major >= 6,  # cooperative launches
        **dict.fromkeys([120, 127], major >= 9),  # clusters and tensor maps
    }


def _require_device(index: int) -> None:
    require(index == 0, f"the CPU device is device 0, not {index}", Status.INVALID_DEVICE)


class Contexts:
    def __init__(self, device: Device, memory: Memory) -> None:
        self._device, self._memory = device, memory
        self._attributes, self._limits = _attributes(device), dict(_LIMITS)
        self._texts: dict[int, ctypes.Array[ctypes.c_char]] = {}

    cuInit = cuProfilerStart = cuProfilerStop = has_no_effect
    cuCtxSetCacheConfig = cuCtxResetPersistingL2Cache = cuDevicePrimaryCtxSetFlags = has_no_effect

    @takes("p")
    def cuDriverGetVersion(self, version: int) -> None:
        put(version, _VERSION)

    @takes("p")
    def cuDeviceGetCount(self, count: int) -> None:
        put(count, 1)

    @takes("pi")
    def cuDeviceGet(self, device: int, index: int) -> None:
        _require_device(index)
        put(device, 0)

    @takes("pii")
    def cuDeviceGetAttribute(self, value: int, attribute: int, index: int) -> None:
        _require_device(index)
        require(0 < attribute <= _LAST_ATTRIBUTE, f"there is no attribute {attribute}")
        put(value, self._attributes.get(attribute, 0))

    @takes("pii")
    def cuDeviceGetName(self, name: int, size: int, index: int) -> None:
        _put_text(name, size, index, self._device.name)

    @takes("pii")
    def cuDeviceGetPCIBusId(self, text: int, size: int, index: int) -> None:
        _put_text(text, size, index, "0000:00:00.0")

    @takes("pi")
    def cuDeviceGetUuid(self, uuid: int, index: int) -> None:
        _require_device(index)
        put(uuid, 0, 16)

    @takes("pi")
    def cuDeviceTotalMem(self, nbytes: int, index: int) -> None:
        _require_device(index)
        put(nbytes, host_bytes(), 8)

    @takes("pii")
    def cuDeviceCanAccessPeer(self, can: int, index: int, peer: int) -> None:
        _require_device(index or peer)
        put(can, 0)

    @takes("pi")
    def cuDevicePrimaryCtxRetain(self, context: int, index: int) -> None:
        _require_device(index)
        put(context, _CONTEXT, 8)

    @takes("i")
    def cuDevicePrimaryCtxReset(self, index: int) -> None:
        _require_device(index)
        self._memory.free_all()

    @takes("p")
    def cuCtxGetCurrent(self, context: int) -> None:
        put(context, _CONTEXT, 8)

    @takes("p")
    def cuCtxSetCurrent(self, context: int) -> None:
        require(context in (0, _CONTEXT), "that is no context", Status.INVALID_HANDLE)

    @takes("pp")
    def cuCtxGetId(self, context: int, number: int) -> None:
        put(number, 1, 8)

    @takes("p")
    def cuCtxGetDevice(self, device: int) -> None:
        put(device, 0)

    @takes("pp")
    def cuCtxGetStreamPriorityRange(self, least: int, greatest: int) -> None:
        for place, priority in ((least, 0), (greatest, -5)):
            if place:
                put(place, priority)

    @takes("ip")
    def cuCtxSetLimit(self, limit: int, value: int) -> None:
        self._limits[limit] = value

    @takes("pi")
    def cuCtxGetLimit(self, value: int, limit: int) -> None:
        put(value, self._limits.get(limit, 0), 8)

    @takes("ip")
    def cuGetErrorName(self, status: int, text: int) -> None:
        name = {0: "CUDA_SUCCESS", **{each.value: f"CUDA_ERROR_{each.name}" for each in Status}}.get(status)
        kept = self._texts.setdefault(status, ctypes.create_string_buffer((name or str(status)).encode()))
        put(text, ctypes.addressof(kept), 8)

    cuGetErrorString = cuGetErrorName


def _put_text(place: int, size: int, index: int, text: str) -> None:
    _require_device(index)
    require(place and size > 0, "there is no room for the text")
    data = text.encode()[: size - 1] + b"\0"
    ctypes.memmove(place, data, len(data))
