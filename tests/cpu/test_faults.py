"""Kernels that are wrong on purpose. Each fails at the line that is marked, and runs once it is mended."""

import ctypes
import gc
import itertools
import re
import sys

import numpy as np
import pytest

from ptxwheel import KernelFault, UnsupportedError, cpu
from ptxwheel.cpu import decoder
from ptxwheel.targets import parse_target
from tests.support.cpu_programs import (
    KERNELS,
    aligned_copy,
    compile_cuda,
    cuda_module,
    kernel_of,
    names,
    ptx_of,
)

OWN = "mad.lo.u32 %r1, %t, 4, %s; mad.wide.u32 %d1, %t, 4, %out; "
OWN += "setp.eq.u32 %p0, %t, 0; add.u32 %r9, %s, 8192;\n"
MBARRIER = "@%p0 mbarrier.init.shared.b64 [%r9], 1; fence.proxy.async; bar.sync 0;\n"
WAIT = "W: mbarrier.try_wait.parity.shared.b64 %p1, [%r9], 0; @!%p1 bra W;"
LOAD = "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%out], 512, [%r9];"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r9], 512;"
FILL = "st.shared.u32 [%r1], 7; fence.proxy.async; bar.sync 0;\n"
STORE = "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], 512; cp.async.bulk.commit_group;"
STORED = "cp.async.bulk.wait_group.read 0;"
COPY = "cp.async.ca.shared.global [%r1], [%d1], 4; cp.async.commit_group;"
FENCE, DONE = "wgmma.fence.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
SUMS = names(20, 4)
PRODUCT = (
    f"mov.b64 %d2, 0x4000004000010040; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {names(20, 4)}, "
    f"{names(30, 4)}, %d2, 1, 1, 1, 0; wgmma.commit_group.sync.aligned;"
)
MMA = f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {SUMS}, {names(30, 2)}, {{%r32}}, {SUMS};"
ODD = "and.b32 %r2, %t, 1; setp.eq.u32 %p2, %r2, 1;"


def neighbour(distance):
    return f"xor.b32 %r2, %r1, {4 * distance}; ld.shared.u32 %r3, [%r2];"


