"""Integer instructions against Python's integers, on seeded random values and the edges of each type."""

import numpy as np
import pytest

from tests.support.cpu_programs import apply

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits}")
    for letter, kind in (("u", "uint"), ("s", "int"))
    for bits in (16, 32, 64)
}
COUNT = 700  # not a whole number of warps


def values(dtype, seed):
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    edges = np.array([0, 1, 2, limits.max, limits.min, limits.max - 1, limits.min or limits.max // 2], dtype)
    wide = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    small = wide >> random.integers(limits.bits, size=COUNT).astype(dtype)
    return np.choose(
        random.integers(4, size=COUNT),
        [wide, small, random.choice(edges, COUNT), ~random.choice(edges, COUNT)],
    )


def counts(seed, most=70):
    return np.random.default_rng(seed).integers(most, size=COUNT, dtype=np.uint32)


def assert_gives(instruction, dtype, function, *arrays):
    bits = 8 * np.dtype(dtype).itemsize
    rows = list(zip(*(each.tolist() for each in arrays), strict=True))
    results = apply(instruction, f"uint{bits}", *arrays).tolist()
    wrong = [
        (row, got) for row, got in zip(rows, results, strict=True) if got != int(function(*row)) % 2**bits
    ]
    assert not wrong, wrong[:3]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def clamp(value, dtype):
    return min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(name):
    dtype, bits = TYPES[name], int(name[1:])
    a, b, c = (values(dtype, seed) for seed in range(3))
    for opcode, function in {
        "add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits, "min": min, "max": max,
    }.items():  # fmt: skip
        assert_gives(f"{opcode}.{name} $0, $1, $2", dtype, function, a, b)
    divisors = np.where(b == 0, dtype.type(3), b)
    assert_gives(f"div.{name} $0, $1, $2", dtype, quotient, a, divisors)
    assert_gives(f"rem.{name} $0, $1, $2", dtype, lambda a, b: a - quotient(a, b) * b, a, divisors)
    assert_gives(f"mad.lo.{name} $0, $1, $2, $3", dtype, lambda a, b, c: a * b + c, a, b, c)
    assert_gives(f"mad.hi.{name} $0, $1, $2, $3", dtype, lambda a, b, c: (a * b >> bits) + c, a, b, c)
    assert_gives(f"sad.{name} $0, $1, $2, $3", dtype, lambda a, b, c: abs(a - b) + c, a, b, c)
    assert_gives(f"shr.{name} $0, $1, $2", dtype, lambda a, n: a >> n, a, counts(3))
    if bits < 64:
        wide = TYPES[f"{name[0]}{2 * bits}"]
        assert_gives(f"mul.wide.{name} $0, $1, $2", wide, lambda a, b: a * b, a, b)
        assert_gives(
            f"mad.wide.{name} $0, $1, $2, $3", wide, lambda a, b, c: a * b + c, a, b, values(wide, 4)
        )
    if name[0] == "s":
        assert_gives(f"abs.{name} $0, $1", dtype, abs, a)
        assert_gives(f"neg.{name} $0, $1", dtype, lambda a: -a, a)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons(name, relation):
    a, b = values(TYPES[name], 0), values(TYPES[name], 1)
    holds = getattr(int, f"__{relation}__")
    both = f"setp.{relation}.{name} %p0|%p1, $1, $2; selp.u32 $0, 1, 0, %p0; @%p1 add.u32 $0, $0, 2"
    assert_gives(both, np.uint32, lambda a, b: 1 if holds(a, b) else 2, a, b)
    joined = f"setp.eq.{name} %p0, $1, 0; set.{relation}.xor.u32.{name} $0, $1, $2, !%p0"
    assert_gives(joined, np.uint32, lambda a, b: -(holds(a, b) ^ (a != 0)), a, b)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_logic(bits):
    dtype = TYPES[f"u{bits}"]
    a, b = values(dtype, 0), values(dtype, 1)
    for opcode in ("and", "or", "xor"):
        assert_gives(f"{opcode}.b{bits} $0, $1, $2", dtype, getattr(int, f"__{opcode}__"), a, b)
    assert_gives(f"not.b{bits} $0, $1", dtype, lambda a: ~a, a)
    assert_gives(f"cnot.b{bits} $0, $1", dtype, lambda a: not a, a)
    assert_gives(f"shl.b{bits} $0, $1, $2", dtype, lambda a, n: a << n, a, counts(2))


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_fields(bits):
    unsigned, signed = TYPES[f"u{bits}"], TYPES[f"s{bits}"]
    a, b, negative, start, length = (
        values(unsigned, 0),
        values(unsigned, 1),
        values(signed, 2),
        counts(3),
        counts(4),
    )

    def signed_field(a, start, length):
        field = a >> start & (1 << length) - 1
        return field - (field >> length - 1 << length) if length else 0

    def inserted(a, b, start, length):
        mask = (1 << length) - 1 << start
        return b & ~mask | a << start & mask

    assert_gives(
        f"bfe.u{bits} $0, $1, $2, $3", unsigned, lambda a, s, n: a >> s & (1 << n) - 1, a, start, length
    )
    assert_gives(f"bfe.s{bits} $0, $1, $2, $3", signed, signed_field, negative, start, length)
    assert_gives(f"bfi.b{bits} $0, $1, $2, $3, $4", unsigned, inserted, a, b, start, length)
    assert_gives(f"brev.b{bits} $0, $1", unsigned, lambda a: int(f"{a:0{bits}b}"[::-1], 2), a)
    assert_gives(f"popc.b{bits} $0, $1", np.uint32, int.bit_count, a)
    assert_gives(f"clz.b{bits} $0, $1", np.uint32, lambda a: bits - a.bit_length(), a)
    assert_gives(f"bfind.s{bits} $0, $1", np.uint32, lambda a: max(a, ~a).bit_length() - 1, negative)
    assert_gives(f"bfind.shiftamt.u{bits} $0, $1", np.uint32, lambda a: bits - a.bit_length() if a else -1, a)


def parts(word, bits, signed):
    return np.array([word % 2**32], np.uint32).view(f"{'int' if signed else 'uint'}{bits}").tolist()


def joined(elements, bits):
    return sum(int(each) % 2**bits << bits * place for place, each in enumerate(elements))


def permuted(a, b, selectors):
    pool = parts(a, 8, True) + parts(b, 8, True)
    nibbles = [selectors >> shift & 15 for shift in (0, 4, 8, 12)]
    return joined([pool[n & 7] >> 7 if n & 8 else pool[n & 7] for n in nibbles], 8)


def each(function, bits, signed):
    return lambda a, b, _=0: joined(map(function, parts(a, bits, signed), parts(b, bits, signed)), bits)


@pytest.mark.parametrize(
    ("instruction", "function"),
    [
        ("lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) ^ 0xAA", lambda a, b, c: a & b ^ c),
        ("prmt.b32 $0, $1, $2, $3", permuted),
        ("prmt.b32.f4e $0, $1, $2, $3", lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)),
        ("shf.l.wrap.b32 $0, $1, $2, $3", lambda a, b, c: (b << 32 | a) << (c & 31) >> 32),
        ("shf.r.clamp.b32 $0, $1, $2, $3", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("bmsk.wrap.b32 $0, $1, $2", lambda a, b, _: (1 << (b & 31)) - 1 << (a & 31)),
        ("szext.wrap.u32 $0, $1, $2", lambda a, b, _: a % 2 ** (b & 31)),
        ("mad24.lo.u32 $0, $1, $2, $3", lambda a, b, c: a % 2**24 * (b % 2**24) + c),
        ("mul24.hi.u32 $0, $1, $2", lambda a, b, _: a % 2**24 * (b % 2**24) >> 16),
        (
            "dp4a.s32.u32 $0, $1, $2, $3",
            lambda a, b, c: c + int(np.dot(parts(a, 8, True), parts(b, 8, False))),
        ),
        (
            "dp2a.hi.u32.s32 $0, $1, $2, $3",
            lambda a, b, c: c + int(np.dot(parts(a, 16, False), parts(b, 8, True)[2:])),
        ),
        ("add.sat.s32 $0, $1, $2", each(lambda a, b: clamp(a + b, np.int32), 32, True)),
        ("add.s16x2 $0, $1, $2", each(int.__add__, 16, True)),
        ("max.relu.s16x2 $0, $1, $2", each(lambda a, b: max(a, b, 0), 16, True)),
        ("vsub4.s32.s32.s32.sat $0, $1, $2, $3", each(lambda a, b: clamp(a - b, np.int8), 8, True)),
        ("vset4.u32.u32.ne $0, $1, $2, $3", each(int.__ne__, 8, False)),
        ("slct.b32.s32 $0, $1, $2, $3", lambda a, b, c: a if c < 2**31 else b),
        ("add.cc.u32 $0, $1, $2; addc.u32 $0, $3, 0", lambda a, b, c: c + (a + b >> 32)),
        ("sub.cc.u32 $0, $1, $2; subc.u32 $0, $3, 0", lambda a, b, c: c - (a < b)),
        ("mad.lo.cc.u32 $0, $1, $2, $3; madc.hi.u32 $0, $1, $2, 0", lambda a, b, c: a * b + c >> 32),
        ("mov.b32 {%h0, %h1}, $1; mov.b32 $0, {%h1, %h0}", lambda a, *_: a >> 16 | a << 16),
        (
            "cvt.pack.sat.s8.s32.b32 $0, $1, $2, $3",
            lambda a, b, c: c << 16 | joined([clamp(parts(x, 32, True)[0], np.int8) for x in (b, a)], 8),
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_instructions_on_words(instruction, function):
    assert_gives(instruction, np.uint32, function, *(values(np.dtype(np.uint32), seed) for seed in range(3)))


@pytest.mark.parametrize("source", [*TYPES, "u8", "s8"])
def test_conversions_between_integers(source):
    every = TYPES | {"u8": np.dtype(np.uint8), "s8": np.dtype(np.int8)}
    for name, dtype in every.items():
        given = values(every[source], 0)
        assert_gives(f"cvt.{name}.{source} $0, $1", dtype, lambda a: a, given)
        assert_gives(f"cvt.sat.{name}.{source} $0, $1", dtype, lambda a, dtype=dtype: clamp(a, dtype), given)
