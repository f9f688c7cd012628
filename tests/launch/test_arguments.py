"""Python values as kernel parameters. What reaches the driver is read by the cubin's own parameter sizes."""

import ctypes
import struct
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptxwheel
from ptxwheel.devices.host_arrays import numpy_type
from ptxwheel.launch.arguments import encode
from ptxwheel.ptx.signatures import Parameter
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.fake_driver.inside import InterfaceArray
from tests.support.tiny_kernels import module_of, tiny_module

PAIR = np.dtype([("count", "i4"), ("weight", "f8")], align=True)
HALF = np.float16(1.5)


class Pair(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("weight", ctypes.c_double))


@on_fake_driver()
def test_numbers_of_every_kind():
    seen = inside.watch_launches()
    scalars = tiny_module().function("scalars")
    for values in (
        (1, -2, 65535, 0.25, HALF),
        (True, np.int64(-2), np.int8(-1), np.float32(0.25), HALF.tobytes()),
        (np.True_, 2**64 - 2, -1, Fraction(1, 4), memoryview(HALF.tobytes())),
        (ctypes.c_uint8(1), ctypes.c_void_p(-2), ctypes.c_short(-1), ctypes.c_float(0.25), HALF),
    ):
        scalars(*values, grid=1, block=1)
    assert [launch.unpack("BqHde") for launch in seen] == [(1, -2, 65535, 0.25, 1.5)] * 4
    scalars(0, None, 0, 3, numpy_type("bfloat16").type(1), grid=1, block=1)
    assert seen[-1].unpack("BqHdH") == (0, 0, 0, 3.0, 0x3F80)


@on_fake_driver()
def test_structs_of_every_kind():
    seen = inside.watch_launches()
    echo = tiny_module().function("echo")
    wide = (ctypes.c_uint32 * 32)(*range(32))
    out = InterfaceArray(np.zeros(3, np.uint32))
    records = np.array([(7, 0.5)], PAIR)
    for pair in (records, records[0], records.reshape(()), Pair(7, 0.5), struct.pack("id", 7, 0.5)):
        echo(9, wide, pair, out, grid=1, block=1)
    assert [launch.unpack("I32Ii4xdQ") for launch in seen] == [(9, *wide, 7, 0.5, out.host.ctypes.data)] * 5


@on_fake_driver()
def test_launch_sizes():
    seen = inside.watch_launches()
    nothing = tiny_module().function("nothing")
    nothing(grid=np.int64(5), block=[2, 3], shared=np.int32(64))
    nothing(grid=(1, 2, 3), block=(4,))
    assert [(each.grid, each.block, each.shared) for each in seen] == [
        ((5, 1, 1), (2, 3, 1), 64),
        ((1, 2, 3), (4, 1, 1), 0),
    ]


ON_HOST = np.zeros(4, np.float32)
UNPADDED = np.zeros((), [("count", "i4"), ("weight", "f8")])
REFUSALS = [
    ("saxpy", (1, 2.0, 0), {}, TypeError, r"saxpy\(integer32, float32, .*\) takes 4 arguments, but got 3"),
    ("saxpy", (1, 2.0, 0, 0, 0), {}, TypeError, "but got 5"),
    ("saxpy", (1.0, 2.0, 0, 0), {}, TypeError, "argument 1 of saxpy is of type float.*integer of 32 bits"),
    ("saxpy", (np.float32(1), 2.0, 0, 0), {}, TypeError, "argument 1 .* float32"),
    ("saxpy", (None, 2.0, 0, 0), {}, TypeError, "argument 1 .* NoneType"),
    ("saxpy", (2**32, 2.0, 0, 0), {}, ValueError, "4294967296, which does not fit in 32 bits"),
    ("saxpy", (np.int64(-(2**31) - 1), 2.0, 0, 0), {}, ValueError, "does not fit in 32 bits"),
    ("saxpy", (1, 1e39, 0, 0), {}, ValueError, "argument 2 .* too large for a 32-bit float"),
    ("saxpy", (1, 10**400, 0, 0), {}, ValueError, "argument 2 .* too large"),
    ("saxpy", (1, "2", 0, 0), {}, TypeError, "argument 2 .* str"),
    ("saxpy", (1, 2j, 0, 0), {}, TypeError, "argument 2 .* complex"),
    ("saxpy", (1, ON_HOST, 0, 0), {}, TypeError, "argument 2 of saxpy is an array"),
    ("saxpy", (1, 2.0, ON_HOST, 0), {}, ValueError, "argument 3 of saxpy is in host memory"),
    ("saxpy", (1, 2.0, [1.0], 0), {}, TypeError, "argument 3 .* list.*a GPU array or a 64-bit integer"),
    ("saxpy", (1, 2.0, 0, 0.0), {}, TypeError, "argument 4 .* float"),
    ("scalars", (0, 0, 0, 0, 1.5), {}, TypeError, r"numpy\.float16\(x\) for a __half"),
    ("echo", (0, bytes(128), UNPADDED, 0), {}, ValueError, "12 bytes.*struct of 16.*align=True"),
    ("nothing", (), {"grid": 2.0}, TypeError, "grid takes integers"),
    ("nothing", (), {"grid": -1}, ValueError, "grid takes sizes from 0"),
    ("nothing", (), {"grid": (1, 1, 1, 1)}, ValueError, "one to three sizes"),
    ("nothing", (), {"block": 0}, ValueError, "block takes sizes from 1"),
    ("nothing", (), {"shared": -1}, ValueError, "shared takes sizes from 0"),
]


@pytest.mark.parametrize(("name", "values", "sizes", "error", "message"), REFUSALS)
def test_refusals_come_before_any_use_of_the_driver(name, values, sizes, error, message):
    function = module_of(b"not a cubin").function(name)
    with pytest.raises(error, match=message) as caught:
        function(*values, **{"grid": 1, "block": 1} | sizes)
    assert isinstance(caught.value, ptxwheel.Error)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([-1, 0, 1, 2]), st.integers(-2, 2))
def test_an_integer_is_passed_exactly_or_refused(size, halves, step):
    half = 2 ** (8 * size - 1)
    number, parameter = halves * half + step, Parameter("integer", size, size, 0)
    if -half <= number < 2 * half:
        assert int.from_bytes(encode(number, parameter, "n"), "little", signed=number < 0) == number
    else:
        with pytest.raises(ptxwheel.ArgumentError):
            encode(number, parameter, "n")
