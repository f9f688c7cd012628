"""The code that JIT-time constants switch off never reaches an assembler, and all other code does."""

import itertools
import random
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptxwheel
from ptxwheel import load_kernel, load_ptx
from ptxwheel.bundle import Bundle, Constant
from ptxwheel.devices.programs import ModuleSource
from ptxwheel.ptx import cuts, dead_code
from ptxwheel.ptx.constants import put_constants
from ptxwheel.ptx.dead_code import without_dead_code
from ptxwheel.ptx.module import PtxModule
from tests.support import toys
from tests.support.cubins import machine_code
from tests.support.loading import load

SEEDS = 60


def program(code):
    """`code` may use `mark N;`, which sets a thread's word N. %r0 and %p0 differ between threads."""
    code = re.sub(r"mark (\d+);", lambda mark: f"st.volatile.global.u32 [%rd0+{4 * int(mark[1])}], 1;", code)
    return f""".version 7.0
.target sm_80
.address_size 64
.visible .entry put(.param .u64 out)
{{
    .reg .pred %p<999>; .reg .b16 %rs<999>; .reg .b32 %r<999>; .reg .b64 %rd<999>; .reg .f32 %f<9>;
    ld.param.u64 %rd0, [out];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd0, %r0, 2048, %rd0;
    setp.eq.u32 %p0, %r0, 0;
    {code}
    ret;
}}
"""


