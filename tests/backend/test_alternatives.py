"""PTXWHEEL_ASM_SINCE: inline assembly that differs between targets, from one compile."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import load_ptx
from tests.support.projects import CHECKOUT, assert_mentions, stored


def choosing(*calls):
    return f"""
        #include <ptxwheel.cuh>
        #define HOPPER 900
        extern "C" __global__ void k(int* p) {{ asm({" ".join(calls)} : "=r"(*p)); }}
    """


def test_each_target_gets_its_text_from_one_compile(sample, compiles):
    sample.kernel(choosing('PTXWHEEL_ASM_SINCE(HOPPER, "mov.s32 %0, 9;", "mov.s32 %0, 8;")'))
    bundle = sample.bundle(archs="8.0 8.9 9.0 9.0a 12.0")
    assert [stored(bundle, target=target) for target in bundle.targets] == [8, 8, 9, 9, 9]
    assert len(compiles) == 1
    assert stored(sample.bundle(archs="9.0"), target="9.0") == 9


def test_each_text_is_checked_only_on_its_own_targets(sample):
    sample.kernel(choosing('"mov.s32 %0, 1;" PTXWHEEL_ASM_SINCE(900, "griddepcontrol.wait;", "")'))
    assert [sample.bundle(archs="8.0 9.0").info(t, "k").ptx_version for t in ("8.0", "9.0")] == [
        (7, 0),
        (7, 8),
    ]
    sample.kernel(choosing('"mov.s32 %0, 1;" PTXWHEEL_ASM_SINCE(860, "griddepcontrol.wait;", "")'))
    assert_mentions(sample.error(archs="8.0 8.6 9.0"), "target 8.6", "griddepcontrol")


@pytest.mark.parametrize(
    "arguments", ['90, "", ""', '9.0, "", ""', 'sm_90, "", ""', '900, "", PTXWHEEL_ASM_SINCE(800, "", "")']
)
def test_a_wrong_use_fails_the_build(sample, arguments):
    assert_mentions(sample.kernel(choosing(f"PTXWHEEL_ASM_SINCE({arguments})")).error(), "such as 900")


def test_attention_converts_every_e4m3_value_on_either_side_of_9_0(sample):
    shutil.copytree(CHECKOUT / "kernels/fattn", sample.root / "fattn")
    source = """
        #include "ptx/packed.cuh"
        extern "C" __global__ void k(const unsigned* words, uint2* f16, uint2* bf16) {
          const unsigned word = words[threadIdx.x];
          f16[threadIdx.x] = {e4m3_pair<false, 0>(word), e4m3_pair<false, 1>(word)};
          bf16[threadIdx.x] = {e4m3_pair<true, 0>(word), e4m3_pair<true, 1>(word)};
        }
    """
    bundle = sample.kernel(source, 'include = ["../../fattn"]').bundle(archs="8.0 9.0")
    values = np.arange(256, dtype=np.uint8)
    for target in ("8.0", "9.0"):
        assert ("e4m3x2" in bundle.ptx(target, "k")) == (target == "9.0")
        f16, bf16 = np.zeros((2, 256), np.uint16)
        load_ptx(bundle.ptx(target, "k"), device="cpu").function("k")(values, f16, bf16, grid=1, block=64)
        for result in (f16.view(np.float16), bf16.view(ml_dtypes.bfloat16)):
            np.testing.assert_array_equal(
                np.float32(result), np.float32(values.view(ml_dtypes.float8_e4m3fn))
            )