# In each, <wrong|right> is the mistake, and the line that ends with ! faults.
CASES = {
    "reads past the end": ("bounds", "byte 512 of argument 1", "ld.global.u32 %r2, [%d1 + <4|0>]; !"),
    "writes before the start": ("bounds", "a write of 4 bytes", "st.u32 [%d1 + <-4|0>], %t; !"),
    "null": ("bounds", "null address", "<mov.b64 %d1, 0;|> ld.u32 %r2, [%d1]; !"),
    "past shared memory": ("bounds", "byte 16384 of `smem`", "@%p0 st.shared.u32 [%s + <16384|16380>], 0; !"),
    "past local memory": (
        "bounds",
        "in local memory",
        ".local .b32 own[4]; st.local.u32 [own + <16|12>], 0; !",
    ),
    "past the parameters": ("bounds", "of parameter memory", "ld.param.u32 %r2, [out_ + <8|4>]; !"),
    "a copy past the end": ("bounds", "global", f"<add.u64 %d1, %d1, 4;|> {COPY} !\n cp.async.wait_all;"),
    "misaligned global": (
        "alignment",
        "multiple of 16",
        f"ld.global.v4.u32 {names(2, 4)}, [%out + <4|16>]; !",
    ),
    "misaligned shared": ("alignment", "multiple of 4", "st.shared.u32 [%r1 + <2|0>], 0; !"),
    "no barrier": ("race", "no barrier", f"st.shared.u32 [%r1], %t; <|bar.sync 0;> {neighbour(32)} !"),
    "no __syncwarp": (
        "race",
        "__syncwarp",
        f"st.shared.u32 [%r1], %t; <|bar.warp.sync -1;> {neighbour(1)} !",
    ),
    "overwrites early": ("race", "no barrier", f"{neighbour(64)} <|bar.sync 0;> st.shared.u32 [%r1], %t; !"),
    "different values": ("race", "writes byte 0", "st.shared.u32 [%s], <%t|7>; !"),
    "neighbouring bytes": (
        "race",
        "wrote different values",
        "add.u32 %r2, %s, %t; <and.b32 %r2, %r2, -2;|> st.shared.u8 [%r2], %t; bar.sync 0;\n"
        "ld.shared.u8 %r3, [%r2]; !",
    ),
    "not atomic": (
        "race",
        "atom|st.shared",
        "@%p0 st.shared.u32 [%s], 0; <|bar.sync 0;> atom.shared.add.u32 %r2, [%s], 1; !",
    ),
    "reads a counter early": (
        "race",
        "no barrier",
        "@%p0 st.shared.u32 [%s], 0; bar.sync 0; red.shared.add.u32 [%s], 1; <|bar.sync 0;> "
        "@%p0 ld.shared.u32 %r2, [%s]; !",
    ),
    "one warp's broadcast": (
        "race",
        "no barrier",
        "setp.lt.u32 %p1, %t, 32; @%p1 st.shared.u32 [%s], 5; <|bar.sync 0;> ld.shared.u32 %r2, [%s]; !",
    ),
    "uses all of a wide load": (
        "race",
        "in a race",
        f"ld.shared.v4.u32 {names(2, 4)}, [%s]; add.u32 %r6, %r2, <%r5|%r3>; "
        "@%p0 st.shared.u32 [%s + 12], %r6; !",
    ),
    "arrives too early": (
        "race",
        "no barrier",
        "setp.lt.u32 %p1, %t, 64; <@%p1 bar.arrive 1, 128;|> @%p1 st.shared.u32 [%r1], %t; "
        f"<|@%p1 bar.arrive 1, 128;> @%p1 ret; bar.sync 1, 128; {neighbour(64)} !",
    ),
    "cp.async, no wait": (
        "async",
        "cp.async",
        f"{COPY} <|cp.async.wait_group 0;> bar.sync 0;\n ld.shared.u32 %r2, [%r1]; !",
    ),
    "cp.async, one group short": (
        "async",
        "cp.async",
        f"{COPY} cp.async.wait_group <1|0>;\n ld.shared.u32 %r2, [%r1]; !",
    ),
    "cp.async, no barrier": (
        "async",
        "cp.async",
        f"bar.sync 0; {COPY} bar.sync 0; cp.async.wait_all; <|bar.sync 0;>\n {neighbour(32)} !",
    ),
    "bulk load, no wait": (
        "async",
        "cp.async.bulk",
        f"{MBARRIER} {EXPECT} {LOAD} bar.sync 0; <|{WAIT}>\n ld.shared.u32 %r2, [%r1]; !",
    ),
    "ends during a load": ("async", "in flight", f"{MBARRIER} {EXPECT} {LOAD} !\n <|{WAIT}>"),
    "ends during a store": ("async", "in flight", f"{FILL} {STORE} !\n <|{STORED}>"),
    "overwrites a store's source": (
        "async",
        "read by",
        f"{FILL} {STORE} <|{STORED}> bar.sync 0;\n st.shared.u32 [%r1], 0; !",
    ),
    "reads sums in flight": (
        "async",
        "reads a register",
        f"{FENCE} {PRODUCT} <|{DONE}>\n add.f32 %r2, %r20, %r21; !",
    ),
    "reads a copy of them": (
        "async",
        "reads a register",
        f"{FENCE} {PRODUCT} mov.b32 %r3, %r20; <|{DONE}>\n add.f32 %r2, %r3, %r3; !",
    ),
    "writes sums in flight": (
        "async",
        "writes a register",
        f"{FENCE} {PRODUCT} <|{DONE}>\n mov.b32 %r23, 0; !",
    ),
    "changes A in flight": (
        "async",
        "writes a register",
        f"{FENCE} {PRODUCT} <|{DONE}>\n add.u32 %r30, %r30, 1; !",
    ),
    "overwrites B in use": (
        "async",
        "wgmma",
        f"{FENCE} {PRODUCT} <|{DONE}>\n @%p0 st.shared.u32 [%s], 0; !\n {DONE}",
    ),
    "ends during a product": ("async", "in flight", f"{FENCE} {PRODUCT} !\n <|{DONE}>"),
    "no wgmma.fence": (
        "fence",
        "wgmma.fence",
        f"{FENCE} {PRODUCT} {DONE} mov.b32 %r20, 0; <|{FENCE}>\n {PRODUCT} !\n {DONE}",
    ),
    "no proxy fence, wgmma": (
        "fence",
        "proxy fence",
        f"st.shared.u32 [%r1], 0; <|fence.proxy.async;> bar.sync 0; {FENCE}\n {PRODUCT} !\n {DONE}",
    ),
    "no proxy fence, TMA": (
        "fence",
        "proxy fence",
        f"st.shared.u32 [%r1], 0; bar.sync 0; <|fence.proxy.async;>\n {STORE} !\n {STORED}",
    ),
    "half a warp at mma": ("divergence", "needs all its lanes", f"{ODD} <@%p2|> {MMA} !"),
    "a barrier in a branch": (
        "divergence",
        "skipped it",
        f"{ODD} @%p2 <bra AFTER|mov.u32 %r3, 0>; bar.sync 0; !\n AFTER: st.global.u32 [%d1], 0;",
    ),
    "a barrier in an uneven loop": (
        "divergence",
        "skipped it",
        "and.b32 %r2, %t, <3|0>;\n L: bar.sync 0; !\n add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 3; "
        "@%p1 bra L; @%p0 ret; st.global.u32 [%d1], %r2;",
    ),
    "two barriers": (
        "divergence",
        "diverged",
        f"{ODD} @%p2 <bar|barrier>.sync 0; @!%p2 <bar|barrier>.sync 0; !",
    ),
    "two collectives": (
        "divergence",
        "diverged",
        f"{ODD} @%p2 bar.warp.sync -1; @!%p2 <vote.sync.any.pred %p3, %p2,|bar.warp.sync> -1; !",
    ),
    "not in its own mask": ("divergence", "own lane", "shfl.sync.idx.b32 %r2, %t, 0, 31, <0xFFFF|-1>; !"),
    "lanes' descriptors": (
        "divergence",
        "descriptor",
        f"{ODD} selp.b64 %d2, <0x4000004000010042|0x4000004000010040>, 0x4000004000010040, %p2; "
        f"{FENCE} {PRODUCT.partition(';')[2]} !\n {DONE}",
    ),
    "threads that never come": ("deadlock", "never come", "bar.sync 1, <160|128>; !"),
    "bytes that never come": ("deadlock", "mbarrier", f"{MBARRIER} {EXPECT} <|{LOAD}>\n {WAIT} !"),
    "a flag that nobody sets": (
        "deadlock",
        "deadlock",
        "L: bar.sync 0; add.u32 %r3, %r3, 1; ld.volatile.global.u32 %r2, [%out + 4]; "
        "setp.ne.u32 %p1, %r2, <5|1>; @%p1 bra L; !",
    ),
    "no mbarrier": (
        "barrier",
        "initialised",
        f"<|{MBARRIER.strip()}>\n @%p0 mbarrier.arrive.shared.b64 _, [%r9]; !",
    ),
    "too many arrivals": (
        "barrier",
        "more arrivals",
        f"{MBARRIER} @%p0 mbarrier.arrive.shared.b64 _, [%r9], <2|1>; !",
    ),
    "trap": ("trap", "trapped", "setp.eq.u32 %p1, %t, <77|777>; @%p1 trap; !"),
}

