"""On a GPU, an extension's host code calls the driver and NVIDIA's libraries directly."""

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from ptxwheel import driver
from ptxwheel.assemblers.wheels import find_in_wheels
from ptxwheel.bundle import FunctionInfo
from ptxwheel.devices.cuda import CudaDevice
from ptxwheel.devices.host_code import Callback, Contents
from ptxwheel.devices.interface import LoadedCode
from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import context_id
from ptxwheel.errors import DriverError, NoDeviceError

# By the prefix of its functions: a library's file, its wheel, and the file's version in CUDA 12 and in 13.
_LIBRARIES = {
    "cublasLt": ("cublasLt", "cublas", 12, 13),
    "cublas": ("cublas", "cublas", 12, 13),
    "cufft": ("cufft", "cufft", 11, 12),
    "curand": ("curand", "curand", 10, 10),
    "cusolver": ("cusolver", "cusolver", 11, 12),
    "cusparse": ("cusparse", "cusparse", 12, 12),
}


class NvidiaDriver:
    takes_host_memory = False

    def device_count(self) -> int:
        return driver.device_count()

    def device(self, index: int) -> CudaDevice:
        return CudaDevice.present(index)

    def function_named(self, name: str, address_of: Callable[[Callback], int]) -> int:
        try:
            cuda()
        except NoDeviceError as error:
            error.args = (f"{error}\nTo run with no GPU, slowly, set PTXWHEEL_DEVICE=cpu.",)
            raise
        prefix = next((each for each in _LIBRARIES if name.startswith(each)), None)
        library = _library(prefix, name) if prefix else ctypes.CDLL("libcuda.so.1")
        try:
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
        except AttributeError:
            remedy = "Upgrade its wheel" if prefix else "Update the driver"
            raise DriverError(f"{library._name} has no {name}. {remedy}.", "CUDA_ERROR_NOT_FOUND") from None

    def kernel(self, code: LoadedCode, info: FunctionInfo) -> int:
        found = driver.outside_capture(call, cuda().cuModuleGetFunction, _handle(code), info.symbol.encode())
        return int(found)

    def variable(self, code: LoadedCode, symbol: str) -> int:
        return int(driver.outside_capture(call, cuda().cuModuleGetGlobal, _handle(code), symbol.encode()))

    def allow(self, pointer: int, nbytes: int, name: str, contents: Contents) -> int:
        return 0

    def revoke(self, token: int) -> None:
        """A GPU's kernels touch what the driver lets them."""

    def forget_fault(self) -> None:
        """A GPU's fault lasts as long as its context."""


def _handle(code: LoadedCode) -> object:
    return cast(driver.LoadedModule, code).handle(context_id())


def _library(prefix: str, wanted: str) -> ctypes.CDLL:
    major = min(driver.version()[0], 13)
    if library := _find_library(prefix, major):
        return library
    wheel = f"nvidia-{_LIBRARIES[prefix][1]}" + "-cu12" * (major == 12)
    raise DriverError(f"{wanted} needs NVIDIA's library: run `pip install {wheel}`.", "CUDA_ERROR_NOT_FOUND")


@functools.cache
def _find_library(prefix: str, driver_major: int) -> ctypes.CDLL | None:
    """The one that is loaded already, since its handles may be passed in, or else the newest wheel's."""
    stem, wheel, in_12, in_13 = _LIBRARIES[prefix]
    files = [f"nvidia/cu13/lib/lib{stem}.so.{in_13}"] * (driver_major >= 13)
    files.append(f"nvidia/{wheel}/lib/lib{stem}.so.{in_12}")
    for name in files:
        with suppress(OSError):
            return ctypes.CDLL(name.rpartition("/")[2], mode=os.RTLD_NOLOAD)
    return next((ctypes.CDLL(file.path) for file in find_in_wheels(*files)), None)
