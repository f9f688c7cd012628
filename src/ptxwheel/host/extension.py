"""What an extension's library asks of Python: its kernels, the functions that it imports, and its module.

Installed wheels call `attach` and the methods that the runtime's python.cpp names, so those must not change.
"""

import builtins
import ctypes
import functools
import importlib
import json
import re
import struct
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ptxwheel import environment
from ptxwheel.devices import LoadedCode
from ptxwheel.devices.host_code import C_TYPES, Callback, Contents, HostDriver, Status, StatusError, put
from ptxwheel.devices.opening import open_host_driver
from ptxwheel.devices.programs import ModuleSource, NeedsWholeModuleError
from ptxwheel.errors import BundleError, DriverError, KernelFault, NoDeviceError, UnsupportedError
from ptxwheel.host import library
from ptxwheel.loader import forks
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.loader.modules import load_module
from ptxwheel.logs import log

_INTERFACE = 1
"""The newest version of python.cpp's requests that is served here."""
_NVIDIA_FUNCTION = r"cu[A-Z]\w*|(cublas|cusparse|cusolver|curand|cufft)[A-Z]\w+"
_NO_CALLER, _FIRST = 0, 1  # `Outcome` in python.cpp
_ARGUMENTS = struct.Struct("24Q8d")  # as `call_python` passes them

_attached: dict[int, "Extension"] = {}


def attach(identity: str, note_failure: int) -> "Extension":
    """A library calls this first, with what the build wrote into it."""
    return _attached.setdefault(note_failure, Extension(json.loads(identity), note_failure))


