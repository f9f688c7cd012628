"""What an extension's stand-in for ATen cannot do through torch's stable C interface."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from ptxwheel.errors import UnsupportedError

if torch.__version__ < "2.10.0a0":  # which compares as a version
    raise ImportError(
        f"This extension needs torch 2.10 or later, and torch {torch.__version__} is installed."
    )

Tensor = torch.Tensor
# Between a tensor and a capsule with a handle, which the receiver owns.
handle_of = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor
# The function for a single handle never frees it.
tensors_of = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs

_DTYPE_NAMES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("complex32", "complex64", "complex128", "bool"), 8)),
    15: "bfloat16",
    **dict(enumerate(("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"), 23)),
    **dict(enumerate(("uint16", "uint32", "uint64"), 27)),
    **dict(enumerate(("float8_e8m0fnu", "float4_e2m1fn_x2"), 44)),
}
_DTYPE_NUMBERS = {getattr(torch, name): number for number, name in _DTYPE_NAMES.items()}
_MEMORY_FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    folder = Path(torch.__file__).with_name("lib")
    return [ctypes.CDLL(str(path)) for name in ("cpu", "cuda") for path in folder.glob(f"libtorch_{name}.so")]


def c_function(name: str) -> Any:
    for library in _libraries():
        if hasattr(library, name):
            return library[name]
    remedy = (
        "Install a CUDA build of torch, or set PTXWHEEL_DEVICE=cpu to run with no GPU"
        if "cuda" in name and torch.version.cuda is None
        else "Install a later torch"
    )
    raise UnsupportedError(f"The extension calls {name}, which torch {torch.__version__} lacks. {remedy}.")


@functools.cache
def operator_named(name: str) -> Any:
    """For a name such as "aten::sum.dim_IntList"."""
    space, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


@functools.cache
def _plan(name: str) -> tuple[Any, int, list[str]]:
    operator = operator_named(f"aten::{name}")
    keywords = [each.name for each in operator._schema.arguments if each.kwarg_only]
    return operator._op, len(operator._schema.arguments) - len(keywords), keywords


def call_operator(name: str, *arguments: object) -> object:
    operator, positional, keywords = _plan(name)
    # A call from C++ never reaches __torch_function__.
    with torch._C.DisableTorchFunction():
        return operator(*arguments[:positional], **dict(zip(keywords, arguments[positional:], strict=True)))


def method(name: str, tensor: Any, *arguments: object) -> Any:
    with torch._C.DisableTorchFunction():
        return getattr(torch._C.TensorBase, name)(tensor, *arguments)


def is_contiguous(tensor: Any, memory_format: object) -> object:
    return tensor.is_contiguous(memory_format=memory_format)


def requires_grad(tensor: Any) -> object:
    return tensor.requires_grad


def setting(getter: str) -> object:
    return getattr(torch, getter)()


def dtype_numbered(number: int) -> object:
    if number not in _DTYPE_NAMES:
        raise UnsupportedError(f"ptxwheel's stand-in for ATen lacks torch's dtype number {number}.")
    return getattr(torch, _DTYPE_NAMES[number])


def number_of_dtype(value: object, on_cpu: bool) -> int | None:
    return _DTYPE_NUMBERS.get(value) if isinstance(value, torch.dtype) else None


def memory_format_numbered(number: int) -> object:
    return _MEMORY_FORMATS[number]


def device_named(name: str, on_cpu: bool) -> object:
    return torch.device("cpu" if on_cpu and name in ("cuda", "cuda:0") else name)


def name_of_device(value: Any, on_cpu: bool) -> str | None:
    if not isinstance(value, torch.device):
        return None
    return "cuda:0" if on_cpu and value.type == "cpu" else str(value)


def check_kernel(name: str, implied: str) -> bool:
    """Arguments reach a kernel as bare words, so one of another type would be misread."""
    declared, of_kernel = operator_named(name)._schema, torch._C.parse_schema(f"kernel{implied}")
    for part in ("arguments", "returns"):
        wanted, found = (
            [str(each.type) for each in getattr(schema, part)] for schema in (declared, of_kernel)
        )
        if wanted != found:
            raise RuntimeError(f"The schema {declared} does not match its C++ function, which is {implied}.")
    return True
