"""A large module assembles only the kernels that are asked for."""

import re

import numpy as np
import pytest

import ptxwheel
from ptxwheel import load_kernel
from ptxwheel.bundle import Constant, FunctionInfo, ModuleInfo
from ptxwheel.bundle.parts import Decoder
from ptxwheel.devices.programs import ModuleSource
from ptxwheel.ptx.isolation import Isolator
from ptxwheel.ptx.module import PtxModule
from tests.support import toys
from tests.support.cubins import kernels_in
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.loading import files_in


def kernel(name, work="mov.s32 %value, PTXWHEEL_CONSTANT_VALUE;"):
    return f"""
.visible .entry {name}(.param .u64 destination)
{{
    .reg .b32 %value;
    .reg .b64 %address;
    {work}
    ld.param.u64 %address, [destination];
    st.u32 [%address], %value;
    ret;
}}
"""


def calling(function):
    return f"{{ .param .b32 result; call.uni (result), {function}, ();\nld.param.b32 %value, [result];\n}}"


BODY = f"""\
.address_size 64
// {"padding " * 9000}
.global .align 4 .u32 counter;
.global .align 1 .b8 $str$1[3] = {{104, 105, 0}};
.extern .shared .align 16 .b8 dynamic[];
.func (.param .b32 out) inner();
.func (.param .b32 out) outer() {{ .reg .b32 %value; {calling("inner")} st.param.b32 [out], %value; ret; }}
.func (.param .b32 out) inner() {{ st.param.b32 [out], 5; ret; }}
.func (.param .b32 out) counted()
{{
    .reg .b32 %value;
    atom.global.add.u32 %value, [counter], 1;
    st.param.b32 [out], %value;
    ret;
}}
{kernel("plain")}
{kernel("plain_too")}
{kernel("calls", calling("outer"))}
{kernel("reads_text", "ld.global.u8 %value, [$str$1]; st.shared.u32 [dynamic], %value;")}
{kernel("counts", calling("counted"))}
{kernel("reports", "ld.global.u32 %value, [counter];")}
"""
ALL = {"plain", "plain_too", "calls", "reads_text", "counts", "reports"}


@pytest.fixture(autouse=True)
def large(site):
    toys.install(site, [toys.module("large", BODY, constants={"VALUE": Constant(7)})], "8.0")


def load(**constants):
    return load_kernel("toy", arch="8.0").module("large", **constants)


def cached_kernels(cache):
    cubins = [data[data.index(b"\x7fELF") :] for data in map(type(cache).read_bytes, files_in(cache))]
    return sorted(map(kernels_in, cubins), key=sorted)


@pytest.mark.parametrize("name", ["plain", "calls", "reads_text"])
def test_one_kernel_is_assembled_and_cached_alone(cache, ptxas, name):
    module = load()
    assert ptxas.assemblies == 0
    assert module.function(name) is module.function(name)
    assert (module.origin, cached_kernels(cache)) == ("jit", [{name}])
    again = load()
    again.function(name)
    assert (again.origin, ptxas.assemblies) == ("cache", 1)
    load(VALUE=8).function(name)
    assert ptxas.assemblies == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda: load().function("counts"),
        lambda: load().cubin,
        lambda: load().origin,
        lambda: load_kernel("toy", arch="8.0").warm(),
    ],
    ids=["a variable", "cubin", "origin", "warm"],
)
def test_what_needs_the_whole_module_gets_it_and_it_then_serves_every_kernel(cache, ptxas, use):
    use()
    assert cached_kernels(cache) == [ALL] and load_kernel("toy", arch="8.0").is_cached("large")
    load().function("plain")
    assert ptxas.assemblies == 1


def test_a_misspelt_kernel_assembles_nothing(ptxas):
    with pytest.raises(ptxwheel.ArgumentError, match="no kernel named 'plane'"):
        load().function("plane")
    assert ptxas.assemblies == 0


def alone(symbol):
    """From the bundle."""
    bundle = load_kernel("toy", arch="8.0").bundle
    source = ModuleSource(bundle, bundle.targets[0], bundle.info("8.0", "large"), {})
    return source.of_function(symbol).text().split("\n", 2)[2]


