"""Calls know the parameters' types in the source, and `function.checked` takes no other."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError
from ptxwheel.bundle.manifest import SourceParameter
from ptxwheel.launch.arguments import check_element_type, encode
from ptxwheel.ptx.signatures import Parameter
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.fake_driver.inside import InterfaceArray
from tests.support.tiny_kernels import INFO, cubin, module_of, run_saxpy, tiny_module

SAXPY = (
    SourceParameter("n", "int"),
    SourceParameter("a", "float"),
    SourceParameter("x", "const float*", "float32"),
    SourceParameter("", "float*", "float32"),
)


@on_fake_driver()
def test_a_wrong_element_type_is_refused_by_name():
    seen = inside.watch_launches(run_saxpy)
    functions = {"saxpy": INFO.functions["saxpy"]._replace(source_parameters=SAXPY)}
    saxpy = module_of(cubin(80), info=INFO._replace(functions=functions)).function("saxpy")
    right, wrong = InterfaceArray(np.ones(4, np.float32)), InterfaceArray(np.ones(4, np.float64))
    saxpy.checked(4, 2.0, right, right, grid=1, block=32)
    assert right.host.tolist() == [3] * 4

    with pytest.raises(
        ArgumentTypeError, match=r"^x \(argument 3 of saxpy\) is an array of float64, .*const float\*"
    ):
        saxpy.checked(4, 2.0, wrong, right, grid=1, block=32)
    with pytest.raises(ArgumentTypeError, match=r"^argument 4 of saxpy is an array of float64"):
        saxpy.checked(4, 2.0, right, wrong, grid=1, block=32)
    with pytest.raises(ArgumentTypeError, match=r"saxpy\(int n, float a, const float\* x, float\*\) takes 4"):
        saxpy.checked(4, grid=1, block=32)
    with pytest.raises(
        ArgumentTypeError, match=r"^x .* float64, .* convert it to float32.* view of it as uint8"
    ):
        saxpy(4, 2.0, wrong, right, grid=1, block=32)
    with pytest.raises(ArgumentError, match=r"^n .* is 3000000000, which the kernel's int cannot hold"):
        saxpy(3 * 10**9, 2.0, right, right, grid=1, block=32)
    assert len(seen) == 1

    saxpy(4, 2.0, InterfaceArray(wrong.host.view(np.uint8)), right, grid=1, block=32)
    saxpy.checked(4, 2.0, right.host.ctypes.data, right, grid=1, block=32)  # an address has no type
    with pytest.warns(RuntimeWarning, match="launched unchecked"):
        tiny_module().function("saxpy").checked(4, 2.0, wrong, right, grid=1, block=32)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("dtype", "declared", "element", "taken_by"),
    [
        ("bfloat16", "__half*", "float16", ""),
        ("int64", "const int*", "int32", ""),
        ("int32", "float*", "float32", ""),
        ("int32", "unsigned int*", "uint32", "plain"),
        ("uint8", "float4*", "float32", "plain"),
        ("float16", "unsigned char*", "uint8", "plain"),
        ("float32", "unsigned long", None, "plain"),
        ("complex64", "float*", "float32", "plain"),
        ("complex64", "const float2*", "float32", "plain checked"),
        ("float32", "float4*", "float32", "plain checked"),
        ("float16", "void*", None, "plain checked"),
    ],
)
@pytest.mark.parametrize("call", ["plain", "checked"])
def test_which_arrays_suit_a_parameter(call, dtype, declared, element, taken_by):
    try:
        check_element_type(dtype, SourceParameter("x", declared, element), "x", exactly=call == "checked")
    except ArgumentTypeError as error:
        assert call not in taken_by and declared in str(error)
    else:
        assert call in taken_by


@pytest.mark.parametrize(
    ("declared", "size", "right", "wrong"),
    [
        ("int", 4, -(2**31), 2**31),
        ("unsigned int", 4, 2**32 - 1, -1),
        ("long", 8, 2**63 - 1, 2**63),
        ("bool", 1, True, 2),
        ("__nv_bfloat16", 2, ml_dtypes.bfloat16(1), np.float16(1)),
        ("__half", 2, np.float16(1), ml_dtypes.bfloat16(1)),
    ],
)
def test_a_value_that_the_kernel_would_read_as_another_is_refused(declared, size, right, wrong):
    parameter = Parameter("struct" if declared[0] == "_" else "integer", size, size, 0)
    assert len(encode(right, parameter, "x", declared)) == size
    with pytest.raises((ArgumentError, ArgumentTypeError), match=declared):
        encode(wrong, parameter, "x", declared)
