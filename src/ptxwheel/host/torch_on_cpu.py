"""torch's C interface as an extension sees it on the CPU device, where a CPU tensor counts as a CUDA one."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ptxwheel.devices.host_code import C_TYPES, Callback, Contents, put
from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.host import torch_calls, torch_operators

if TYPE_CHECKING:
    from ptxwheel.host.extension import Extension

_CPU, _CUDA = 0, 1
_NO_INDEX = -1
_POISON = 0xFF  # NaN, as a float of any width
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
_poisoned: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that no kernel has been given yet


def replacements(extension: "Extension") -> dict[str, Callback]:
    storages = _Storages(extension)
    # Each of these is given torch's own function first. The letters are its parameters' types.
    wrappers: dict[str, tuple[str, Callable[..., int]]] = {
        "aoti_torch_get_device_type": ("pp", functools.partial(_of_device, _CUDA)),
        "aoti_torch_get_device_index": ("pp", functools.partial(_of_device, 0)),
        "aoti_torch_get_data_ptr": ("pp", storages.data_pointer),
        "torch_get_mutable_data_ptr": ("pp", storages.data_pointer),
        "torch_get_const_data_ptr": ("pp", storages.data_pointer),
        "aoti_torch_empty_strided": ("pppiiip", _making(device_at=4, result_at=6, is_unset=True)),
        "aoti_torch_create_tensor_from_blob": ("pppppiiip", _making(device_at=6)),
        "aoti_torch_create_tensor_from_blob_v2": ("pppppiiipipp", _making(device_at=6)),
        "torch_from_blob": ("pppppiiipipppp", _making(device_at=6)),
        "aoti_torch_aten_new_empty": ("ppppppipp", _making(5, is_optional=True, result_at=8, is_unset=True)),
        "aoti_torch_aten_new_zeros": ("ppppppipp", _making(device_at=5, is_optional=True)),
        "aoti_torch_aten_full": ("ppdpppipp", _making(device_at=5, is_optional=True)),
        "aoti_torch_call_dispatcher": ("ssp", storages.dispatch),
        "torch_call_dispatcher": ("sspp", storages.dispatch),
        "aoti_torch_library_init_impl": ("pppip", _open_library),
    }
    found = {
        name: Callback(letters, functools.partial(_wrapped, wrapper, name, letters))
        for name, (letters, wrapper) in wrappers.items()
    }
    # There is one device, and one stream, whose work has ended when a launch returns.
    for name in ("create_cuda_guard", "create_device_guard", "get_current_cuda_stream", "get_current_stream"):
        found[f"aoti_torch_{name}"] = Callback("ip", _null_on_device)
    for name in ("cuda_guard", "device_guard", "cuda_stream_guard", "stream"):
        found[f"aoti_torch_delete_{name}"] = Callback("", lambda: None)
    for name in (
        "aoti_torch_cuda_guard_set_index",
        "aoti_torch_device_guard_set_index",
        "torch_set_current_cuda_stream",
        "torch_cuda_stream_synchronize",
    ):
        found[name] = Callback("pi", lambda _, index: _check_index(index))
    for name in ("aoti_torch_create_cuda_stream_guard", "torch_get_cuda_stream_from_pool"):
        found[name] = Callback("pip", lambda _, index, result: _null_on_device(index, result))
    for name in ("aoti_torch_stream_id", "torch_stream_native_handle"):
        found[name] = Callback("pp", lambda _, result: put(result, 0, 8))
    found["aoti_torch_get_current_device_index"] = Callback("p", lambda result: put(result, 0))
    found["torch_get_current_cuda_blas_handle"] = Callback("", _refuse_cublas)
    return found


@functools.cache
def _torchs(name: str, letters: str) -> Any:
    return ctypes.cast(
        torch_calls.c_function(name), ctypes.CFUNCTYPE(ctypes.c_int, *map(C_TYPES.__getitem__, letters))
    )


def _wrapped(wrapper: Callable[..., int], name: str, letters: str, *arguments: object) -> int:
    return wrapper(_torchs(name, letters), *arguments)


def _word(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


def _tensor(handle: int) -> Any:
    shared = ctypes.c_void_p()
    _torchs("aoti_torch_new_tensor_handle", "pp")(handle, ctypes.addressof(shared))
    return torch_calls.tensors_of([_capsule(shared, None, None)])[0]


def _is_on_cpu(handle: int) -> bool:
    kind = ctypes.c_int32(-1)
    _torchs("aoti_torch_get_device_type", "pp")(handle, ctypes.addressof(kind))
    return kind.value == _CPU


def _of_device(answer: int, original: Callable[..., int], handle: int, result: int) -> int:
    if not _is_on_cpu(handle):
        return original(handle, result)
    put(result, answer)
    return 0


def _check_index(index: int) -> None:
    if index not in (0, _NO_INDEX):
        raise ArgumentError(f"The extension asked for cuda:{index}, but the CPU device is only cuda:0.")


def _null_on_device(index: int, result: int) -> None:
    _check_index(index)
    put(result, 0, 8)


def _refuse_cublas() -> None:
    raise UnsupportedError("The extension asked torch for a cuBLAS handle, and cuBLAS runs only on a GPU.")


def _poison(handle: int) -> None:
    """So that a kernel that relies on new memory gives a result that shows it."""
    if _is_on_cpu(handle):
        storage = torch_calls.method("untyped_storage", _tensor(handle))
        ctypes.memset(storage.data_ptr(), _POISON, storage.nbytes())
        _poisoned.add(storage)


def _contents(tensor: Any, storage: Any) -> Contents:
    """torch's writes are unseen, so only intact poison is undefined. In an integer, it could also be -1."""
    is_new = storage in _poisoned and (tensor.is_floating_point() or tensor.is_complex())
    _poisoned.discard(storage)
    if is_new and ctypes.string_at(storage.data_ptr(), storage.nbytes()).count(_POISON) == storage.nbytes():
        return Contents.UNDEFINED
    return Contents.WORKSPACE if tensor.dim() == tensor.element_size() == 1 else Contents.WRITTEN


