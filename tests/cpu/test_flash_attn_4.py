"""flash-attn-4's kernels for 10.0a. They are right on a B200, so the CPU device must agree with them."""

import os
import shutil

import ml_dtypes
import numpy as np
import pytest

from tests.support.attention_inputs import normal, qkv
from tests.support.flash_attn_4 import Case, recorded
from tests.support.gradient_reference import assert_right_gradients
from tests.support.mutations import faults_without
from tests.support.reference import assert_right, reference

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("FLASH_ATTN_4_PYTHON" not in os.environ, reason="FLASH_ATTN_4_PYTHON is not set"),
]
LENGTH = 600


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("flash-attn-4")


def inputs(head_dim):
    """Later keys are larger, so that the sums in tensor memory have to be rescaled."""
    q, k, v = qkv(1, LENGTH, LENGTH, 1, size=head_dim, dtype=ml_dtypes.bfloat16)
    return {"q": q, "k": (k * np.linspace(1, 12, LENGTH)[:, None, None]).astype(k.dtype), "v": v}


@pytest.mark.parametrize(
    ("head_dim", "causal", "instruction"),
    [
        (64, False, "tcgen05.mma.cta_group::1"),
        (128, True, "clusterlaunchcontrol.try_cancel"),
        (128, False, "tcgen05.mma.cta_group::2"),
        (256, True, "tcgen05.mma.cta_group::2"),
    ],
)
def test_forward(folder, head_dim, causal, instruction):
    recording, given = recorded(Case("10.0", head_dim, causal, length=LENGTH), folder), inputs(head_dim)
    assert instruction in (recording.folder / "0.ptx").read_text()
    results = recording.run(**given)
    assert_right(results["out"], results["lse"], **given, causal=causal)


def test_backward(folder):
    given = inputs(128)
    out, lse = reference(**given, causal=True)
    d_out = normal(*out.shape, dtype=ml_dtypes.bfloat16, seed=3)
    recording = recorded(Case("10.0", 128, causal=True, backward=True, length=LENGTH), folder)
    results = recording.run(**given, out=out, lse=lse, d_out=d_out)
    assert_right_gradients([results[name] for name in ("dq", "dk", "dv")], d_out, **given, causal=True)


def test_a_missing_wait_or_fence_is_found(folder, tmp_path):
    case = Case("10.0", 128, causal=True, length=LENGTH)
    shutil.copytree(recorded(case, folder).folder, tmp_path / case.name)
    recording, given = recorded(case, tmp_path), inputs(128)
    ptx = (recording.folder / "0.ptx").read_text()

    def run(edited):
        (recording.folder / "0.ptx").write_text(edited)
        recording.run(**given)

    for opcode in "tcgen05.wait::st", "tcgen05.dealloc", "cp.async.bulk.wait_group":
        assert all(kinds := faults_without(opcode, ptx, run)) and kinds, opcode
    # One follows each tile of the output. The others follow reads, which a barrier alone orders.
    assert faults_without("fence.proxy.async", ptx, run).count("fence") == 2
