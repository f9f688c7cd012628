"""Floating-point instructions against NumPy and exact fractions, on seeded random bits and edge values."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.support.cpu_programs import apply

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
BYTES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
MODES = ("rn", "rz", "rm", "rp")
COUNT = 600


def bits_of(array):
    return array.view(f"uint{8 * array.itemsize}")


def values(dtype, seed, finite=False):
    random, limits, size = np.random.default_rng(seed), ml_dtypes.finfo(dtype), np.dtype(dtype).itemsize
    edges = np.array(
        [0, 1, 0.5, 1.5, 2.5, limits.max, limits.tiny, limits.smallest_subnormal, np.inf, np.nan], dtype
    )
    pool = [
        np.frombuffer(random.bytes(COUNT * size), dtype),
        random.standard_normal(COUNT).astype(dtype),
        (random.standard_normal(COUNT) * 2.0 ** random.integers(-12, 13, COUNT)).astype(dtype),
        random.choice(np.concatenate([edges, -edges]), COUNT),
    ]
    chosen = np.stack(pool)[random.integers(4, size=COUNT), np.arange(COUNT)]
    return np.where(np.isfinite(chosen), chosen, dtype(3)) if finite else chosen


def assert_same(actual, expected, *arrays):
    wrong = np.flatnonzero((bits_of(actual) != bits_of(expected)) & ~(np.isnan(actual) & np.isnan(expected)))[
        :3
    ]
    assert not wrong.size, ([each[wrong] for each in arrays], actual[wrong], expected[wrong])


def rounded(exact, dtype, mode):
    """A fraction, rounded once."""
    limits, size = ml_dtypes.finfo(dtype), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent = max(exponent - (Fraction(2) ** exponent > size), limits.minexp)
    unit = Fraction(2) ** (exponent - limits.nmant)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / unit) * unit
    if abs(result) > Fraction(float(limits.max)):
        outwards = mode in ("rn", "rp" if exact > 0 else "rm")
        return (math.inf if outwards else float(limits.max)) * (1 if exact > 0 else -1)
    return float(result)


def assert_rounds(instruction, dtype, mode, function, *arrays):
    rows = zip(
        *(each.astype(np.float64 if each.dtype.kind in "fV" else each.dtype).tolist() for each in arrays),
        strict=True,
    )
    expected = np.array([rounded(function(*map(Fraction, row)), dtype, mode) for row in rows]).astype(dtype)
    # Fractions have no negative zero, which has a test of its own.
    assert_same(apply(instruction, dtype, *arrays) + dtype(0), expected + dtype(0), *arrays)


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic_is_numpys(name):
    dtype = TYPES[name]
    a, b = values(dtype, 0), values(dtype, 1)
    binary = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    if name in ("f32", "f64"):
        binary |= {"div.rn": np.divide, "copysign": lambda a, b: np.copysign(b, a)}
        assert_same(apply(f"sqrt.rn.{name} $0, $1", dtype, a), np.sqrt(a), a)
        assert_same(apply(f"rcp.rn.{name} $0, $1", dtype, a), 1 / a, a)
    for opcode, function in binary.items():
        assert_same(apply(f"{opcode}.{name} $0, $1, $2", dtype, a, b), function(a, b), a, b)
    assert_same(apply(f"neg.{name} $0, $1", dtype, a), -a, a)
    assert_same(apply(f"abs.{name} $0, $1", dtype, a), abs(a), a)
    wide = a.astype(np.float64) + 0, b.astype(np.float64) + 0  # which also quietens a NaN
    for opcode, function in {"min": np.fmin, "max": np.fmax, "max.NaN": np.maximum}.items():
        assert_same(
            apply(f"{opcode}.{name} $0, $1, $2", dtype, a, b) + dtype(0), function(*wide).astype(dtype), a, b
        )


@pytest.mark.parametrize(
    ("name", "mode"), [("f16", "rn"), ("bf16", "rn"), *((n, m) for n in ("f32", "f64") for m in MODES)]
)
def test_rounding_modes(name, mode):
    dtype = TYPES[name]
    a, b, c = (values(dtype, seed, finite=True) for seed in range(3))
    assert_rounds(f"fma.{mode}.{name} $0, $1, $2, $3", dtype, mode, lambda a, b, c: a * b + c, a, b, c)
    assert_rounds(f"sub.{mode}.{name} $0, $1, $2", dtype, mode, lambda a, b: a - b, a, b)
    assert_rounds(f"mul.{mode}.{name} $0, $1, $2", dtype, mode, lambda a, b: a * b, a, b)
    if name in ("f32", "f64"):
        assert_rounds(
            f"div.{mode}.{name} $0, $1, $2", dtype, mode, lambda a, b: a / b, a, np.where(b == 0, dtype(7), b)
        )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_pairs_are_two_of_one(name):
    dtype = TYPES[name]
    arrays = [values(dtype, seed) for seed in range(3)]
    for opcode in (
        "fma.rn.{} $0, $1, $2, $3",
        "fma.rn.relu.{} $0, $1, $2, $3",
        "min.{} $0, $1, $2",
        "neg.{} $0, $1",
    ):
        pairs = apply(opcode.format(f"{name}x2"), np.uint32, *(each.view(np.uint32) for each in arrays))
        assert_same(pairs.view(dtype), apply(opcode.format(name), dtype, *arrays), *arrays)


@pytest.mark.parametrize("flushing", ["", ".ftz"])
@pytest.mark.parametrize("mode", MODES)
def test_pairs_of_f32_are_two_of_one(mode, flushing):
    arrays = [values(np.float32, seed) for seed in range(3)]
    for opcode in ("add.{} $0, $1, $2", "sub.{} $0, $1, $2", "mul.{} $0, $1, $2", "fma.{} $0, $1, $2, $3"):
        single = opcode.format(f"{mode}{flushing}.f32")
        pairs = apply(single.replace("f32", "f32x2"), np.uint64, *(each.view(np.uint64) for each in arrays))
        assert np.array_equal(pairs.view(np.uint32), apply(single, np.uint32, *arrays))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_mixed_precision(name, mode):
    a, b = (values(TYPES[name], seed, finite=True) for seed in range(2))
    c, types = values(np.float32, 2, finite=True), f"{mode}.f32.{name}"
    assert_rounds(f"fma.{types} $0, $1, $2, $3", np.float32, mode, lambda a, b, c: a * b + c, a, b, c)
    assert_rounds(f"sub.{types} $0, $1, $2", np.float32, mode, lambda a, c: a - c, a, c)


def test_extremes_of_three_and_of_a_warp():
    three = np.stack([values(np.float32, seed)[:576] for seed in range(3)]) + np.float32(0)
    for opcode, function in {"min": np.fmin, "max": np.fmax, "max.NaN": np.maximum}.items():
        for modifier, given in ("", three), (".abs", abs(three)):
            found = apply(f"{opcode}{modifier}.f32 $0, $1, $2, $3", np.float32, *three)
            assert_same(found, function.reduce(given), *three)
            found = apply(f"redux.sync.{opcode}{modifier}.f32 $0, $1, -1", np.float32, three[0])
            assert_same(found, function.reduce(given[0].reshape(-1, 32), 1).repeat(32), three[0])


@pytest.mark.parametrize(
    ("instruction", "given", "expected"),
    [
        ("add.rm.f32 $0, $1, $2", (1, -1), -0.0),
        ("add.rp.f32 $0, $1, $2", (1, -1), 0.0),
        ("min.f32 $0, $1, $2", (0.0, -0.0), -0.0),
        ("max.f32 $0, $1, $2", (-0.0, 0.0), 0.0),
        ("max.xorsign.abs.f32 $0, $1, $2", (-3, -2), 3),
        ("mul.ftz.f32 $0, $1, $2", (-1e-40, 1e30), -0.0),
        ("mul.ftz.f32 $0, $1, $2", (1e-20, 1e-20), 0.0),
        ("add.sat.f32 $0, $1, $2", (0.75, 0.5), 1),
        ("add.sat.f32 $0, $1, $2", (np.nan, 0.5), 0),
        ("ex2.approx.ftz.f32 $0, $1", (-np.inf,), 0),
        ("ex2.approx.ftz.f32 $0, $1", (-127,), 0),
        ("ex2.approx.f32 $0, $1", (-127,), 2.0**-127),
        ("ex2.approx.f32 $0, $1", (0,), 1),
        ("ex2.approx.f32 $0, $1", (128,), np.inf),
        ("ex2.approx.ftz.f32 $0, $1", (np.nan,), np.nan),
        ("cvt.rna.tf32.f32 $0, $1", (1 + 2.0**-11,), 1 + 2.0**-10),
        ("add.f32 $0, $1, 1.5", (1,), 2.5),
        ("add.f32 $0, $1, 0d4000000000000000", (1,), 3),
    ],
)
def test_zeros_subnormals_and_other_edges(instruction, given, expected):
    assert_same(
        apply(instruction, np.float32, *(np.float32([each]) for each in given)), np.float32([expected])
    )


def test_a_nan_is_the_gpus_own():
    assert apply("mul.f32 $0, $1, 0f00000000", np.uint32, np.float32([np.inf])) == 0x7FFFFFFF
    assert apply("cvt.rn.f16.f32 $0, $1", np.uint16, np.float32([-np.nan])) == 0x7FFF


@pytest.mark.parametrize(
    ("opcode", "function"),
    [
        ("ex2", np.exp2),
        ("lg2", np.log2),
        ("sin", np.sin),
        ("cos", np.cos),
        ("tanh", np.tanh),
        ("rsqrt", lambda a: a**-0.5),
    ],
)
def test_approximations_are_within_two_last_places(opcode, function):
    a = np.random.default_rng(0).uniform(-100 if opcode == "ex2" else 0.01, 100, 5000).astype(np.float32)
    np.testing.assert_array_max_ulp(
        apply(f"{opcode}.approx.f32 $0, $1", np.float32, a), function(a.astype(float)).astype(np.float32), 2
    )


@pytest.mark.parametrize("name", TYPES)
def test_comparisons(name):
    a, b = values(TYPES[name], 0), values(TYPES[name], 1)
    unordered = np.isnan(a) | np.isnan(b)
    ordered = {"eq": a == b, "ne": (a < b) | (a > b), "lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b}
    relations = ordered | {f"{each}u": holds | unordered for each, holds in ordered.items()}
    for relation, holds in (relations | {"nan": unordered, "num": ~unordered}).items():
        instruction = f"setp.{relation}.{name} %p0, $1, $2; selp.u32 $0, 1, 0, %p0"
        assert np.array_equal(apply(instruction, np.uint32, a, b), holds), relation


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TYPES)
def test_conversions_round_as_they_say(name, mode):
    dtype, random = TYPES[name], np.random.default_rng(0)
    for source in ("f32", "f64"):
        if np.dtype(TYPES[source]).itemsize > np.dtype(dtype).itemsize:
            assert_rounds(
                f"cvt.{mode}.{name}.{source} $0, $1", dtype, mode, lambda a: a, values(TYPES[source], 0, True)
            )
    for source, kind in {
        "s32": np.int32,
        "u32": np.uint32,
        "s64": np.int64,
        "u64": np.uint64,
        "s8": np.int8,
    }.items():
        limits = np.iinfo(kind)
        given = random.integers(limits.min, limits.max, 300, kind) >> random.integers(
            limits.bits, size=300
        ).astype(kind)
        assert_rounds(f"cvt.{mode}.{name}.{source} $0, $1", dtype, mode, lambda a: a, given)
        a = values(dtype, 1)
        a = a[~np.isnan(a)]
        whole = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}[mode](a.astype(np.float64))
        expected = [min(max(int(each), limits.min), limits.max) for each in whole.clip(-1e30, 1e30)]
        assert apply(f"cvt.{mode}i.{source}.{name} $0, $1", kind, a).tolist() == expected
    assert_same(apply(f"cvt.{mode}i.{name}.{name} $0, $1", dtype, a), whole.astype(dtype), a)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_16_bit_value_and_every_tie(name):
    dtype = TYPES[name]
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    exact = every.astype(np.float32)
    assert_same(apply(f"cvt.f32.{name} $0, $1", np.float32, every), exact)
    ties = exact[:-2] / 2 + exact[1:-1] / 2
    given = np.concatenate([exact, ties, np.nextafter(ties, np.float32(np.inf)), np.float32([65519, 65520])])
    assert_same(apply(f"cvt.rn.{name}.f32 $0, $1", dtype, given), given.astype(dtype), given)
    pairs = apply(f"cvt.rn.{name}x2.f32 $0, $2, $1", np.uint32, given[::2], given[1::2])
    assert_same(pairs.view(dtype), given.astype(dtype), given)


@pytest.mark.parametrize("name", BYTES)
def test_8_bit_floats(name):
    dtype, every = BYTES[name], np.arange(256, dtype=np.uint8)
    widened = apply(f"cvt.rn.f16x2.{name}x2 $0, $1", np.uint32, every.view(np.uint16)).view(np.float16)
    assert_same(widened, every.view(dtype).astype(np.float16))
    halves, largest = np.arange(2**16, dtype=np.uint16).view(np.float16), float(ml_dtypes.finfo(dtype).max)
    given = halves.astype(np.float32)
    expected = given.clip(-largest, largest).astype(dtype)
    assert_same(
        apply(f"cvt.rn.satfinite.{name}x2.f32 $0, $2, $1", np.uint16, given[::2], given[1::2]).view(dtype),
        expected,
        given,
    )
    assert_same(
        apply(f"cvt.rn.satfinite.{name}x2.f16x2 $0, $1", np.uint16, halves.view(np.uint32)).view(dtype),
        expected,
        given,
    )
