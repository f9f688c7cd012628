"""Registers an extension's operators with torch. On the CPU device, its CUDA kernels serve CPU tensors."""

import ctypes
from typing import Any, NamedTuple

import torch

from ptxwheel.host.torch_calls import c_function


class _Registration(NamedTuple):
    library: ctypes.c_void_p
    is_for_gpu: bool


_definitions: dict[str, Any] = {}
_registrations: dict[tuple[str, str], _Registration] = {}
scopes_on_cpu: dict[int, tuple[str, str]] = {}
"""The namespace and dispatch key of each library that code on the stable ABI has opened on the CPU device."""


def define(space: str, schema: str, *tags: str) -> None:
    if space not in _definitions:
        _definitions[space] = torch.library.Library(space, "FRAGMENT")
    _definitions[space].define(schema, tags=[getattr(torch.Tag, tag) for tag in tags])


def implement(name: str, key: str, address: int, version: int, on_cpu: bool) -> None:
    is_for_gpu = key.endswith("CUDA")
    if on_cpu:
        key = key.replace("CUDA", "CPU")
    # Of a CPU kernel and a CUDA one, the CPU device is there to test the second.
    if (earlier := _registrations.get((name, key))) and earlier.is_for_gpu != is_for_gpu:
        if earlier.is_for_gpu:
            return
        c_function("aoti_torch_delete_library_object")(earlier.library)
    library, space = ctypes.c_void_p(), name.partition("::")[0]
    opening = space.encode(), key.encode(), b"an extension built by ptxwheel", 0, ctypes.byref(library)
    if c_function("aoti_torch_library_init_impl")(*opening):
        raise RuntimeError(f"torch knows no dispatch key {key}, which {name} is registered for.")
    _register(library, name, address, version)
    _registrations[name, key] = _Registration(library, is_for_gpu)


def implement_in(library: int, name: str, address: int, version: int) -> None:
    if library in scopes_on_cpu:
        space, key = scopes_on_cpu[library]
        implement(name if "::" in name else f"{space}::{name}", key, address, version, on_cpu=True)
    else:
        _register(ctypes.c_void_p(library), name, address, version)


def _register(library: ctypes.c_void_p, name: str, address: int, version: int) -> None:
    if c_function("torch_library_impl")(
        library, name.encode(), ctypes.c_void_p(address), ctypes.c_uint64(version)
    ):
        raise RuntimeError(f"torch refused a kernel for the operator {name}: check its name and namespace.")