FORGIVEN = {
    "a warp skips a barrier": "setp.lt.u32 %p1, %t, 32; @%p1 ret; bar.sync 0;",
    "an arrival is left over": "setp.lt.u32 %p1, %t, 32; @%p1 bar.arrive 1, 64;",
    "lanes return early": f"{ODD} @%p2 bra END; bar.sync 0; END: ret;",
    "a copy is left in flight": COPY,
    "a store is never committed": FILL + STORE.removesuffix(" cp.async.bulk.commit_group;"),
}


def launch(kernel):
    kernel(aligned_copy(np.arange(128, dtype=np.uint32)), grid=1, block=128, shared=16384)


def run(body, **options):
    launch(kernel_of(OWN + body, **options))


@pytest.mark.parametrize("name", CASES)
def test_a_mistake_is_found_and_its_correction_is_not(name):
    kind, words, text = CASES[name]
    wrong, right = (re.sub(r"<([^<>|]*)\|([^<>|]*)>", choice, text) for choice in (r"\1", r"\2"))
    unmarked = [re.sub(r"(?m) !$", "", each) for each in (wrong, right)]
    with pytest.raises(KernelFault, match=words) as caught:
        run(unmarked[0])
    fault = caught.value
    assert fault.kind == kind
    assert ptx_of(OWN + wrong).splitlines()[fault.line - 1].endswith(" !")
    assert f"thread {fault.thread}" in str(fault) and f"PTX line {fault.line}" in str(fault)
    with cpu.strict():
        run(unmarked[1])


@pytest.mark.parametrize("name", FORGIVEN)
def test_what_a_gpu_forgives_faults_only_if_strict(name):
    run(FORGIVEN[name])
    with cpu.strict(), pytest.raises(KernelFault):
        run(FORGIVEN[name])


