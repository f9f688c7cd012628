"""`load_library`, and the ctypes that an extension's library needs to be a Python module."""

import ctypes
import functools
import importlib.util
import struct
import sys
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

from ptxwheel.errors import ArgumentError, ArgumentTypeError, KernelNotFoundError

_GUARDED = "ptxwheel_guarded_"
_STACK_BYTES = 1024  # what the guard in the runtime's x86_64.S passes on
_MOD_EXEC, _MOD_GIL = 2, 4


def load_library(name: str) -> ctypes.CDLL:
    """An extension's `extern "C"` functions, by its `name` in pyproject.toml.

    A call releases the GIL, and raises whatever C++ threw or a kernel did wrong.
    """
    path = locate(name)
    # Before ctypes opens it, since only an import keeps its static initializers out of the loader's lock.
    try:
        importlib.import_module(name)
    except ImportError:
        open_library(path)  # which explains a library that is not ours
        raise
    return open_library(path)


def locate(name: str) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f'An extension is named by a str, such as "mypkg._C", not {name!r}.')
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec is None or not (spec.origin or "").endswith(".so"):
        raise KernelNotFoundError(
            f"No installed package has an extension {name!r}. Give the `name` of a "
            "[[tool.ptxwheel.extension]]. In a source checkout, `pip install -e .` builds it."
        )
    return str(spec.origin)


@functools.cache
def open_library(path: str) -> ctypes.CDLL:
    library = _Library(path)
    if not hasattr(ctypes.CDLL(path), "ptxwheel_identity"):
        raise KernelNotFoundError(f"ptxwheel did not build {path}. Load it with ctypes.CDLL.")
    return library


class _Function(ctypes._CFuncPtr):  # type: ignore[misc, name-defined]
    """One whose `argtypes` have been checked, so that a call runs no Python. It takes no further argument."""

    # The guard releases the GIL itself. With this flag, ctypes looks for the exception that it sets.
    _flags_ = ctypes._FUNCFLAG_PYTHONAPI  # type: ignore[attr-defined]
    _restype_ = ctypes.c_int

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "argtypes":
            self._require_room(value or ())
        super().__setattr__(name, value)
        if name == "argtypes":
            is_known = value and all(map(_is_c_type, value))
            super().__setattr__("__class__", _Function if is_known else _UntypedFunction)

    def _require_room(self, kinds: Iterable[object]) -> None:
        if sum(map(_stack_bytes, kinds)) > _STACK_BYTES:
            raise ArgumentError(
                f"The arguments of {self.__name__} take over {_STACK_BYTES} bytes. Pass a struct by pointer."
            )


class _UntypedFunction(_Function):
    """Only a call shows what its arguments take."""

    _flags_ = _Function._flags_ | ctypes._FUNCFLAG_CDECL  # type: ignore[attr-defined]
    _restype_ = ctypes.c_int

    def __call__(self, *arguments: Any) -> Any:
        self._require_room(map(_type_passed, arguments, chain(self.argtypes or (), repeat(None))))
        return super().__call__(*arguments)


def _is_c_type(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, ctypes.Structure.__mro__[1])  # their unnamed base


def _type_passed(argument: Any, declared: Any) -> object:
    if _is_c_type(declared):
        return declared
    if declared is not None:
        argument = declared.from_param(argument)
    while hasattr(argument, "_as_parameter_"):
        argument = argument._as_parameter_
    return type(argument)


def _stack_bytes(kind: Any) -> int:
    is_wide = _is_c_type(kind) and issubclass(kind, ctypes.Structure | ctypes.Union | ctypes.c_longdouble)
    return -(-ctypes.sizeof(kind) // 16) * 16 if is_wide else 8


class _Library(ctypes.CDLL):
    def __getitem__(self, name: str) -> Any:
        try:
            function = _UntypedFunction((_GUARDED + name, self))
        except AttributeError:
            raise AttributeError(
                f'{self._name} exports no function {name}. Declare it `extern "C"`, and not `static`.'
            ) from None
        function.__name__ = name
        return function


def module_definition(name: str, fill: int) -> "ctypes.Array[ctypes.c_char]":
    """A PyModuleDef for this build of Python, followed by its slots and name. `fill` is its exec function."""
    header, fields = object.__basicsize__, struct.Struct("PnP PPnPPPPP")
    slots = struct.pack("iP", _MOD_EXEC, fill)
    if sys.version_info >= (3, 13):
        slots += struct.pack("iP", _MOD_GIL, 1)  # it does not need the GIL
    slots += struct.pack("iP", 0, 0)
    tail = slots + name.encode() + b"\0"
    definition = ctypes.create_string_buffer(header + fields.size + len(tail))
    at = ctypes.addressof(definition) + header + fields.size
    fields.pack_into(definition, header, 0, 0, 0, at + len(slots), 0, 0, 0, at, 0, 0, 0)
    ctypes.memmove(at, tail, len(tail))
    # Any static object's header marks this one as never to be freed. PyModuleDef_Init then sets its type.
    ctypes.memmove(definition, id(None), header - ctypes.sizeof(ctypes.c_void_p))
    return definition
