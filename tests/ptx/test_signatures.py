import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptxwheel.errors import BundleError
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.signatures import Parameter, signatures
from ptxwheel.ptx.tokens import PtxSyntaxError
from tests.support.strategies import seeded

SCALARS = {
    ".u8": ("integer", ctypes.c_uint8),
    ".s16": ("integer", ctypes.c_int16),
    ".b32": ("integer", ctypes.c_uint32),
    ".u64": ("integer", ctypes.c_uint64),
    ".u64 .ptr .global .align 16": ("integer", ctypes.c_uint64),
    ".u64 .ptr .align 1": ("integer", ctypes.c_uint64),
    ".f32": ("float", ctypes.c_float),
    ".f64": ("float", ctypes.c_double),
}
UNITS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}


def parse_signatures(text):
    return signatures(PtxModule(text))


def scalar(spelling):
    return f".param {spelling} NAME", *SCALARS[spelling]


def struct(alignment, count):
    return f".param .align {alignment} .b8 NAME[{alignment * count}]", "struct", UNITS[alignment] * count


parameters = st.builds(scalar, st.sampled_from(list(SCALARS))) | st.builds(
    struct, st.sampled_from(list(UNITS)), st.integers(1, 40)
)
gaps = st.sampled_from([" ", "\n\t", "  ", " // a, (b) .entry no()\n", " /* .param .u8 x, */ "])


@seeded
@given(st.lists(parameters, max_size=12), gaps)
def test_parameters_are_laid_out_as_c_lays_out_a_struct(declared, gap):
    text = f",{gap}".join(form.replace("NAME", f"k_param_{i}") for i, (form, _, _) in enumerate(declared))
    fields = [(f"f{i}", ctype) for i, (_, _, ctype) in enumerate(declared)]
    layout = type("Layout", (ctypes.Structure,), {"_fields_": fields})
    expected = tuple(
        Parameter(kind, ctypes.sizeof(ctype), ctypes.alignment(ctype), getattr(layout, f"f{i}").offset)
        for i, (_, kind, ctype) in enumerate(declared)
    )
    ptx = f".func helper(.param .b32 x) {{ ret; }}\n.visible .entry k({gap}{text}{gap}){gap}{{ ret; }}"
    assert parse_signatures(ptx) == {"k": expected}


@seeded
@given(
    st.lists(st.sampled_from([".param", ".align", ".b8", ".u64", ".ptr", "0", "8", "x", "[", "]", ",", "/*"]))
)
def test_scrambled_parameters_parse_or_raise_our_error(words):
    try:
        (found,) = parse_signatures(f".entry k({' '.join(words)}) {{}}").values()
    except PtxSyntaxError as error:
        assert error.line == 1
    except BundleError as error:
        assert "Kernel k has a parameter" in str(error)
    else:
        assert len(found) == words.count(".param")


def test_a_parameter_that_cannot_be_passed_is_named():
    with pytest.raises(BundleError, match="texref"):
        parse_signatures(".entry k(.param .texref t) {}")
