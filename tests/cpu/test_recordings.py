"""The device does, bit for bit, what an H100 was recorded doing, and runs a kernel that was right on one."""

import json
from pathlib import Path

import numpy as np
import pytest

from ptxwheel import cpu, load_ptx
from tests.support.attention_inputs import qkv
from tests.support.cpu_programs import (
    HOPPER,
    aligned_copy,
    compile_cuda,
    copy_words,
    in_memory,
    kernel_of,
    load_registers,
    names,
    store_registers,
)
from tests.support.reference import BFLOAT16, assert_right

RECORDINGS = np.load(Path(__file__).with_name("h100.npz"))
CASES = json.loads(str(RECORDINGS["cases"]))


def body_of(case):
    """The recorded instruction. Its sources start at %r100 or in shared memory, and its results at %r0."""
    name = case["kernel"]
    if name.startswith("mma"):
        _, depth, kind = name.split("_")
        a = int(depth[1:]) // 4
        operands = names(0, 4), names(100, a), names(100 + a, a // 2), names(100 + a + a // 2, 4)
        return f"mma.sync.aligned.m16n8{depth}.row.col.f32.{kind}.{kind}.f32 {', '.join(operands)};"
    if name.startswith("ldmatrix"):
        form = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * ('trans' in name)}.shared.b16"
        return f"add.u32 %r100, %r100, %s; {form} {names(0, 4)}, [%r100];"
    if name == "stmatrix":
        return f"add.u32 %r100, %r100, %s; stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r100], {names(101, 4)};"
    if name == "movmatrix":
        return "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r100;"
    if name == "tma_load":
        return f"""add.u32 %r1, %s, 32768; setp.eq.u32 %p0, %t, 0;
            @%p0 mbarrier.init.shared.b64 [%r1], 1; bar.sync 0;
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r1], {16 * case["width"]};
            @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
                [%s], [%map, {{{case["column"]}, {case["row"]}}}], [%r1];
            WAIT: mbarrier.try_wait.parity.shared.b64 %p1, [%r1], 0; @!%p1 bra WAIT;"""
    a, transposes = (names(100, 4), "") if "_rs" in name else ("%d1", f"{int('trans_a' in name)}, ")
    return f"""cvt.u64.u32 %d0, %s; shr.u64 %d0, %d0, 4;
        add.u64 %d1, %d0, {case["desc_a"]}; add.u64 %d2, %d0, {case["desc_b"]}; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {names(0, 64)}, {a}, %d2, 0, 1, 1,
            {transposes}{int("trans_b" in name)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case["kernel"] for case in CASES])
def test_matches_the_h100(index):
    case, expected = CASES[index], RECORDINGS[f"out{index}"]
    threads = 128 if case["kernel"].startswith("wgmma") else 32
    registers = RECORDINGS.get(f"in{index}", np.zeros((threads, 1), np.uint32))
    matrix, width = aligned_copy(RECORDINGS["matrix"]), case.get("width", 16)
    layout = HOPPER.tensor_map((96, 40), (192,), (width // 2, 16), swizzle=0 if width == 16 else width)
    body = copy_words("image", 8192, True) + load_registers("given", 100, registers.shape[1]) + body_of(case)
    if case["kernel"] in ("stmatrix", "tma_load"):
        body += copy_words("out", expected.size, False)
    else:
        body += store_registers("out", 0, expected.size // threads)
    out, image = np.zeros_like(expected), RECORDINGS[case.get("image", "values")]
    arguments = out, image, registers, in_memory(layout.at(matrix.ctypes.data))
    with cpu.accessible(matrix), cpu.strict():
        kernel_of(body, ("out", "image", "given", "map"))(*arguments, grid=1, block=threads, shared=33 << 10)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("producer", [0, 1])
@pytest.mark.parametrize("causal", [False, True])
def test_an_attention_kernel_that_was_right_on_an_h100(producer, causal):
    ptx = compile_cuda("hopper_attention.cu", "90a", f"-DPRODUCER={producer}")
    q, k, v = map(aligned_copy, qkv(2, 512, 512, 1, 1, 128, dtype=BFLOAT16))
    layout = HOPPER.tensor_map((128, 1, 512, 2), q.strides[2::-1], (64, 1, 128, 1), dtype="bfloat16")
    out = np.full_like(q, np.nan)
    with cpu.accessible(q, k, v), cpu.strict():
        load_ptx(ptx, device="cpu").function("attention")(
            *(layout.at(each.ctypes.data) for each in (q, k, v)), out, 512, causal, 128**-0.5 * np.log2(np.e),
            grid=(4, 1, 2), block=256 + 128 * producer, shared=5 * 32768 + 1152,
        )  # fmt: skip
    assert_right(out, None, q, k, v, causal=causal)
