"""The emulated GPU does what an H100 was recorded doing, and catches the faults that it claims to."""

import ctypes
import functools
import json
import struct

import ml_dtypes
import numpy as np
import pytest

from tests.harness import compiler
from tests.harness.program import KernelFault, Program
from tests.harness.scope import numpy_view, region
from tests.harness.tensor_map import HostTensorMap

RECORDINGS = np.load(compiler.HERE / "h100.npz")
CASES = json.loads(str(RECORDINGS["cases"]))
WARP_INSTRUCTIONS = ("mma_k16_f16", "mma_k16_bf16", "mma_k8_f16", "ldmatrix", "ldmatrix_trans", "stmatrix")


def is_a_form_the_kernels_use(case):
    if case["kernel"] in ("wgmma_ss", "wgmma_rs_trans_b"):
        return case["desc_b"] >> 62 == 1  # the 128-byte swizzle
    return case["kernel"] in WARP_INSTRUCTIONS or case.get("width") == 128


USED = [index for index, case in enumerate(CASES) if is_a_form_the_kernels_use(case)]


@functools.cache
def program(name):
    return Program(compiler.HERE / name, {})


def test_every_emulated_instruction_has_a_recording():
    recorded = {CASES[index]["kernel"].replace("tma_load", "tma_load_128") for index in USED}
    assert recorded == set(program("probes.cu").parameter_bytes)


@pytest.mark.parametrize("index", USED, ids=[CASES[index]["kernel"] for index in USED])
def test_matches_the_h100(index):
    case, expected = CASES[index], RECORDINGS[f"out{index}"]
    matrix, image = RECORDINGS["matrix"], RECORDINGS[case.get("image", "values")]
    registers, out = RECORDINGS.get(f"in{index}", image), np.zeros_like(expected)
    tensor_map = HostTensorMap(0, (96, 40, 1, 1), (192, 192, 192), (64, 16, 1, 1)).at(matrix.ctypes.data)
    operands = case.get("desc_a", case.get("column")), case.get("desc_b", case.get("row"))
    block = tensor_map + struct.pack("5Q24x", *(a.ctypes.data for a in (image, registers, out)), *operands)
    kernel = case["kernel"].replace("tma_load", "tma_load_128")
    threads = 128 if kernel.startswith("wgmma") else 32
    program("probes.cu").launch(
        kernel, block, (1, 1, 1), (threads, 1, 1), 34 << 10, [region(numpy_view(matrix), False)]
    )
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_matches_numpys(dtype):
    narrow = compiler.machine().narrow
    narrow.argtypes, narrow.restype = [ctypes.c_float, ctypes.c_bool], ctypes.c_uint16
    exact = np.arange(0x7C00, dtype=np.uint16).view(dtype).astype(np.float32)
    ties = exact[:-1] / 2 + exact[1:] / 2
    values = np.concatenate(
        [exact, -ties, np.nextafter(ties, np.float32(np.inf)), np.float32([65519, 65520, np.inf])]
    )
    with np.errstate(over="ignore"):
        expected = values.astype(dtype).view(np.uint16)
    assert [narrow(value, dtype != np.float16) for value in values.tolist()] == expected.tolist()


def run_fault(kernel, seed=0):
    words = np.arange(128, dtype=np.uint32)
    regions = [region(numpy_view(words), True)]
    block = struct.pack("Q", words.ctypes.data)
    program("faults.cu").launch(kernel, block, (1, 1, 1), (128, 1, 1), 32768, regions, seed=seed)
    return words


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("reads_past_the_end", "thread 127: global memory out of bounds"),
        ("reads_misaligned", "misaligned access of 16 bytes"),
        ("writes_past_shared_memory", "shared memory out of bounds"),
        ("one_warp_skips_a_barrier", "deadlock: waits for a barrier"),
        ("lanes_diverge", "while other lanes of the warp are at"),
        ("expects_bytes_that_never_come", "deadlock: waits for an mbarrier"),
        ("forgets_the_proxy_fence", "no proxy fence"),
        ("overwrites_an_operand_in_use", "written while wgmma or TMA could be reading"),
        ("touches_sums_in_flight", "sums changed before its wait"),
    ],
)
def test_a_fault_fails_the_launch(kernel, message):
    with pytest.raises(KernelFault, match=message):
        run_fault(kernel)


@pytest.mark.parametrize("kernel", ["reads_a_copy_before_its_wait", "forgets_a_barrier"])
def test_a_race_reads_poison_in_any_order_of_warps(kernel):
    assert all((run_fault(kernel, seed) == 0xFFFFFFFF).any() for seed in range(8))