def test_before_volta_lanes_need_no_barrier():
    out = np.zeros(32, np.uint32)
    body = f"{OWN} st.shared.u32 [%r1], %t; {neighbour(1)} st.global.u32 [%d1], %r3;"
    kernel_of(body, target="sm_60")(out, grid=1, block=32, shared=128)
    assert np.array_equal(out, np.arange(32) ^ 1)


def test_a_read_only_array_is_never_written():
    out = np.zeros(1, np.uint32)
    out.flags.writeable = False
    with pytest.raises(KernelFault, match="is read-only"):
        kernel_of("st.global.u32 [%out], 1;")(out, grid=1, block=1)
    assert out == 0


def test_the_fault_names_the_block_the_thread_and_the_source():
    out = np.zeros(100, np.float32)
    with pytest.raises(KernelFault, match=r"language\.cu:\d+, inlined at .*language\.cu:\d+") as caught:
        cuda_module("language.cu", "80", "-lineinfo").function("unguarded")(out, grid=2, block=(8, 8))
    fault = caught.value
    assert (fault.block, fault.thread) == ((1, 0, 0), (4, 4, 0))
    source = (KERNELS / "language.cu").read_text().splitlines()
    assert "the line that faults" in source[int(fault.source.rpartition(":")[2]) - 1]
    assert "st.global" in compile_cuda("language.cu", "80", "-lineinfo").splitlines()[fault.line - 1]


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("bytes_in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33"
)
def test_faults_and_refusals_leak_no_memory(monkeypatch):
    """The core leaves them by longjmp, which runs no destructor by itself."""
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", "1")
    texts = [text for kind, _, text in CASES.values() if kind != "deadlock"]  # which takes seconds
    kernels = [kernel_of(OWN + re.sub(r"(?m)<([^<>|]*)\|[^<>|]*>| !$", r"\1", text)) for text in texts]
    device, libc = cpu.CpuDevice.acting_as(parse_target("9.0")), ctypes.CDLL(None)
    refused = decoder.decode(ptx_of(OWN + "add.u32.absent %r1, %r1, 7;"))
    libc.mallinfo2.restype = MallocInfo

    def bytes_in_use_after(rounds):
        for _ in range(rounds):
            for kernel in kernels:
                with pytest.raises(KernelFault):
                    launch(kernel)
            with pytest.raises(UnsupportedError):
                device.load(refused)
        gc.collect()
        return libc.mallinfo2().bytes_in_use

    # Buffers that are kept for the next launch stop growing, but a leak would take 32 bytes in every round.
    sizes = [bytes_in_use_after(20) for _ in range(10)]
    assert min(after - before for before, after in itertools.pairwise(sizes)) < 20 * 16


def test_half_of_a_word_can_be_defined():
    body = "st.shared.u16 [%r1], 0; ld.shared.u32 %r2, [%r1]; mov.b32 {{%h0, %h1}}, %r2; "
    body += "red.global.add.noftz.f16 [%out], %h{};"
    run(body.format(0))
    with pytest.raises(KernelFault, match="undefined value"):
        run(body.format(1))


@pytest.mark.parametrize(("stored", "is_undefined"), [("%r4", True), ("%r5", False), ("%r6", False)])
def test_a_branch_that_only_chooses_passes_on_its_undefined_condition(stored, is_undefined):
    """Odd threads read unwritten memory. Only %r4 depends on the way taken, and %r6 hides it from them."""
    kernel = kernel_of(f"""{OWN} and.b32 %r7, %t, 1; setp.eq.u32 %p2, %r7, 0; @%p2 st.shared.u32 [%r1], 9;
        ld.shared.u32 %r2, [%r1]; setp.eq.u32 %p1, %r2, 9; @%p1 bra A;
        mov.u32 %r4, 2; mov.u32 %r5, %t; bra B;
        A: mov.u32 %r4, %t; mov.u32 %r5, %t;
        B: selp.u32 %r6, %r4, %t, %p2; st.global.u32 [%d1], {stored};""")
    out = np.zeros(32, np.uint32)
    if is_undefined:
        with pytest.raises(KernelFault, match=r"thread \(1, 0, 0\).*stores an undefined value"):
            kernel(out, grid=1, block=32, shared=128)
    else:
        kernel(out, grid=1, block=32, shared=128)
        assert np.array_equal(out, np.arange(32))