def marks_left(text):
    return {int(offset) // 4 for offset in re.findall(r"st.volatile.global.u32 \[%rd0\+(\d+)\]", text)}


def assembled(text):
    return machine_code(load_ptx(text, arch="8.0").cubin)


OFF = "mov.s32 %r1, 0;"
IF_ON = "setp.eq.s32 %p1, %r1, 0; @%p1 bra $L__BB0_9; mark 1;\n$L__BB0_9: mark 2;"


@pytest.mark.parametrize(
    ("code", "left"),
    [
        (f"{OFF} {IF_ON}", {2}),
        (f"mov.s32 %r1, 1; {IF_ON}", {1, 2}),
        (f"{OFF} setp.ne.s32 %p1, %r1, 0; @!%p1 bra A; mark 1; bra B; A: mark 2; B: mark 3;", {2, 3}),
        # One known operand can be enough.
        (f"{OFF} setp.eq.s32 %p2, %r1, 0; or.pred %p1, %p0, %p2; @%p1 bra A; mark 1; A: mark 2;", {2}),
        (f"and.b32 %r1, %r0, 0; {IF_ON}", {2}),
        # A write that is dead, or always overwritten, does not count.
        (f"{OFF} setp.eq.s32 %p2, %r1, 0; @%p2 bra A; mov.u32 %r1, %r0; A: {IF_ON}", {2}),
        (f"mov.u32 %r1, %r0; @%p0 bra A; mark 3; {OFF} bra B; A: {OFF} B: {IF_ON}", {2, 3}),
        # A jump table, and a declaration and an inner label in dead code.
        ("mov.s32 %r1, 1; T: .branchtargets A, B; brx.idx %r1, T; A: mark 1; ret; B: mark 2;", {2}),
        (
            f"{OFF} setp.eq.s32 %p1, %r1, 0; @%p1 bra A; "
            f".reg .b32 x; {{ W: mark 1; @%p0 bra W; }} A: mov.u32 x, 1;",
            set(),
        ),
    ],
)
def test_what_is_switched_off_goes(code, left):
    text = program(code)
    cut = without_dead_code(text)
    assert marks_left(cut) == left and cut.count("\n") == text.count("\n")
    assert assembled(cut).keys() == {"put"}


@pytest.mark.parametrize(
    "overwrite",
    [
        "@%p0 mov.u32 %r1, 1;",
        "@%p0 bra A; mov.u32 %r1, 1; A:",
        "A: add.s32 %r1, %r1, 1; setp.lt.s32 %p2, %r1, %r0; @%p2 bra A;",
        "ld.global.v2.u32 {%r2, %r1}, [%rd0];",
        "mov.b64 {%r2, %r1}, %rd0;",
        "ld.global.v2.b32 {%f1, %r1}, [%rd0];",
        "shfl.sync.up.b32 %r1|%p2, %r0, 1, 0, -1;",
        "{ .reg .b32 t; mov.u32 t, %r0; mov.u32 %r1, t; }",
        "{ @%p0 bra SKIP; mov.u32 %r1, 1; SKIP: }",
        "mov.u32 %r1, 1; { .reg .b32 %r1; mov.u32 %r1, 0; }",
        "mov.u32 %r1, 1; { @%p0 bra OUT; } mov.u32 %r1, 0; OUT:",
        "mov.u32 /* ; */ %r1, %r0;",
        "mov.u32 // %r2, 0;\n %r1, %r0;",
        "mov.u32 %r1, 1; // mov.u32 %r1, 0;\n",
        "mov.u32 %r1 , %r0;",
        ".loc 1 2 3 mov.u32 %r1, %r0;\n",
        "vadd.u32.u32.u32 %r1.h0, %r0, %r0, %r1;",
        "an.opcode.of.the.future %r2, %r1, [%rd0];",
        "call (%r1), elsewhere, (%r0);",
        "mov.u32 %r01, 1;",
        "mov .u32%r1, 1;",
        "ld.global.v2.u32{%r1, %r2}, [%rd0];",
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32{%r1, %r2}, {%r0}, {%r0}, {%r1, %r2};",
        "@!%p0/**/mov.u32 %r1, 1;",
        "@ ! %p0 mov.u32 %r1, 1;",
        'mov.u32 %r1, 0; .pragma "\\"; mov.u32 %r1, 1; //";\n',
        "{ T: .branchtargets IN, OUT; brx.idx %r0, T; IN: } mov.u32 %r1, 1; OUT:",
        "mov.u32 %r1, 1; { { @%p0 bra OUT; } { OUT: } } mov.u32 %r1, 0; OUT:",
        "mov.u32 %r2, 1; add.u32 %r1, %r2+1, -1;",
        "mov.u32 %r1, 010; sub.s32 %r1, %r1, 10;",
        "mov.u32 %r2, 0x7fffffff; add.sat.s32 %r1, %r2, 1; xor.b32 %r1, %r1, 0x80000000;",
        "mov.b32 %f1, 0; add.f32 %f1, %f1, 0f3F800000; mov.b32 %r1, %f1;",
    ],
)
def test_a_register_that_may_have_changed_decides_nothing(overwrite):
    assert marks_left(without_dead_code(program(f"{OFF} {overwrite} {IF_ON}"))) == {1, 2}


def test_a_register_parameter_is_not_known_from_its_one_write():
    code = f"setp.eq.s32 %p1, %r1, 0; @%p1 bra A; mark 1; A: {OFF}"
    text = program(code).replace(".visible .entry put(.param .u64 out)", ".func put(.reg .b32 %r1)")
    assert without_dead_code(text) == text


_REGISTERS = {"16": "%rs", "32": "%r", "64": "%rd"}


def _operations(choose):
    """Instructions on numbers at the edges of their types, as (type of the result, opcode, operands)."""
    for kind, bits in itertools.product("su", _REGISTERS):
        top = 1 << int(bits) - 1

        def number(top=top):
            return choose([0, 1, 2, 7, -1, -7, top - 1, 1 - top])

        for name in ("add", "sub", "mul.lo", "min", "max") * 2:
            yield kind + bits, f"{name}.{kind}{bits}", (number(), number())
        for name in ("div", "rem"):
            yield (
                kind + bits,
                f"{name}.{kind}{bits}",
                (choose([7, -7]) if name == "div" else 7, choose([2, 3])),
            )
        for name in ("and", "or", "xor"):
            yield kind + bits, f"{name}.b{bits}", (number(), number())
        for amount in (1, int(bits) - 1, int(bits), 200):
            yield kind + bits, f"shr.{kind}{bits}", (number(), amount)
            yield kind + bits, f"shl.b{bits}", (number(), amount)
        for opcode in (f"not.b{bits}", f"neg.s{bits}", f"abs.s{bits}"):
            yield kind + bits, opcode, (number(),)
        for source in ("s8", "u8", "s16", "u32", "s64"):
            yield kind + bits, f"cvt.{kind}{bits}.{source}", (choose([1, -1, -100, 100]),)


def decisions(but=()):
    """A kernel that branches on the result of each operation, and the same after the cut."""
    choose, steps = random.Random(0).choice, []
    for step, (type_name, opcode, operands) in enumerate(_operations(choose), 1):
        result, comparison = (
            f"{_REGISTERS[type_name[1:]]}{step}",
            choose(["eq", "ne", "lt", "le", "gt", "ge"]),
        )
        if not opcode.startswith(but):
            steps.append(
                f"{opcode} {result}, {', '.join(map(str, operands))};\n"
                f"setp.{comparison}.{type_name} %p{step}, {result}, {choose([0, 1, 3, -1, -4])};\n"
                f"@%p{step} bra $L__BB0_{step}; mark {step};\n$L__BB0_{step}:\n"
            )
    text = program("".join(steps))
    cut = without_dead_code(text)
    assert "@%p" not in cut and 50 < len(marks_left(cut)) < len(steps) - 50
    return text, cut


def test_the_assembler_keeps_the_same_stores_where_it_decides_the_branches_itself():
    text, cut = decisions(but=("div", "rem", "min.u64", "max.u64", "min.s64", "max.s64"))
    # On sm_80, a global store has 0x186 in bits 0 to 8, its predicate in 12 to 15 and its offset from 40 on.
    words = [word for (word,) in struct.iter_unpack("<Q8x", assembled(text)["put"]) if word & 0x1FF == 0x186]
    stores = {(word >> 40) // 4 for word in words}
    undecided = {(word >> 40) // 4 for word in words if word >> 12 & 0xF != 7}
    assert stores - undecided == marks_left(cut) - undecided and len(undecided) < 10


@pytest.fixture(scope="module")
def run():
    """Runs a program on the CPU device, and gives the marks that each of four threads has stored."""

    def run(text):
        out = np.zeros((4, 512), np.uint32)
        load_ptx(text, device="cpu").function("put")(out, grid=1, block=4)
        return out

    run(program(""))  # now, while the usual cache can supply the device's compiled core
    return run


@pytest.mark.parametrize(
    "code",
    [
        "mov.s32 %r1, 1; T: .branchtargets A, B; brx.idx %r1, T; A: mark 1; ret; B: mark 2;",
        f"{OFF} setp.eq.s32 %p1, %r1, 0; @%p1 bra A; mark 1; exit; A: mark 2;",
    ],
)
def test_live_code_does_not_fall_into_a_return_that_was_dead(run, code):
    assert np.flatnonzero(run(without_dead_code(program(code)))[0]).tolist() == [2]


def test_exactly_the_marks_that_are_left_are_stored(run):
    text, cut = decisions()
    assert set(np.flatnonzero(run(text)[0])) == marks_left(cut)


def random_flow(seed, starts_from_constants=False):
    """Writes, guarded writes, forward branches and loops, over a few registers of which most are known."""
    generator = random.Random(seed)
    choose, blocks = generator.choice, 24
    firsts = {n: f"PTXWHEEL_CONSTANT_C{n}" if starts_from_constants else choose("01") for n in (1, 2, 3)}
    lines = [f"mov.u32 %r{n}, {first}; setp.eq.u32 %p{n}, %r{n}, 0;" for n, first in firsts.items()]
    for block in range(blocks):
        lines.append(f"$L__BB0_{block}: mark {block};")
        for _ in range(choose([0, 1, 2])):
            to, a, b = choose("123"), choose("1231230"), choose("123")
            lines.append(
                choose(["", "", "", "", "", f"@%p{b} "])
                + choose(
                    [
                        f"mov.b64{{%r{to}, %r8}}, %rd{choose('12')};",
                        f"{{ .reg .b32 %r{a}; mov.u32 %r{a}, 1; mov.u32 %r{to}, %r{a}; }}",
                        f"mov.u32 %r{to}, {choose('012')};",
                        f"{choose(['add.s32', 'and.b32', 'mul.lo.s32'])} %r{to}, %r{a}, %r{b};",
                        f"selp.b32 %r{to}, %r{b}, 1, %p{a};",
                        f"setp.{choose(['eq', 'lt'])}.u32 %p{to}, %r{a}, 1;",
                        f"{choose(['and', 'or', 'xor'])}.pred %p{to}, %p{a}, %p{b};",
                    ]
                )
            )
            lines[-1] = lines[-1].removeprefix(f"@%p{b} ") if "{ .reg" in lines[-1] else lines[-1]
        if generator.random() < 0.1:
            lines.append(f"@%p{choose('123')} bra $L__BB0_{block + 1}; {choose(['ret', 'exit'])};")
        elif generator.random() < 0.1:
            lines.append(
                f"add.u32 %r9, %r9, 1; setp.lt.u32 %p9, %r9, 6; @%p9 bra $L__BB0_{choose(range(block + 1))};"
            )
        else:
            target = min(block + choose([1, 2, 3]), blocks)
            lines.append(f"@{choose(['', '!'])}%p{choose('1231230')} bra $L__BB0_{target};")
    start = "mov.u32 %r9, 0; mov.u64 %rd1, 1; cvt.u64.u32 %rd2, %r0;"
    gaps = ["", " ", "\n\t", "/* ; } */", ' // "{;\n']
    code = "\n".join([start, *lines, f"$L__BB0_{blocks}:"])
    return program(re.sub(r" (?=[%{])", lambda _: choose(gaps), code).replace("mark", " mark"))


def test_random_control_flow_runs_the_same_after_the_cut(run):
    removed = 0
    for seed in range(SEEDS):
        text = random_flow(seed)
        cut = without_dead_code(text)
        removed += len(marks_left(text) - marks_left(cut))
        assert np.array_equal(run(cut), run(text)), f"seed {seed}"
    assert removed > SEEDS


def shipped(text, **constants):
    """The text of a module for any constants, from a bundle."""
    module = toys.module("m", text.split("\n", 2)[2], constants=constants, ptx_version=(7, 0))
    bundle = Bundle(toys.bundle_bytes([module], "8.0"), "")
    (target,) = bundle.targets
    return lambda **values: ModuleSource(bundle, target, bundle.info(target, "m"), values).text()


def test_what_a_build_finds_holds_for_every_combination_of_constants(run, monkeypatch):
    choices = {"C1": (0, 1), "C2": (2, 0, 1), "C3": (1, 0)}
    removed = at_load = 0
    for seed in range(SEEDS // 3):
        text = random_flow(seed, starts_from_constants=True)
        cut = shipped(text, **{name: Constant(each[0], each) for name, each in choices.items()})
        for combination in itertools.product(*choices.values()):
            values = dict(zip(choices, combination, strict=True))
            whole = put_constants(text, values)
            at_load += len(marks_left(whole) - marks_left(without_dead_code(whole)))
            with monkeypatch.context() as patch:
                patch.delattr(PtxModule, "__init__")  # a load parses nothing
                live = cut(**values)
            removed += len(marks_left(whole) - marks_left(live))
            assert live.count("\n") == whole.count("\n")
            assert np.array_equal(run(live), run(whole)), f"seed {seed}, {values}"
    assert removed > 0.9 * at_load > 10 * SEEDS


def test_a_stored_jump_table_becomes_a_jump(run):
    jump = "T: .branchtargets A, B; brx.idx %r1, T; A: mark 1; ret; B: mark 2;"
    cut = shipped(program(f"mov.s32 %r1, PTXWHEEL_CONSTANT_N; {jump}"), N=Constant(0, (0, 1)))
    for n in (0, 1):
        assert "brx" not in cut(N=n) and marks_left(cut(N=n)) == {n + 1}
        assert np.flatnonzero(run(cut(N=n))[0]).tolist() == [n + 1] and assembled(cut(N=n))


@pytest.mark.parametrize("value", [0, 1, 7])
def test_a_constant_with_no_list_of_choices_is_cut_for_any_value(value):
    code = "setp.ne.s32 %p1, PTXWHEEL_CONSTANT_N, 7; @%p1 bra A; mark 1; A: mark 2;"
    assert marks_left(shipped(program(code), N=Constant(0))(N=value)) == ({1, 2} if value == 7 else {2})


def test_too_many_combinations_are_left_to_the_load():
    flags = {f"F{n}": Constant(0, (0, 1)) for n in range(24)}
    sums = "".join(
        f"shl.b32 %r{n + 101}, PTXWHEEL_CONSTANT_F{n}, {n}; add.s32 %r{n + 2}, %r{n + 1}, %r{n + 101};"
        for n in range(24)
    )
    cut = shipped(program(f"{OFF} {sums} setp.eq.s32 %p1, %r25, 0; @%p1 bra A; mark 1; A: mark 2;"), **flags)
    assert (marks_left(cut()), marks_left(cut(F9=1))) == ({2}, {1, 2})


def test_what_a_faulty_analysis_stored_is_ignored_once_it_is_mended(monkeypatch):
    text = program(f"mov.s32 %r1, PTXWHEEL_CONSTANT_ON; {IF_ON}")
    with monkeypatch.context() as patch:
        patch.setattr(dead_code, "may_go", lambda *_: 0)
        cut = shipped(text, ON=Constant(0, (0, 1)))
    assert "bra" not in cut()
    monkeypatch.setattr(cuts, "ANALYSIS", cuts.ANALYSIS + 1)
    assert "bra" in cut() and marks_left(cut()) == {2}


def test_the_work_grows_no_faster_than_the_text():
    def calls_for(branches):
        steps = (
            f"@%p0 bra A{n}; mov.u32 %r2, {n}; A{n}: setp.eq.u32 %p1, %r2, 7; @%p1 bra END;\n"
            for n in range(branches)
        )
        events = itertools.count()
        sys.settrace(tracer := lambda *_: (next(events), tracer)[1])
        try:
            without_dead_code(program(f"mov.u32 %r2, 0; {''.join(steps)} END:"))
        finally:
            sys.settrace(None)
        return next(events)

    few, more, most = map(calls_for, (100, 200, 300))
    assert most - more < 1.2 * (more - few)  # it is 5/3 if the work grows with the square


def test_an_entry_that_other_code_has_edited_is_a_miss(tmp_path):
    """The key must cover the edits, or a wrong cubin would outlive the fault that made it."""
    shutil.copytree(
        Path(ptxwheel.__file__).parent, tmp_path / "ptxwheel", ignore=shutil.ignore_patterns("_ptx")
    )
    script = (
        "from ptxwheel import load_kernel; k = load_kernel('toy', arch='8.0');"
        "print(k.module('store').origin, k.module('other').origin)"
    )

    def origins():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()

    assert (origins(), origins()) == (["jit", "jit"], ["cache", "cache"])
    with (tmp_path / "ptxwheel/ptx/flow.py").open("a") as source:
        source.write("MENDED = True\n")
    assert origins() == ["jit", "cache"]


def test_any_wheel_s_module_is_cut_before_it_is_assembled(site):
    # The assembler would refuse this instruction, even where it cannot run.
    switched = """
    .reg .pred %off;
    mov.s32 %value, PTXWHEEL_CONSTANT_ON; setp.eq.s32 %off, %value, 0;
    @%off bra END; nonsense.u32 %address; END:
    """
    toys.install(
        site, [toys.module("store", toys.storing(1, switched), constants={"ON": Constant(0)})], "8.0"
    )
    assert load().origin == "jit"
    assert "nonsense" in load_kernel("toy", arch="8.0").ptx("store", ON=1)


@pytest.mark.parametrize("arch", ["7.0", "8.0", "9.0", "12.0"])
def test_the_compiler_s_output_is_understood(arch):
    """Trimming leaves alone what it does not understand, which would only show as slower first loads."""
    kernel = load_kernel("fattn", arch=arch)
    name = max(kernel.modules, key=lambda name: kernel.info(name).ptx_bytes)
    assert kernel.ptx(name).count(";") < 0.8 * kernel.bundle.ptx(kernel.target, name).count(";")


@pytest.mark.parametrize("arch", ["8.6", "9.0"])
@pytest.mark.parametrize("options", [{}, {"backward": True}, {"kv_format": "q8_0"}], ids=str)
def test_the_usual_attention_calls_parse_no_ptx(monkeypatch, arch, options):
    kernel = load_kernel("fattn", arch=arch)
    monkeypatch.delattr(PtxModule, "__init__")
    requests = list(kernel.modules_for(dtype="bfloat16", head_size=128, **options))
    assert len(requests) > 2 and all(".entry" in kernel.ptx(name, **values) for name, values in requests)


def test_a_first_load_on_hopper_checks_its_registers_without_parsing(monkeypatch):
    monkeypatch.delattr(PtxModule, "__init__")
    assert load_kernel("fattn", arch="9.0").module("wgmma_bf16_64").origin == "jit"


def test_a_register_count_that_is_a_constant_is_left_to_the_load():
    def entry_registers(count):
        trades = f"setmaxnreg.dec.sync.aligned.u32 24; setmaxnreg.inc.sync.aligned.u32 {count};"
        body = toys.storing(1, trades, ".maxntid 384, 1, 1 .minnctapersm 1")
        bundle = Bundle(
            toys.bundle_bytes([toys.module("m", body, constants={"N": Constant(240)})], "9.0a"), ""
        )
        return bundle.entry_registers(bundle.targets[0], "m")

    assert (entry_registers(240), entry_registers("PTXWHEEL_CONSTANT_N")) == ({"put": 168}, None)
