"""The self-test's numbers and checks, in this process."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import load_kernel
from ptxwheel.selftest import FAMILIES, formats, reference
from ptxwheel.selftest.checks import Trial, checks_of
from tests.attention import reference as tests_reference

NUMPY_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("dtype", formats.TYPES)
def test_rounding_and_encoding_agree_with_numpy(dtype):
    generator = np.random.default_rng(0)
    spread = generator.standard_normal(5000) * 2.0 ** generator.integers(-30, 12, 5000)
    ties = 1 + np.arange(64) * 2.0**-11
    values = np.float32([*spread, *ties, *(1 + 8 * (ties - 1)), 0, np.inf, -np.inf])
    expected, values = values.astype(NUMPY_TYPES[dtype]), values.astype(np.float64)
    np.testing.assert_array_equal(formats.rounded(values, dtype), expected.astype(np.float64))
    assert formats.encode(values, dtype) == expected.tobytes()
    np.testing.assert_array_equal(formats.decode(expected.tobytes(), dtype), expected.astype(np.float64))
    assert np.isnan(formats.decode(formats.encode(np.full(1, np.nan), dtype), dtype))


@pytest.fixture
def call():
    """The result by the test suite's own reference, then the arguments. The first two rows see nothing."""
    q, k, v = Trial(None, "bfloat16").tensors(9, 7, 64)
    out, lse = tests_reference.reference(q, k, v, causal=True)
    return formats.rounded(out, "bfloat16"), lse, q, k, v, np.where(np.tri(9, 7, -2), 0, -np.inf), "bfloat16"


def test_a_rounded_exact_result_is_right(call):
    assert 0 < reference.judge_attention(*call) < 0.5


@pytest.mark.parametrize(
    ("which", "place", "change"),
    [(0, (1, 5, 1, 3), 0.08), (0, (1, 5, 1, 3), np.nan), (0, (0, 1, 0, 0), 1e-30), (1, (1, 0, 4), 1e-3)],
    ids=["one value", "NaN", "a row that sees nothing", "log-sum-exp"],
)
def test_the_rule_finds_one_wrong_value(call, which, place, change):
    call[which][place] += change
    with pytest.raises(reference.WrongResultError, match=r"^1 of \d+ values") as raised:
        reference.judge_attention(*call)
    assert str(list(place)) in str(raised.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_check_passes_on_the_cpu_device(family):
    kernel = load_kernel("fattn", device="cpu", arch="7.0" if family == "simt" else "9.0")
    for number, check in enumerate(checks_of(family)):
        dtype = formats.TYPES[number % 2]
        kernel.override(family=check.family)
        assert check.suits(kernel, dtype)
        assert 0 < check.run(Trial(kernel, dtype)) <= 1
        if check.family:
            assert {plan.tile.family for plan in kernel.plans} == {family}
        if family == "merge":
            assert [f"{plan.schedule.splits} splits" for plan in kernel.plans] == [check.name]
