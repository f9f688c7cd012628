"""What is particular to Hopper's backward pass: when it runs, each of its tiles, and its machine code."""

import re
import subprocess

import numpy as np
import pytest

from ptxwheel import cpu, load_kernel
from ptxwheel.fattn.check.features import Element, ScoreForm
from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.fake_driver import find_ptxas
from tests.support.gradient_reference import assert_right_gradients, check_backward
from tests.support.machines import load_attention, on_machine
from tests.support.on_cpu import cpu_attention
from tests.support.reference import BFLOAT16, FLOAT16

pytestmark = pytest.mark.ptx_only

HEADS = [(64, 64), (128, 128), (192, 128), (256, 256)]


@pytest.fixture(params=[on_machine("cpu", "9.0a"), on_machine("gpu", "9.0a")])
def hopper(request, monkeypatch):
    return load_attention(monkeypatch, *request.param)


def module_of(fattn):
    return fattn.backward_plans[-1].tile.module


def ran_on_wgmma(fattn):
    return module_of(fattn).startswith("backward_wgmma")


@pytest.mark.slow
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_each_tile_with_every_option(hopper, heads, dtype):
    visible = np.random.default_rng(0).random((3, 150, 170)) < 0.8
    options = {"window": (90, 20), "alibi_slopes": np.float32([0.02, 0.1, 0]), "kv_starts": ints(7)}
    options |= {"mask": np.where(visible, normal(*visible.shape), -np.inf), "dropout": 0.2, "seed": 5}
    options |= {"softcap": 3.0} if dtype == FLOAT16 else {"prepared": True}
    check_backward(hopper, *qkv(1, 150, 170, 3, 1, *heads, dtype), **options)
    assert ran_on_wgmma(hopper)


@pytest.mark.slow
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_each_tile_keeps_other_sequences_out(hopper, heads):
    """Each tile of the outer sequences that overhangs its end reads the NaN of its neighbour."""
    q, k, v = (each[0] for each in qkv(1, 300, 300, 2, 1, *heads))
    d_out, starts = normal(300, 2, heads[1]), ints(0, 141, 190, 297)
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "causal": True}
    clean = check_backward(hopper, q, k, v, d_out=d_out, deterministic=True, **options)
    for each in (q, k, v, d_out):
        each[141:190] = each[297:] = np.nan
    results = hopper(q, k, v, return_lse=True, **options)
    found = hopper.backward(d_out, q, k, v, *results, deterministic=True, **options)
    outer = np.r_[:141, 190:300]
    assert all(same_bits(a[outer], b[outer]) for a, b in zip(clean, found, strict=True))
    assert ran_on_wgmma(hopper)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_each_tile_takes_the_maxima_of_huge_scores_from_the_right_rows(hopper, heads):
    q, k, v = qkv(1, 150, 70, 2, 1, *heads)
    d_out = normal(1, 150, 2, heads[1])
    dq, dk, dv = hopper.backward(d_out, q, k, v, *hopper(q, k, v, scale=1e6, return_lse=True), scale=1e6)
    scores = np.einsum("qhd,kd->qhk", q[0].astype(np.float64), k[0, :, 0])
    right = np.einsum("qhk,qhd->kd", scores == scores.max(-1, keepdims=True), d_out[0].astype(np.float64))
    np.testing.assert_allclose(dv[0, :, 0], right, rtol=2**-10, atol=1e-5)
    assert not dq.any() and not dk.any() and ran_on_wgmma(hopper)


@pytest.mark.parametrize("size", [64, 192, 256])
def test_a_deterministic_block_takes_several_key_tiles_of_which_some_are_hidden(monkeypatch, size):
    fattn = cpu_attention(monkeypatch, "9.0a", multiprocessors=1)
    mask = np.arange(400) // 128 != 1
    check_backward(
        fattn, *qkv(1, 130, 400, 1, 1, size, min(size, 128)), mask=mask, prepared=True, deterministic=True
    )
    assert ran_on_wgmma(fattn) and fattn.backward_plans[-1].work_items == 1


