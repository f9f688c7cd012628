"""The decoder takes PTX however it is laid out, and refuses the rest by name and line."""

import random
import re
import time

import numpy as np
import pytest

from ptxwheel import AssemblyError, Error, UnsupportedError, load_ptx
from ptxwheel.ptx.operands import parse_operand
from tests.support.cpu_programs import HOPPER, compile_cuda, kernel_of, ptx_of

PROGRAM = ptx_of(
    """mov.u32 %r1, 0; mov.u32 %r2, 3;
    { .reg .b32 %r2; mov.u32 %r2, 0; L: add.u32 %r2, %r2, 1; add.u32 %r1, %r1, 010;
      setp.lt.u32 %p0, %r2, 2; @%p0 bra L; }
    { bra L; add.u32 %r1, %r1, 1000; L: .pragma "nounroll;//"; mul.lo.u32 %r1, %r1, %r2; }
    { .reg .v2 .u32 pair; ld.global.v2.u32 pair, [numbers + 8]; add.u32 %r1, %r1, pair.y; }
    { .param .b32 x; .param .b32 y; st.param.b32 [x + 0], %r1;
      call.uni (y), next, (x); ld.param.b32 %r1, [y]; }
    and.b32 %r3, %t, 1; T: .branchtargets A, B; brx.idx %r3, T;
    A: add.u32 %r1, %r1, (1 << 4) + 0b11 * -2; B: mad.wide.u32 %d0, %t, 4, %out; st.u32 [%d0], %r1;""",
    before=""".global .align 8 .u32 numbers[2][2] = {{1}, {3, 0x64U}};
    .func (.reg .b32 result) next(.reg .b32 given) { add.u32 result, given, WARP_SZ; ret; }""",
)


@pytest.mark.parametrize("seed", range(30))
def test_spacing_and_comments_change_nothing(seed):
    choose = random.Random(seed).choice
    gaps = ["", " ", "\t", "\n", "\r\n", " /* } ; \n */ ", ' // "; {\n']
    header, _, rest = PROGRAM.partition(".extern")
    rest = re.sub(
        r'"[^"]*"|[,;{}]|(?<=\[)',
        lambda m: m[0] if m[0][:1] == '"' else choose(gaps[:3]) + m[0] + choose(gaps),
        rest,
    )
    out = np.zeros(2, np.uint32)
    load_ptx(f"// first\n{header}.extern{rest}", device="cpu").function("k")(out, grid=1, block=2)
    assert out.tolist() == [190, 180]


@pytest.mark.parametrize("seed", range(8))
def test_damaged_text_loads_or_is_refused(seed):
    chance = random.Random(seed)
    texts = (
        PROGRAM,
        compile_cuda("hopper_attention.cu", "90a", "-DPRODUCER=1")[:9000].rpartition(";")[0] + ";}",
    )
    refused = 0
    for _ in range(150):
        tokens = re.findall(r"[\w%$]+|\s+|.", chance.choices(texts, (5, 1))[0])
        for _ in range(chance.randint(1, 3)):
            tokens[chance.randrange(len(tokens))] = chance.choice(
                ["", "99999999999", "é", "-", *chance.sample(tokens, 5)]
            )
        try:
            HOPPER.load("".join(tokens).encode())
        except Error:
            refused += 1
    assert 30 < refused < 150


@pytest.mark.parametrize("piece", ["{", "(", "/*", '"', ".a", "a:", "[", " ", ".reg ", "a,"])
def test_long_runs_of_one_token_take_no_long_time(piece):
    started = time.process_time()
    with pytest.raises(Error):
        HOPPER.load(ptx_of(f"nonsense; {piece * 100_000} x;").encode())
    assert time.process_time() - started < 20, "it takes hours if it is quadratic"


@pytest.mark.parametrize("seed", range(5))
def test_integers_in_every_base(seed):
    value = random.Random(seed).getrandbits(63)
    spellings = (
        f"{value}",
        f"0x{value:X}",
        f"0{value:o}",
        f"0b{value:b}U",
        f"-(-{value})",
        f"{value // 7} * 7 + {value % 7}",
    )
    assert {parse_operand(each) for each in spellings} == {value}


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];", UnsupportedError, "`tex.1d.v4.f32.s32`"),
        ("tcgen05.shift.cta_group::1.down [0];", UnsupportedError, "`tcgen05.shift.cta_group::1.down`"),
        ("bra END; frobnicate.u32 %r0; END:", UnsupportedError, "`frobnicate.u32`"),
        ("add.fast.u32 %r0, %r1, %r2;", UnsupportedError, "the modifier .fast in `add.fast.u32`"),
        ("cvt.rn.satfinite.e2m1x2.f32 %h0, %r0, %r1;", UnsupportedError, "e2m1x2"),
        ("mov.u32 %r0, %pm0;", UnsupportedError, "%pm0"),
        ("call elsewhere;", UnsupportedError, "the external function elsewhere"),
        ("add.u32 %r0, %r1;", AssemblyError, "too few operands"),
        ("add.u32 %r0, %r1, %r2, %r3;", AssemblyError, "too many operands"),
        ("add.u64 %d0, %r1, %d2;", AssemblyError, "32 bits where 64 are needed"),
        ("mov.u32 %r200, 1;", AssemblyError, "%r200 is not a declared register"),
        ("bra NOWHERE;", AssemblyError, "`NOWHERE` is not declared"),
        ("mov.u32 %r0, 1 / 0;", AssemblyError, "is not an integer"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(statement, kind, words):
    with pytest.raises(kind, match=f"PTX line 8: .*{re.escape(words)}"):
        kernel_of(f"/* two\nlines */\n{statement}", before=".extern .func elsewhere();")