def _making(
    device_at: int, is_optional: bool = False, result_at: int = 0, is_unset: bool = False
) -> Callable[..., int]:
    """For a function that makes a tensor. The device's index follows its type, a pointer if optional."""

    def make(original: Callable[..., int], *given: Any) -> int:
        arguments, cpu = list(given), ctypes.c_int32(_CPU)
        device = given[device_at]
        if (device and ctypes.c_int32.from_address(device).value if is_optional else device) == _CUDA:
            _check_index(given[device_at + 1])
            arguments[device_at : device_at + 2] = ctypes.addressof(cpu) if is_optional else _CPU, _NO_INDEX
        status = original(*arguments)
        if is_unset and not status:
            _poison(_word(given[result_at]).value)
        return status

    return make


def _open_library(
    original: Callable[..., int], space: int, key: int, file: int, line: int, result: int
) -> int:
    if not (status := original(space, key, file, line, result)):
        scope = ctypes.string_at(space).decode(), ctypes.string_at(key).decode()
        torch_operators.scopes_on_cpu[_word(result).value] = scope
    return status


class _Allowed(NamedTuple):
    pointer: int
    nbytes: int
    revoke: Callable[[], object]


class _Storages:
    """Kernels may touch a storage whose address the extension has taken, until it is freed or moved."""

    def __init__(self, extension: "Extension") -> None:
        self._extension = extension
        self._allowed: weakref.WeakKeyDictionary[Any, _Allowed] = weakref.WeakKeyDictionary()

    def data_pointer(self, original: Callable[..., int], handle: int, result: int) -> int:
        status = original(handle, result)
        if not status and _is_on_cpu(handle):
            self._allow(_tensor(handle))
        return status

    def _allow(self, tensor: Any) -> None:
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
            self._forget_if_moved(storage)
            if storage in self._allowed or not storage.nbytes():
                return
            shape, dtype = list(tensor.shape), str(tensor.dtype).removeprefix("torch.")
            contents = _contents(tensor, storage)
        name = f"the storage of a tensor of {shape} {dtype}"
        token = self._extension.allow(storage.data_ptr(), storage.nbytes(), name, contents)
        revoke = weakref.finalize(storage, self._extension.revoke, token)
        self._allowed[storage] = _Allowed(storage.data_ptr(), storage.nbytes(), revoke)

    def _forget_if_moved(self, storage: Any) -> None:
        allowed = self._allowed.get(storage)
        if allowed and (allowed.pointer, allowed.nbytes) != (storage.data_ptr(), storage.nbytes()):
            self._allowed.pop(storage).revoke()

    def dispatch(
        self, original: Callable[..., int], name: bytes, overload: bytes, stack: int, *version: int
    ) -> int:
        operator = torch_calls.operator_named(f"{name.decode()}.{overload.decode()}")
        slots = {
            each.name: (stack + 8 * i, str(each.type)) for i, each in enumerate(operator._schema.arguments)
        }
        for slot, kind in slots.values():
            is_optional = kind.startswith("Optional")
            address = _word(slot).value if is_optional else slot
            if address and kind in ("Device", "Optional[Device]"):
                device = _word(address)
                if device.value >> 32 == _CUDA:
                    _check_index(ctypes.c_int32(device.value).value)
                    device.value = _CPU << 32 | _NO_INDEX & 0xFFFFFFFF
                elif device.value >> 32 == _CPU and name == b"aten::to":
                    put(slots["copy"][0], True, 8)  # as from a GPU
        if address := "pin_memory" in slots and _word(slots["pin_memory"][0]).value:
            put(address, False, 8)  # which needs a GPU
        status = original(name, overload, stack, *version)
        if not status and name.startswith((b"aten::empty", b"aten::new_empty")):
            _poison(_word(stack).value)
        elif name == b"aten::resize_":
            for storage in list(self._allowed):
                self._forget_if_moved(storage)
        return status