def test_deterministic_bits_do_not_depend_on_which_block_claims_an_item(monkeypatch):
    tensors, results = qkv(3, 130, 300, 2, 1, 128), []
    fattn = cpu_attention(monkeypatch, "9.0a", multiprocessors=4)
    fattn.override(module="backward_wgmma_f16_128", splits=2)
    for threads in "13":
        monkeypatch.setenv("PTXWHEEL_CPU_THREADS", threads)
        results.append(check_backward(fattn, *tensors, causal=True, deterministic=True))
    (plan,) = fattn.backward_plans
    assert plan.work_items > plan.grid[0] == 4 and all(map(same_bits, *results))


def test_what_tma_cannot_read_runs_on_mma_sync(hopper):
    q, k, v = qkv(2, 70, 70, 2, 1)
    for tensors in [
        (q[:, ::-1], k, v),
        (np.broadcast_to(q[:, :, :1], q.shape), k, v),
        (q, np.broadcast_to(k[:1], k.shape), v),
        (q, k, v[..., ::-1]),
    ]:
        check_backward(hopper, *tensors)
        assert module_of(hopper).startswith("backward_mma")


def test_a_d_out_that_tma_cannot_read_is_copied(hopper):
    q, k, v = qkv(2, 70, 70, 2, 1)
    for d_out in (q[:, ::-1], np.broadcast_to(q[:1, :1], q.shape), np.broadcast_to(np.float16(1), q.shape)):
        check_backward(hopper, q, k, v, d_out=d_out)
        assert ran_on_wgmma(hopper)


def test_few_queries_of_many_heads_run_on_mma_sync(hopper):
    check_backward(hopper, *qkv(1, 4, 70, 16, 1, 128))
    assert module_of(hopper).startswith("backward_mma")


def test_an_override_names_the_module_and_the_splits(hopper):
    for module, splits in [
        ("backward_mma_128", 2),
        ("backward_wgmma_f16_128", 3),
        ("backward_wgmma_f16_128", 1),
    ]:
        hopper.override(module=module, splits=splits)
        check_backward(hopper, *qkv(1, 190, 70, 2, 1, 128))
        assert (module_of(hopper), hopper.backward_plans[-1].splits) == (module, splits)


def test_a_tile_takes_five_products_and_hidden_ones_none(monkeypatch):
    fattn = cpu_attention(monkeypatch, "9.0a")
    q, k, v = qkv(1, 512, 512, 1, 1, 128)
    documents = np.arange(512)[:, None] // 128 == np.arange(512) // 128
    for options, tiles in [({"causal": True}, 10), ({"window": (128, 0)}, 7), ({"mask": documents}, 4)]:
        out, lse = fattn(q, k, v, return_lse=True, **options)
        with cpu.counting() as counts:
            gradients = fattn.backward(q, q, k, v, out, lse, **options)
        assert_right_gradients(gradients, q, q, k, v, **options)
        lines = counts.instructions_by_line.items()
        shapes = [(re.search(r"m64n(\d+)k16", line.opcode), count) for line, count in lines]
        assert sum(16 * int(shape[1]) * 16 * count for shape, count in shapes if shape) == 5 * tiles * 128**3


@pytest.mark.slow
@pytest.mark.parametrize("head", ["64", "64_halves", "128", "192", "256"])
def test_no_option_spills_or_serialises_the_products(tmp_path, head):
    fattn, source = load_kernel("fattn", arch="9.0"), tmp_path / "module.ptx"
    for dtype, constants in [
        ("bf16", {"MASK": Element.sparse, "LOWER_BOUND": True}),
        ("f16", {"MASK": Element.float32, "SCORE_FORM": ScoreForm.CAPPED, "ALIBI": True, "DROPS": True}),
    ]:
        source.write_text(fattn.ptx(f"backward_wgmma_{dtype}_{head}", **constants))
        command = [find_ptxas(), "-v", "-arch=sm_90a", source, "-o", tmp_path / "module.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in report and "Performance Loss" not in report, report
