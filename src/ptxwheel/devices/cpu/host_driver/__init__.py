"""CUDA's driver API on the CPU device, for the host code of extensions.

Each part has the driver's functions as methods of the same names. Work is done when it is enqueued, unless
its stream is being captured.
"""

import functools
import re
from collections.abc import Callable
from typing import NoReturn, cast

from ptxwheel.bundle import FunctionInfo
from ptxwheel.cpu.modules import LoadedModule
from ptxwheel.devices.cpu import EmulatedDevice
from ptxwheel.devices.cpu.host_driver.contexts import Contexts
from ptxwheel.devices.cpu.host_driver.graphs import Graphs
from ptxwheel.devices.cpu.host_driver.kernels import Kernels
from ptxwheel.devices.cpu.host_driver.memory import Memory
from ptxwheel.devices.cpu.host_driver.streams import Streams
from ptxwheel.devices.host_code import Callback, Contents, put
from ptxwheel.devices.interface import LoadedCode
from ptxwheel.errors import UnsupportedError
from ptxwheel.targets import Target


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(f"The CPU device does not support {name}. Run it on a GPU.")


class EmulatedDriver:
    takes_host_memory = True

    def __init__(self, arch: Target) -> None:
        self._device = device = EmulatedDevice.acting_as(arch)
        self._streams = Streams()
        self._memory = Memory(self._streams)
        self._kernels = Kernels(device.properties, self._streams, self._memory)
        self._parts = (
            Contexts(device.properties, self._memory),
            self._streams,
            self._memory,
            self._kernels,
            Graphs(self._streams, self._memory, self._kernels),
        )
        self.allow, self.revoke = self._memory.allow, self._memory.revoke
        self.forget_fault = self._streams.forget_fault

    def device_count(self) -> int:
        return 1

    def device(self, index: int) -> EmulatedDevice:
        return self._device

    def function_named(self, name: str, address_of: Callable[[Callback], int]) -> Callback:
        def find(symbol: bytes, function: int, version: int, flags: int, result: int) -> None:
            """A program may look up far more than it calls, so only a call is refused."""
            found = self._method(symbol.decode()) or Callback("", functools.partial(_refuse, symbol.decode()))
            put(function, address_of(found), 8)
            if result:
                put(result, 0)

        return (
            Callback("spipp", find) if name == "cuGetProcAddress_v2" else self._method(name) or _refuse(name)
        )

    def _method(self, name: str) -> Callback | None:
        methods = (getattr(part, re.sub(r"_v\d$", "", name), None) for part in self._parts)
        return next((Callback(method.parameters, method) for method in methods if method), None)

    def kernel(self, code: LoadedCode, info: FunctionInfo) -> int:
        return self._kernels.add(cast(LoadedModule, code), info)

    def variable(self, code: LoadedCode, symbol: str) -> int:
        address, nbytes = cast(LoadedModule, code).variable(symbol)
        self._memory.allow(address, nbytes, f"the variable {symbol}", Contents.WRITTEN)
        return address


emulated_driver = functools.cache(EmulatedDriver)
"""Extensions share one, as they would a GPU."""
