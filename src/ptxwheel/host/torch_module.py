"""What an extension's stand-in for pybind11 asks of Python, and where torch's C functions are found.

Installed wheels call the public functions of the torch_* modules by name, so those must not change. This one
does not import torch until a library needs it.
"""

import ctypes
import functools
import importlib
import reprlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from ptxwheel.devices.host_code import Callback

if TYPE_CHECKING:
    from ptxwheel.host.extension import Extension


def fill(module: ModuleType, extension: "Extension") -> None:
    """Run the body of PYBIND11_MODULE."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    prototype(("ptxwheel_fill_module", ctypes.PyDLL(extension.path)))(module)


def resolve(name: str, extension: "Extension") -> int | Callback:
    """A function of torch's C interface, or what takes its place on the CPU device."""
    calls = importlib.import_module("ptxwheel.host.torch_calls")
    if extension.on_cpu and (replacement := _replacements(extension).get(name)):
        return replacement
    return ctypes.cast(calls.c_function(name), ctypes.c_void_p).value or 0


@functools.cache
def _replacements(extension: "Extension") -> dict[str, Callback]:
    found: dict[str, Callback] = importlib.import_module("ptxwheel.host.torch_on_cpu").replacements(extension)
    return found


def submodule(parent: ModuleType, name: str, doc: str | None) -> ModuleType:
    full_name = f"{parent.__name__}.{name}"
    module = sys.modules.setdefault(full_name, ModuleType(full_name, doc))
    setattr(parent, name, module)
    return module


def truth_of(value: object, convert: bool) -> bool | None:
    """pybind11 takes None and numbers for a bool, but not strings or lists."""
    kind = type(value)
    is_numpy_bool = kind.__module__ == "numpy" and kind.__name__ in ("bool", "bool_")
    if not (is_numpy_bool or (convert and hasattr(kind, "__bool__"))):
        return None
    try:
        return bool(value)
    except (RuntimeError, ValueError):  # an array of several elements
        return None


def describe_call(values: tuple[object, ...], keywords: tuple[str, ...]) -> str:
    labels = [""] * (len(values) - len(keywords)) + [f"{keyword}=" for keyword in keywords]
    return ", ".join(
        label + (type(value).__name__ if hasattr(value, "shape") else reprlib.repr(value))
        for label, value in zip(labels, values, strict=True)
    )
