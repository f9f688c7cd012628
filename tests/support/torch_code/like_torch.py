"""Prints, as JSON, what each call into like_torch.cpp gives. Its argument is the folder with the module."""

import importlib
import json
import sys

import numpy  # noqa: F401 (the calls below use it)
import torch

sys.path.insert(0, sys.argv[1])
m = importlib.import_module("like_torch_c")
ops = torch.ops.like_torch
x = torch.linspace(-2, 3, 24).reshape(2, 4, 3).transpose(1, 2)
n = torch.tensor([3, 0, 7, -2], dtype=torch.int32)
square = torch.linspace(-1, 1, 16).reshape(4, 4) ** 3
INPUTS = {each.untyped_storage().data_ptr() for each in (x, n, square)}


def shown(value):
    if isinstance(value, torch.Tensor):
        is_view = value.untyped_storage().data_ptr() in INPUTS
        layout = value.dtype, value.device, value.shape, value.stride(), value.storage_offset()
        return f"{layout} {is_view=} {value.requires_grad=} {value.tolist()}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(map(shown, value))})"
    return repr(value)


def attempt(text, **names):
    try:
        return shown(eval(text, globals(), names))
    except Exception as error:
        # The rest lists the signatures, or asks for a report to torch.
        return f"{type(error).__name__}: {str(error).split('The following')[0].split('  (Could')[0]}"


results = [[text, shown(rest)] for text, *rest in m.tensors(x, n, square) + m.numbers()]
torch.set_default_dtype(torch.float64)
with torch.device("meta"):  # which C++ takes no notice of
    results += [[f"{text} by default", shown(rest)] for text, *rest in m.tensors(x, n, square)]
torch.set_default_dtype(torch.float32)

VALUES = """None; True; 3; -3; 300; 2**63; 2.5; 'text'; b'bytes'; [1, 2]; (1, 0); [1.5]; []; {1: 2};
range(2); n; n[0]; x[0, 0, 0]; n.shape; numpy.int64(3); numpy.float32(2.5); numpy.float64(2.5);
numpy.True_; numpy.arange(2); torch.bfloat16; torch.device('cpu'); torch.nn.Parameter(square)"""
TYPES = "bool int8 int size float str tensor dtype device optional list pair array shape strict overloaded"
CALLS = """m.__doc__; m.limit; m.fail.__name__; m.fail.__module__; m.inner.__name__; m.unlocked(n);
m.int(); m.int(1, 2); m.int(arg0=1); m.tensor(n) is n; m.strict(x=1.0); m.inner.keywords(1);
m.inner.keywords(1, 5, 0.5, d='d'); m.inner.keywords(1, c=3, b=4); m.inner.keywords(a=1);
m.inner.keywords(1, 2, 3, 'd'); m.inner.keywords(1, 2, b=2);
m.inner.keywords(1, e=2); ops.everything(n, None, [2, 2]); ops.reversed([n, x]); ops.refuse(n);
ops.everything(n, n, [4], 5, 1.5, b=False, text='é', dtype=torch.half); ops.everything(n, n, [3]);
ops.bump(y := n.clone()) is y and y; ops.bump.default.tags; str(ops.reversed.default._schema)"""
calls = [f"m.{name}({value.strip()})" for name in TYPES.split() for value in VALUES.split(";")]
calls += [f"m.fail({kind}, x)" for kind in range(15)] + [call.strip() for call in CALLS.split(";")]
print(json.dumps(results + [[call, attempt(call)] for call in calls]))
