"""`function.checked`, which knows the parameters' types in the source."""

import numpy as np
import pytest

from ptxwheel import ArgumentTypeError
from ptxwheel.bundle.manifest import SourceParameter
from ptxwheel.launch.arguments import check_element_type, may_write
from ptxwheel.launch.module import Module
from tests.fake_driver import inside, on_fake_driver
from tests.fake_driver.inside import InterfaceArray
from tests.launch.kernels import INFO, cubin, run_saxpy, tiny_module

SAXPY = (
    SourceParameter("n", "int"),
    SourceParameter("a", "float"),
    SourceParameter("x", "const float*", "float32"),
    SourceParameter("", "float*", "float32"),
)


@on_fake_driver()
def test_a_wrong_element_type_is_refused_by_name_and_only_by_a_checked_call():
    seen = inside.watch_launches(run_saxpy)
    functions = {"saxpy": INFO.functions["saxpy"]._replace(source_parameters=SAXPY)}
    saxpy = Module(INFO._replace(functions=functions), cubin(80), "jit", 0).function("saxpy")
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
    assert len(seen) == 1

    saxpy(4, 2.0, wrong, right, grid=1, block=32)
    saxpy.checked(4, 2.0, right.host.ctypes.data, right, grid=1, block=32)  # an address has no type
    with pytest.warns(RuntimeWarning, match="launched unchecked"):
        tiny_module().function("saxpy").checked(4, 2.0, wrong, right, grid=1, block=32)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("dtype", "declared", "element", "suits"),
    [
        ("bfloat16", "__half*", "float16", False),
        ("int64", "const int*", "int32", False),
        ("int32", "unsigned int*", "uint32", False),
        ("float32", "unsigned long", None, False),
        ("complex64", "float*", "float32", False),
        ("complex64", "const float2*", "float32", True),
        ("float32", "float4*", "float32", True),
        ("float16", "void*", None, True),
    ],
)
def test_which_arrays_suit_a_parameter(dtype, declared, element, suits):
    try:
        check_element_type(dtype, SourceParameter("x", declared, element), "x")
    except ArgumentTypeError as error:
        assert not suits and declared in str(error)
    else:
        assert suits


def test_only_a_pointer_to_const_is_known_not_to_be_written():
    for declared in (
        "const float*", "const float* restrict", "float const volatile*", "Params const&",
        "float* const*", "const Box<float>*", "Box<int*> const*", "float const (*) [4]",
    ):  # fmt: skip
        assert not may_write(SourceParameter("x", declared)), declared
    for declared in (
        "float*",
        "float* const",
        "const float**",
        "Box<int const>*",
        "Params&",
        "unsigned long",
    ):
        assert may_write(SourceParameter("x", declared)), declared