def test_one_kernel_is_decoded_alone_and_nothing_is_parsed(monkeypatch):
    decoded, real = [], Decoder.part
    monkeypatch.setattr(Decoder, "part", lambda *place: decoded.append(real(*place)) or decoded[-1])
    monkeypatch.delattr(PtxModule, "__init__")
    assert re.findall(r"\.entry (\w+)", alone("calls")) == ["calls"]
    assert [re.findall(rb"\.entry (\w+)", part.text) for part in decoded if b".entry" in part.text] == [
        [b"calls"]
    ]


@pytest.mark.parametrize("isolate", [alone, Isolator(BODY).isolate], ids=["by the build", "by the load"])
def test_line_numbers_stay(isolate):
    lines = [line.rstrip() for line in isolate("calls").splitlines()]
    assert all(line in ("", whole.rstrip()) for line, whole in zip(lines, BODY.splitlines(), strict=False))
    assert ".visible .entry calls(.param .u64 destination)" in lines


@pytest.mark.parametrize(
    "addition",
    [
        kernel("indirect", "prototype: .callprototype ()_ (); call %address, (), prototype;"),
        ".section .debug_info { .b64 plain_too }",
        ".alias other, inner;",
        "#define X",
    ],
)
def test_a_module_that_may_not_come_apart_stays_whole(addition):
    assert Isolator(BODY).isolate("calls") and Isolator(BODY + addition).isolate("calls") is None


def test_a_variable_in_a_function_s_body_has_one_copy_too():
    counting = ".func (.param .b32 out) next() { .global .u32 n; .reg .b32 x; atom.global.add.u32 x, [n], 1;"
    kernels = "".join(kernel(f"k{number}", calling("next")) for number in range(4))
    header = f".version 7.0\n.target sm_80\n.address_size 64\n// {'padding ' * 9000}\n"
    module = ptxwheel.load_ptx(f"{header}{counting} st.param.b32 [out], x; ret; }}{kernels}", device="cpu")
    out = np.zeros((4, 1), np.int32)
    for number in range(4):
        module.function(f"k{number}")(out[number], grid=1, block=1)
    assert out.ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "first",
    [
        ".func first()\n{\n{\n}\n ret; }",
        ".func first()\n{\n{\n}\n// .entry fake() {\n ret;\n}",
        ".func first() { ret; }\n.global .u32 table[1] = {1\n};",
        ".func first() { ret; } /*\n} */",
        '.func first()\n{ .pragma "{"; // }\n ret;\n}',
    ],
)
def test_a_function_ends_at_its_own_brace_however_it_is_laid_out(first):
    text = first + kernel("second")
    one, *_, two = PtxModule(text).items
    assert re.search(r"ret;\s}$", text[: one.end]) and "second" not in text[: one.end]
    assert (one.name, two.name, two.end) == ("first", "second", len(text) - 1)


@on_fake_driver()
def test_kernels_that_use_a_variable_share_its_one_copy():
    seen, module = inside.watch_launches(), load_kernel("toy").module("large")
    for name in ("plain", "counts", "reports", "plain"):
        module.function(name)(None, grid=1, block=1)
    module.write("counter", bytes(4))
    assert [kernels_in(launch.image) for launch in seen] == [{"plain"}, ALL, ALL, {"plain"}]
    assert len(inside.calls("cuModuleLoadDataEx")) == 2


def test_a_nearly_right_name_among_many_gets_the_nearest_few():
    names = [
        f"ns::{kind}<Traits<{n}, {'cutlass::half_t, ' * 6}true>>"
        for kind in ("forward", "update")
        for n in range(120)
    ]
    info = ModuleInfo("many", "", (7, 0), functions={name: FunctionInfo(name, ()) for name in names})
    with pytest.raises(ptxwheel.ArgumentError, match="nearest of 240") as caught:
        info.function("updat")
    assert len(str(caught.value)) < 1000 and "forward" not in str(caught.value)
