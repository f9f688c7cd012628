"""The SPIR-V parser, on modules that are assembled by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptxwheel.errors import ArgumentError, BundleError
from ptxwheel.spirv import SpirvModule
from tests.support.shaders import assembled
from tests.support.strategies import seeded

INT, BOOL, HALF = 5, 10, 11
A, B, LENGTH, VARIABLE = 20, 21, 30, 42
CONSTANTS = [
    (20, BOOL), (22, HALF, 16),
    (5, A, "A"), (71, A, 1, 0), (50, INT, A, 1), (71, B, 1, 7), (50, INT, B, -1),
]  # fmt: skip


def with_array(*length, element=HALF, **options):
    """A workgroup array whose length has the id LENGTH."""
    array = (28, 40, element, LENGTH), (32, 41, 4, 40), (59, 41, VARIABLE, 4)
    return assembled(*CONSTANTS, *length, *array, **{"interface": [VARIABLE], **options})


@pytest.mark.parametrize(
    ("opcode", "a", "b", "length"),
    [
        (128, -2, 9, 7), (130, 2, -9, 11), (132, 65537, 65537, 131073),  # add, subtract, multiply
        (134, -2, 1 << 30, 3), (135, -7, -2, 3), (137, -1, 10, 5), (138, 7, -4, 3), (139, -7, 4, 1),  # divide
        (194, -1, 28, 15), (195, 40, 2, 10), (196, 3, 2, 12), (197, 5, 3, 7), (198, 5, 3, 6), (199, 6, 3, 2),
    ],
)  # fmt: skip
def test_arithmetic_on_constants(opcode, a, b, length):
    module = SpirvModule(with_array((52, INT, LENGTH, opcode, A, B)))
    assert module.workgroup_bytes({"A": a, "constant_7": b}) == 2 * length


@pytest.mark.parametrize(("opcode", "length"), [(177, 100), (176, 200), (173, 200), (172, 100), (170, 200)])
def test_signed_and_unsigned_comparisons_of_minus_one_with_one(opcode, length):
    choices = (43, INT, 22, 100), (43, INT, 23, 200)
    module = with_array(*choices, (52, BOOL, 24, opcode, B, A), (52, INT, LENGTH, 169, 24, 22, 23))
    assert SpirvModule(module).workgroup_bytes() == 2 * length


@pytest.mark.parametrize(("b", "problem"), [(0, "divides by zero"), (9, "0 elements"), (-1, "-1 elements")])
def test_constants_that_give_no_length_are_refused(b, problem):
    with pytest.raises(ArgumentError, match=problem):
        SpirvModule(with_array((52, INT, LENGTH, 135, A, B))).workgroup_bytes({"constant_7": b})


def test_elements_are_padded_as_a_driver_may_pad_them():
    vector, struct = (23, 12, INT, 3), (30, 13, HALF, 12, HALF)
    assert SpirvModule(with_array(vector, (43, INT, LENGTH, 10), element=12)).workgroup_bytes() == 160
    assert SpirvModule(with_array(vector, struct, (43, INT, LENGTH, 10), element=13)).workgroup_bytes() == 320


@pytest.mark.parametrize(("version", "size"), [((1, 3), 20), ((1, 4), 0)])
def test_before_1_4_an_entry_point_does_not_list_its_variables(version, size):
    module = SpirvModule(with_array((43, INT, LENGTH, 10), interface=[], version=version))
    assert (module.version, module.workgroup_bytes(entry="main")) == (version, size)


@pytest.mark.parametrize(("opcode", "workgroup"), [(44, (16, 16, 16)), (51, None)])
def test_the_built_in_workgroup_size_overrides_the_mode(opcode, workgroup):
    built_in = (23, 12, INT, 3), (43, INT, 22, 16), (opcode, 12, 23, 22, 22, 22), (71, 23, 11, 25)
    assert SpirvModule(assembled()).entry_points[0].workgroup == (8, 4, 2)
    assert SpirvModule(assembled(*built_in)).entry_points[0].workgroup == workgroup


def test_a_buffer_reference_of_glsl_has_its_elements_type():
    reference = (22, HALF, 16), (29, 12, HALF), (5, 13, "Halves"), (30, 13, 12), (32, 14, 5349, 13)
    block = (6, 15, 0, "x"), (72, 15, 0, 35, 16), (30, 15, 14), (32, 16, 9, 15), (59, 16, VARIABLE, 9)
    (entry,) = SpirvModule(assembled(*reference, *block, interface=[VARIABLE])).entry_points
    assert entry.push_constants == (("integer", 8, 8, 16, "x", "Halves*", "float16", (), ()),)


@seeded
@given(st.data())
def test_damage_gives_our_errors_and_no_other(data):
    code = bytearray(with_array((52, INT, LENGTH, 130, A, B)))
    for _ in range(3):
        code[data.draw(st.integers(0, len(code) // 2 - 1)) * 2] = data.draw(st.integers(0, 80))
    try:
        assert SpirvModule(bytes(code)).workgroup_bytes() >= 0
    except (ArgumentError, BundleError) as error:
        assert str(error).endswith(".")