class Extension:
    def __init__(self, identity: dict[str, Any], note_failure: int) -> None:
        self.name: str = identity["name"]
        if identity["interface"] > _INTERFACE:
            raise BundleError(f"{self.name} was built by a later ptxwheel. Run `pip install -U ptxwheel`.")
        self._build = identity["build"]
        self._bundle = find_bundle(self.name, identity["package"])
        self._note_failure = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_char_p)(note_failure)
        self._thread = threading.local()
        self._sources: dict[tuple[str, int], ModuleSource] = {}
        self._functions: dict[tuple[str, int], dict[str, Any]] = {}
        self._loading: dict[object, threading.Lock] = {}
        self._code: dict[object, LoadedCode] = {}
        self._kept: list[object] = []  # what the library holds addresses of
        self.path = ""
        """The library's file, once it has been imported."""

    @functools.cached_property
    def _driver(self) -> HostDriver:
        return open_host_driver()

    @property
    def on_cpu(self) -> bool:
        """Whether kernels run on the CPU device. It does not start CUDA."""
        return self._driver.takes_host_memory

    @property
    def library(self) -> ctypes.CDLL:
        return library.open_library(self.path or library.locate(self.name))

    def allow(self, pointer: int, nbytes: int, name: str, contents: Contents) -> int:
        """Let kernels on the CPU device touch host memory, until `revoke` is given the result."""
        return self._driver.allow(pointer, nbytes, name, contents)

    def revoke(self, token: int) -> None:
        self._driver.revoke(token)

    def definition(self, fill: int) -> int:
        self._kept.append(definition := library.module_definition(self.name, fill))
        return ctypes.addressof(definition)

    def fill(self, module: ModuleType) -> None:
        self.path = module.__file__ or ""
        if hasattr(ctypes.PyDLL(self.path), "ptxwheel_fill_module"):
            importlib.import_module("ptxwheel.host.torch_module").fill(module, self)

    def resolve(self, name: str) -> int | Callable[[int], int]:
        """An imported function's address, or else what to call with the address of its arguments."""
        found = self._find(name)
        return functools.partial(self._call_with, found) if isinstance(found, Callback) else found

    def fail(self, error: BaseException) -> int:
        """Keep an exception for whoever called the library, and give the status that stands for it."""
        status = _status_of(error)
        message = f"{type(error).__name__}: {error}"
        outcome = self._note_failure(status, message.encode(errors="replace"))
        if outcome == _NO_CALLER:
            log.error("%s: %s", self.name, message)
        elif outcome == _FIRST:
            self._thread.failure = error
        return status

    def raise_failure(self, message: bytes) -> None:
        failure, self._thread.failure = getattr(self._thread, "failure", None), None
        self._driver.forget_fault()
        try:
            raise failure or DriverError(message.decode(errors="replace"))
        finally:
            del failure  # its traceback holds this frame, and the caller's arrays

    def raise_thrown(self, kind: str, message: bytes) -> None:
        raise getattr(builtins, kind)(message.decode(errors="replace"))

    def _find(self, name: str) -> int | Callback:
        own = {
            "ptxwheelPythonDeviceCount": Callback("p", lambda count: put(count, self._driver.device_count())),
            "ptxwheelPythonFunction": Callback("ssipp", self._function),
            "ptxwheelPythonVariable": Callback("ssip", self._variable),
            "ptxwheelPythonOnCpu": Callback("p", lambda answer: put(answer, self.on_cpu)),
        }
        if name in own:
            return own[name]
        if re.fullmatch(_NVIDIA_FUNCTION, name):
            return self._driver.function_named(name, self._address_of)
        found: int | Callback = importlib.import_module("ptxwheel.host.torch_module").resolve(name, self)
        return found

    def _call_with(self, callback: Callback, arguments: int) -> int:
        words = _ARGUMENTS.unpack(ctypes.string_at(arguments, _ARGUMENTS.size))
        integers, reals = iter(words[:-8]), iter(words[-8:])
        values = [
            C_TYPES[letter](next(reals if letter == "d" else integers)).value
            for letter in callback.parameters
        ]
        return self._call(callback, values)

    def _call(self, callback: Callback, arguments: Sequence[object]) -> int:
        try:
            return callback.function(*arguments) or 0
        except StatusError as error:
            log.debug("%s: %s", self.name, error)
            return error.status

    def _address_of(self, callback: Callback) -> int:
        """For host code that asks the driver for a pointer to one of its functions."""

        def call(*arguments: object) -> int:
            try:
                return self._call(callback, arguments)
            except BaseException as error:
                return self.fail(error)

        prototype = ctypes.CFUNCTYPE(ctypes.c_size_t, *(C_TYPES[letter] for letter in callback.parameters))
        self._kept.append(function := prototype(call))
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    def _function(self, module: bytes, symbol: bytes, index: int, function: int, ptx_version: int) -> None:
        key = module.decode(), index
        source = self._source(*key)
        if key not in self._functions:
            self._functions[key] = {each.symbol: each for each in source.functions()}
        info = self._functions[key].get(symbol.decode())
        if info is None:
            raise UnsupportedError(
                f"{key[0]} launches {symbol.decode()}, which it does not define for target {source.target}. "
                "A kernel must exist whatever the value of __CUDA_ARCH__: put the #if inside its body."
            )
        put(function, self._driver.kernel(self._load(source, index, info.symbol), info), 8)
        put(ptx_version, 10 * source.target.major + source.target.minor)

    def _variable(self, module: bytes, symbol: bytes, index: int, address: int) -> None:
        code = self._load(self._source(module.decode(), index), index, "")
        put(address, self._driver.variable(code, symbol.decode()), 8)

    def _source(self, module: str, index: int) -> ModuleSource:
        if (module, index) not in self._sources:
            target = self._bundle.choose_target(self._driver.device(index).arch, environment.TARGET.read())
            info = self._bundle.modules(target).get(module)
            if info is None or info.exports.get("build") != self._build:
                raise BundleError(
                    f"The library of {self.name} and its PTX, {self._bundle.path}, are of different builds. "
                    f"Restart Python, or else reinstall {self._bundle.distribution}."
                )
            self._sources.setdefault((module, index), ModuleSource(self._bundle, target, info, {}))
        return self._sources[module, index]

    def _load(self, source: ModuleSource, index: int, symbol: str) -> LoadedCode:
        """One kernel alone where that is possible, unless `ptxwheel warm` has cached its whole file."""
        device, key = self._driver.device(index), (source.info.name, index, symbol)
        if symbol and key not in self._code:
            has_whole = (source.info.name, index, "") in self._code or device.is_cached(source)
            if has_whole:
                return self._load(source, index, "")
        try:
            with forks.postponed(), self._loading.setdefault(key, threading.Lock()):
                if key not in self._code:
                    self._code[key] = load_module(source.of_function(symbol), device).load()
        except NeedsWholeModuleError:
            return self._load(source, index, "")
        return self._code[key]


def _status_of(error: BaseException) -> int:
    if isinstance(error, KernelFault):
        return Status.of_fault(error)
    kinds: dict[Callable[..., BaseException], Status] = {
        NoDeviceError: Status.NO_DEVICE,
        UnsupportedError: Status.NOT_SUPPORTED,
        MemoryError: Status.OUT_OF_MEMORY,
        ValueError: Status.INVALID_VALUE,
    }
    return next((kinds[kind] for kind in type(error).__mro__ if kind in kinds), Status.UNKNOWN)
