"""Reports use the author's names and lines, known faults can be suppressed, and refusals go by kernel."""

import functools
import pickle
import re
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from ptxwheel import (
    ArgumentError,
    ArgumentTypeError,
    KernelFault,
    UnsupportedError,
    cpu,
    load_kernel,
    load_ptx,
)
from tests.support.cpu_programs import HOPPER, KERNELS, cuda_module, kernel_of, ptx_of
from tests.support.extensions import unpacked
from tests.support.processes import run_python
from tests.support.projects import PYPROJECT, Sample

SOURCE = (KERNELS / "reports.cu").read_text()


def line_of(text):
    (number,) = (number for number, line in enumerate(SOURCE.splitlines(), 1) if text in line)
    return f"kernels/reports/reports.cu:{number}"


@functools.cache
def built():
    """With the backend's default settings."""
    folder = tempfile.TemporaryDirectory(prefix="reports-")
    files = {
        "pyproject.toml": PYPROJECT.replace("mypkg", "reported"),
        "src/reported/__init__.py": "",
        "kernels/reports/reports.cu": SOURCE,
    }
    unpacked(Sample(Path(folder.name, "project")).write(files).hook("build_wheel"), Path(folder.name, "site"))
    return folder


@pytest.fixture
def module(monkeypatch):
    site = Path(built().name, "site")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    return load_kernel("reports", device="cpu").module("reports")


def fault_of(function, *arguments, **launch):
    with pytest.raises(KernelFault) as caught:
        function(*arguments, **({"grid": 1, "block": 33} | launch))
    return caught.value


def floats(count=32):
    return np.ones(count, np.float32)


def packed(out):
    return struct.pack("i4xQQ", 0, 0, out)


def test_the_kernel_the_field_and_the_line(module):
    fault = fault_of(module.function("fill<1>"), {"n": 0, "rows": [None, floats()]})
    assert (fault.kernel, fault.parameter) == ("fill<1>(Params)", "params.rows[1]")
    assert fault.source == line_of("params.rows[N]")
    assert str(fault).startswith("fill<1>(Params), block (0, 0, 0), thread (32, 0, 0), `st.global")
    assert f"at {fault.source} (PTX line {fault.line})" in str(fault)
    assert "That is byte 128 of params.rows[1] (argument 1), which spans 128 bytes." in str(fault)
    assert vars(pickle.loads(pickle.dumps(fault))) == vars(fault)


def test_the_field_of_a_struct_that_came_as_bytes(module):
    with cpu.accessible(out := floats()):
        fault = fault_of(module.function("fill<1>"), packed(out.ctypes.data))
    assert "derives from params.rows[1] (argument 1). That is byte 128 of accessible" in str(fault)

    fault = fault_of(module.function("fill<1>"), packed(out.ctypes.data))
    assert fault.parameter == "params.rows[1]" and "accessible(array)" in str(fault)


def test_the_array_that_was_overrun_and_not_its_neighbour(module):
    x, y = np.zeros((2, 32), np.float32)
    fault = fault_of(module.function("copy"), x, y)
    assert fault.parameter == "x" and "byte 128 of x (argument 1)" in str(fault)


def test_the_authors_line_and_not_one_in_cudas_headers(module):
    fault = fault_of(module.function("count"), np.zeros(32, np.float16))
    assert fault.source == line_of("atomicAdd(at")
    assert f"{fault.source}, inlined at {line_of('add_one(sums')} (" in str(fault)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("past_shared", "`tile`"),
        ("past_device", "`tables::squares`"),
        ("past_device_by_pointer", "`tables::squares`"),
    ],
)
def test_variables(module, kernel, words):
    message = str(fault_of(module.function(kernel), floats(64)))
    assert f"byte 128 of {words}" in message and "accessible" not in message


def test_use_after_free(module):
    pointer = HOPPER.allocate(4096).pointer
    later = [HOPPER.allocate(4096) for _ in range(8)]
    assert pointer not in [each.pointer for each in later]
    message = str(fault_of(module.function("copy"), pointer, floats(64)))
    assert "derives from x (argument 1)" in message and "has been freed" in message
    assert "accessible" not in message


@pytest.mark.parametrize(("kernel", "words"), [("after_free", "freed"), ("past_malloc", "byte 16 ")])
def test_blocks_from_a_kernels_malloc(module, kernel, words):
    message = str(fault_of(module.function(kernel), floats(), block=1))
    assert words in message and "from malloc" in message and "accessible" not in message


def test_garbage_in_an_allocation_is_reported_when_the_host_reads_it(module):
    memory = HOPPER.allocate(256)
    HOPPER.zero(memory.pointer, 256)
    module.function("unwritten")(memory.pointer, grid=1, block=32)
    assert HOPPER.read(memory.pointer + 128, 128) == bytes(128)
    with pytest.raises(KernelFault, match="undefined value") as caught:
        HOPPER.read(memory.pointer + 124, 8)
    assert (caught.value.source, caught.value.parameter) == (line_of("+= unset"), "y")

    HOPPER.zero(memory.pointer, 256)
    assert HOPPER.read(memory.pointer, 256) == bytes(256)
    with cpu.suppress(line_of("+= unset")):
        module.function("unwritten")(memory.pointer, grid=1, block=32)
    assert len(HOPPER.read(memory.pointer, 256)) == 256


def test_ptx_from_elsewhere():
    function = cuda_module("reports.cu", "80", "-lineinfo").function("fill")
    with cpu.accessible(out := floats()):
        fault = fault_of(function, packed(out.ctypes.data))
    assert fault.kernel == ("fill" if sys.platform == "win32" else "fill<1>(Params)")
    assert Path(line_of("params.rows[N]")).name == Path(fault.source).name and fault.parameter is None
    assert "derives from the pointer at byte 16 of argument 1" in str(fault)


