"""The self-test's numbers and checks, in this process."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import load_kernel
from ptxwheel.fattn.check.formats import Format
from ptxwheel.selftest import families_for, quantised, reference
from ptxwheel.selftest.checks import checks_of
from ptxwheel.selftest.trial import Trial
from ptxwheel.targets import Target
from tests.support import quantised_caches as caches
from tests.support import reference as tests_reference

NUMPY_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("dtype", reference.TYPES)
def test_rounding_and_encoding_agree_with_numpy(dtype):
    generator = np.random.default_rng(0)
    spread = generator.standard_normal(5000) * 2.0 ** generator.integers(-30, 12, 5000)
    ties = 1 + np.arange(64) * 2.0**-11
    values = np.float32([*spread, *ties, *(1 + 8 * (ties - 1)), 0, np.inf, -np.inf])
    expected, values = values.astype(NUMPY_TYPES[dtype]), values.astype(np.float64)
    np.testing.assert_array_equal(reference.rounded(values, dtype), expected.astype(np.float64))
    assert reference.encode(values, dtype) == expected.tobytes()
    np.testing.assert_array_equal(reference.decode(expected.tobytes(), dtype), expected.astype(np.float64))
    assert np.isnan(reference.decode(reference.encode(np.full(1, np.nan), dtype), dtype))


@pytest.fixture
def call():
    """The result by the test suite's own reference, then the arguments. The first two rows see nothing."""
    q, k, v = Trial(None, "bfloat16").tensors(9, 7, 64)
    out, lse = tests_reference.reference(q, k, v, causal=True)
    return (
        reference.rounded(out, "bfloat16"),
        lse,
        q,
        k,
        v,
        np.where(np.tri(9, 7, -2), 0, -np.inf),
        "bfloat16",
    )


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


@pytest.mark.parametrize("name", caches.FORMATS)
def test_dequantising_agrees_with_gguf_and_ml_dtypes(name):
    stored = np.random.default_rng(0).integers(256, size=(50, 2 * Format[name].block_bytes), dtype=np.uint8)
    theirs = caches.dequantise(stored.view(caches.FP8) if name == "fp8" else stored, name)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(quantised.dequantised(stored, Format[name]), theirs)


@pytest.mark.parametrize(
    ("family", "method", "which"), [("backward", "backward", 1), ("quantised", "__call__", 0)]
)
def test_a_wrong_result_fails_its_check(monkeypatch, family, method, which):
    kernel = load_kernel("fattn", device="cpu")
    right = getattr(type(kernel), method)

    def spoilt(*arguments, **options):
        results = right(*arguments, **options)
        results[which][1, 2, 0, 3] += 0.02
        return results

    monkeypatch.setattr(type(kernel), method, spoilt)
    with pytest.raises(reference.WrongResultError, match=r"^1 of \d+ values"):
        checks_of(family, Target(9, 0))[0].run(Trial(kernel, "float16"))


@pytest.mark.parametrize("family", families_for(Target(10, 0)))
def test_every_check_passes_on_the_cpu_device(family):
    for number, check in enumerate(checks_of(family, Target(10, 0))):
        arch = {"simt": "7.0", "tcgen05": "10.0"}.get(check.family, "9.0")
        kernel = load_kernel("fattn", device="cpu", arch=arch)
        dtype = reference.TYPES[number % 2]
        kernel.override(family=check.family)
        assert check.suits(kernel, dtype)
        assert 0 < check.run(Trial(kernel, dtype)) <= 1
        if check.family:
            assert {plan.tile.family for plan in kernel.plans} == {check.family}
        if "splits" in check.name:
            ((splits, cluster),) = [plan.splits for plan in kernel.plans]
            ending = {1: "", splits: " in one cluster"}.get(cluster, f" in clusters of {cluster}")
            assert check.name == f"{splits} splits{ending}"
