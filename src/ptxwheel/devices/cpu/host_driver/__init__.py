"""CUDA's driver API on the CPU device, for the host code of extensions.

Each part has the driver's functions as methods of the same names. Work is done when it is enqueued, unless
its stream is being captured.
"""

import ctypes
import functools
import re
from collections.abc import Callable
from typing import cast

from ptxwheel.bundle import FunctionInfo
from ptxwheel.cpu.modules import LoadedModule
from ptxwheel.devices.cpu import EmulatedDevice
from ptxwheel.devices.cpu.host_driver.contexts import Contexts
from ptxwheel.devices.cpu.host_driver.kernels import Kernels
from ptxwheel.devices.cpu.host_driver.memory import Memory
from ptxwheel.devices.cpu.host_driver.streams import Streams
from ptxwheel.devices.host_code import Callback, put
from ptxwheel.devices.interface import LoadedCode
from ptxwheel.errors import UnsupportedError
from ptxwheel.targets import Target

_REFUSAL = ctypes.create_string_buffer(b"the CPU device runs none of NVIDIA's libraries, so this needs a GPU")


class EmulatedDriver:
    takes_host_memory = True

    def __init__(self, arch: Target) -> None:
        self._device = device = EmulatedDevice.acting_as(arch)
        self._streams = Streams()
        self._memory = Memory(self._streams)
        self._kernels = Kernels(device.properties, self._streams, self._memory)
        self._parts = Contexts(device.properties, self._memory), self._streams, self._memory, self._kernels
        self.allow, self.revoke = self._memory.allow, self._memory.revoke
        self.forget_fault = self._streams.forget_fault

    def device_count(self) -> int:
        return 1

    def device(self, index: int) -> EmulatedDevice:
        return self._device

    def function_named(self, name: str, address_of: Callable[[Callback], int]) -> Callback:
        def find(symbol: bytes, function: int, version: int, flags: int, result: int) -> None:
            put(function, address_of(self.function_named(symbol.decode(), address_of)), 8)
            if result:
                put(result, 0)

        def refuse() -> None:
            raise UnsupportedError(f"The CPU device does not support {name}. Run it on a GPU.")

        plain = re.sub(r"_v\d$", "", name)
        if plain == "cuGetProcAddress":
            return Callback("spipp", find)
        if re.fullmatch(r"cu[a-z]+(Lt)?Get(Status|Error)(String|Name)", name):
            return Callback("", lambda: ctypes.addressof(_REFUSAL))
        for part in self._parts:
            if method := getattr(part, plain, None):
                return Callback(method.parameters, method)
        return Callback("", refuse)

    def kernel(self, code: LoadedCode, info: FunctionInfo) -> int:
        return self._kernels.add(cast(LoadedModule, code), info)

    def variable(self, code: LoadedCode, symbol: str) -> int:
        address, nbytes = cast(LoadedModule, code).variable(symbol)
        self._memory.allow(address, nbytes, f"the variable {symbol}")
        return address


emulated_driver = functools.cache(EmulatedDriver)
"""Extensions share one, as they would a GPU."""