def test_a_suppressed_read_gives_zero(module):
    copy, y = module.function("copy"), floats(33)
    with cpu.suppress(fault_of(copy, floats(), y).source):
        copy(floats(), y, grid=1, block=33)
        assert y.tolist() == [1] * 32 + [0]
        assert fault_of(copy, floats(33), floats()).source == line_of("y[threadIdx.x] = value")
    fault_of(copy, floats(), y)


def test_a_suppressed_write_is_dropped(module):
    y = np.zeros(33, np.float32)
    with cpu.suppress(Path(line_of("y[threadIdx.x] = value")).name):
        module.function("copy")(floats(33), y[:32], grid=1, block=33)
    assert y.tolist() == [1] * 32 + [0]


@pytest.mark.parametrize("text", ["atomicAdd(at", "add_one(sums"])
def test_a_helpers_line_or_its_callers_suppresses(module, text):
    sums = np.zeros(32, np.float16)
    with cpu.suppress("C:\\project\\" + line_of(text).replace("/", "\\")):
        module.function("count")(sums, grid=1, block=33)
    assert (sums == 1).all()


@pytest.mark.parametrize(("kernel", "kind"), [("racing", "race"), ("unwritten", "uninitialised")])
def test_either_line_of_a_report_suppresses(module, kernel, kind):
    fault = fault_of(module.function(kernel), floats(64))
    lines = re.findall(r"reports\.cu:\d+", str(fault))
    assert fault.kind == kind and len(set(lines)) == 2
    for line in lines:
        with cpu.suppress(line):
            module.function(kernel)(floats(64), grid=1, block=33)


def test_an_unchanged_program_is_suppressed_from_outside(module, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CPU_SUPPRESS", f"other.cu:3, {line_of('value = x[')},")
    run_python(
        "import numpy as np, ptxwheel\n"
        "copy = ptxwheel.load_kernel('reports', device='cpu').module('reports').function('copy')\n"
        "copy(np.ones(32, 'f4'), np.ones(33, 'f4'), grid=1, block=33)"
    )


@pytest.mark.parametrize(
    "text", ["k.cu", "k.cu:", "k.cu:0", ":4", "k.cu:4-9", "k.cu:4:7", "a.cu:1;b.cu:2", "*.cu:4"]
)
def test_a_malformed_suppression_is_refused(module, monkeypatch, text):
    with pytest.raises(ArgumentError, match=r"is no line of source.*scan\.cu:42"), cpu.suppress(text):
        pass
    monkeypatch.setenv("PTXWHEEL_CPU_SUPPRESS", text)
    with pytest.raises(ArgumentError, match=r"PTXWHEEL_CPU_SUPPRESS: .* is no line of source"):
        module.function("copy")(floats(), floats(), grid=1, block=32)


@pytest.mark.parametrize("given", [(), (["k.cu:4"],), ("k.cu", 4), (None,)])
def test_a_suppression_is_a_string(given):
    with pytest.raises(ArgumentTypeError, match="one or more strings"), cpu.suppress(*given):
        pass


def test_a_report_says_why_a_suppression_missed(module):
    line = line_of("value = x[").rpartition(":")[2]
    with cpu.suppress("reports.cu:1", f"ports.cu:{line}"):
        fault = fault_of(module.function("copy"), floats(), floats(33))
        assert str(fault).endswith(f"match no code here: reports.cu:1, ports.cu:{line}.")
        assert "compile it with -lineinfo" in str(fault_of(kernel_of("st.u32 [%out], 0;"), 0))
    with cpu.suppress(line_of("value = x[")):
        misaligned = np.zeros(256, np.uint8)[1:]
        assert "cannot go on after this fault" in str(
            fault_of(module.function("copy"), misaligned, floats(33))
        )


def test_a_plain_kernel_runs_beside_one_with_a_texture(module):
    y = np.zeros(32, np.float32)
    module.function("copy")(floats(), y, grid=1, block=32)
    assert (y == 1).all()
    place = re.escape(f"textured(unsigned long long, float*), {line_of('tex1Dfetch')} (PTX line")
    with pytest.raises(UnsupportedError, match=rf"{place} \d+\): .* `tex\."):
        module.function("textured")(0, y, grid=1, block=32)


@pytest.mark.parametrize(
    ("declared", "used", "words"),
    [
        (".global .texref picture;", "mov.u64 %d0, picture;", "the declaration of .global .texref"),
        (".extern .global .u32 far;", "ld.global.u32 %r0, [far];", "far, which another module defines"),
        (".extern .global .u32 far; .global .u64 near = far;", "ld.global.u64 %d0, [near];", "far, which"),
        (".func odd() { .reg .e4m3 %e<2>; mov.b8 %e1, 0; ret; }", "call odd;", "of .reg .e4m3"),
        (".func odd() .novel 8 { ret; }", "call odd;", "the directive .novel"),
        (".func odd() { .novel 1; ret; }", "call odd;", "the directive .novel"),
        ("", "mov.u32 %r0, %r1.b0;", "this use of the operand"),
    ],
)
def test_what_the_decoder_cannot_read_refuses_only_its_users(declared, used, words):
    plain = ".entry plain(.param .u64 out) { .reg .b64 %d; ld.param.u64 %d, [out]; st.u32 [%d], 7; }"
    module, out = load_ptx(ptx_of(used, before=declared) + plain, device="cpu"), np.zeros(1, np.int32)
    module.function("plain")(out, grid=1, block=1)
    assert out == 7
    with pytest.raises(UnsupportedError, match=f"k, PTX line [46]: .*{re.escape(words)}"):
        module.function("k")(out, grid=1, block=1)
