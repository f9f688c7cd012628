"""The parser reads text as ptxas does."""

import pytest

from ptxwheel import load_ptx
from ptxwheel.ptx.constants import constants_in, put_constants
from ptxwheel.ptx.declarations import Declaration
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.operands import Address, Applied, Float, Group, Pair, Symbol, parse_operand
from ptxwheel.ptx.register_trades import trades_registers
from ptxwheel.ptx.statements import Instruction, statements
from ptxwheel.ptx.tokens import PtxSyntaxError


def instructions(body):
    module = PtxModule(f".entry k() {{ {body} }}")
    found = statements(module, module.functions[0])
    return [(i.guard, i.opcode, "".join(i.operands.split())) for i in found if isinstance(i, Instruction)]


@pytest.mark.parametrize(
    "body",
    [
        "@!p ld.shared::cta.v2.b32 {a, b}, [c];",
        "@ ! p ld .shared::cta .v2.b32{a,b},[c];",
        "A: B:@!p/* ; */ld.shared::cta.v2.b32 // ret;\n{a, b}, [c] ;",
        '.pragma "\\"; @!p ld.shared::cta.v2.b32 {a, b}, [c]; //";\n',
        '.pragma "ret;\n}"; { .loc 1 2 3 @!p ld.shared::cta.v2.b32 {a, b}, [c]; }',
        '\n#line 3 "a;"\n@!p ld.shared::cta.v2.b32 {a, b}, [c]; // \r ret;\n',
    ],
)
def test_one_instruction_however_it_is_spelt(body):
    assert instructions(body) == [("!p", "ld.shared::cta.v2.b32", "{a,b},[c]")]


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("!%p1", Symbol("%p1", negated=True)),
        ("%tid.x", Symbol("%tid", component=".x")),
        ("a|b", Pair((Symbol("a"), Symbol("b")))),
        ("[x+-8]", Address((Symbol("x"),), -8)),
        ("[map, {i, 1}]", Address((Symbol("map"), Group((Symbol("i"), 1))), 0)),
        ("(a, 2)", Group((Symbol("a"), 2))),
        ("(1 + 2) * WARP_SZ | 1 << 1", 98),
        ("-7 / 2", -3),
        ("0xFFFFFFFFFFFFFFFF", -1),
        ("-0f3F800000", Float(0xBF800000, 4)),
        ("1.5e0", Float(0x3FF8 << 48, 8)),
        ("0xFF00(generic(t)+4)", Applied(0xFF00, Applied("generic", Symbol("t"), 4))),
    ],
)
def test_operands(text, tree):
    parsed = parse_operand(text)
    assert (parsed, type(parsed)) == (tree, type(tree))


def test_the_outline_of_a_module():
    module = PtxModule("""
        .version 8.0 .target sm_90a, debug .address_size 64
        .file 1 "a//b.cu", 0, 0
        .visible .global .attribute(.managed) .align 8 .u32 a[2][3] = {{1}, {2}}, b;
        .extern .func (.param .b32 r) f(.reg .u64 x) .noreturn;
        .entry k(.param .u64 .ptr.global.align 16 p) .pragma "nounroll"; .maxntid 64, 2 { { ret; } }
        .section .debug_str { $s: .b8 1, 0 }
    """)
    (variables,) = module.variables()
    (kernel,) = module.functions
    assert (module.header()[0], module.header()[1].arguments) == ((8, 0), ("sm_90a", "debug"))
    assert module.directives(".file")[0].arguments[:2] == ("1", '"a//b.cu"')
    assert isinstance(variables, Declaration) and (variables.linkage, variables.alignment) == (".visible", 8)
    assert [(v.name, v.dimensions, v.initial) for v in variables.declarators] == [
        ("a", (2, 3), "{{1}, {2}}"),
        ("b", (), ""),
    ]
    assert (kernel.name, kernel.attributes[".maxntid"], kernel.parameters[0].alignment) == ("k", (64, 2), 0)


@pytest.mark.parametrize(
    "text",
    [
        ".global .align 2097152 .b8 big[64]; .entry k() { ret; }",
        ".func f()\n.func f() { ret; } .extern .func g(.param .b32 x)\n.visible .entry k() { ret; }",
        ".entry k() .maxntid WARP_SZ { .target sm_80\nret; }",
    ],
)
def test_unusual_text_that_ptxas_takes(text):
    module = load_ptx(f".version 7.0\n.target sm_80\n.address_size 64\n{text}\x1a", arch="8.0")
    kernel = (parsed := PtxModule(text)).functions[-1]
    assert list(module.info.functions) == ["k"] and list(statements(parsed, kernel))[-1].opcode == "ret"


@pytest.mark.parametrize("piece", ["/* ", '"\\" ', " ", ".entry ", ".a ", "(", "{", ".file 1 ", "@", "#"])
@pytest.mark.parametrize("frame", ["{}!", ".entry k(.param .u64 .ptr{}!)", ".entry k() {{ {}! }}"])
def test_a_long_run_of_one_token_is_refused_in_one_pass(frame, piece):
    """A parser that started again at each token would not finish."""
    with pytest.raises(PtxSyntaxError):
        module = PtxModule(frame.format(piece * 30_000))
        list(statements(module, module.functions[0]))


def test_only_a_whole_identifier_in_code_is_a_constant():
    others = '// PTXWHEEL_CONSTANT_B\n.file 1 "PTXWHEEL_CONSTANT_C" _Z19PTXWHEEL_CONSTANT_Dv'
    text = f"mov.s32 %r1,PTXWHEEL_CONSTANT_A; {others}"
    assert constants_in(text) == {"A"}
    assert put_constants(text, {"A": -3}) == f"mov.s32 %r1,-3; {others}"


@pytest.mark.parametrize(
    ("body", "trades"),
    [
        ("setmaxnreg .dec.sync.aligned.u32 24;", True),
        ("// setmaxnreg.dec\n", False),
        ("bra setmaxnreg;", False),
    ],
)
def test_only_the_instruction_is_a_register_trade(body, trades):
    assert trades_registers(PtxModule(f".entry k() {{ {body} }}")) == trades
