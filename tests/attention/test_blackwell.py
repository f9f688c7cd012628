"""What only the tcgen05 kernel has: halves that see different keys, a polynomial, and being an add-on."""

import numpy as np
import pytest

from ptxwheel import cpu, load_kernel
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.planning.addons import winner_when_smaller
from ptxwheel.fattn.planning.overrides import Winner
from ptxwheel.fattn.planning.summary import CallKind
from ptxwheel.fattn.tuning import Tuner
from tests.support.attention_inputs import boundaries, ints, normal, packed, paged, qkv
from tests.support.on_cpu import cpu_attention
from tests.support.reference import BFLOAT16, FLOAT16, check

MODULES = [f"tcgen05_{kind}_{size}" for kind in ("bf16", "f16") for size in (128, "128_rows512", 64)]


@pytest.mark.parametrize("arch", ["10.0", "10.3"])
@pytest.mark.parametrize("module", MODULES)
def test_every_module_is_right_with_no_spill_or_bank_conflict(monkeypatch, counts, arch, module):
    fattn = cpu_attention(monkeypatch, "10.0", arch, multiprocessors=4)
    fattn.override(module=module)
    size, dtype = int(module.split("_")[2]), BFLOAT16 if "bf16" in module else FLOAT16
    check(fattn, *qkv(1, 530, 700, 3, 1, size, dtype=dtype), causal=True, num_splits=1)
    (plan,) = fattn.plans
    assert (plan.tile.module, dict(plan.tile.constants)) == (module, {"POLYNOMIAL": arch == "10.0"})
    assert counts.bank_conflicts == fattn.info(module).function("attention").spill_bytes == 0


@pytest.mark.parametrize(
    ("group", "queries", "packed_heads"), [(4, 60, 4), (64, 3, 64), (7, 30, 1), (6, 100, 2), (256, 2, 128)]
)
def test_grouped_heads_share_a_tile_in_powers_of_two(blackwell, splits, group, queries, packed_heads):
    check(
        blackwell,
        *qkv(1, queries, 150, 2 * group, 2, blackwell.size),
        causal=True,
        sinks=normal(2 * group),
        num_splits=splits,
    )
    assert blackwell.plans[0].schedule.packed_heads == packed_heads


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [
        (512, 512, (0, 0)),
        (512, 300, (-1, 0)),
        (400, 1000, (130, 5)),
        (257, 520, (100, -1)),
        (600, 90, (9, 200)),
    ],
)
def test_each_half_of_a_tile_sees_its_own_keys(blackwell, splits, queries, keys, window):
    check(
        blackwell,
        *qkv(2, queries, keys, 1, size=blackwell.size),
        window=window,
        kv_starts=ints(0, 140),
        num_splits=splits,
    )


def test_a_half_skips_the_tiles_that_it_cannot_see(monkeypatch):
    fattn, counted = cpu_attention(monkeypatch, "10.0"), []
    fattn.override(family="tcgen05")
    for window in ((0, 0), None):
        with cpu.counting() as counts:
            fattn(*qkv(1, 256, 256, 1), window=window, num_splits=1)
        by_line = counts.instructions_by_line
        counted.append(sum(count for line, count in by_line.items() if line.opcode.startswith("tcgen05.mma")))
    assert counted == [2 * 12, 4 * 12]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_rising_scores_rescale_the_output(blackwell, dtype):
    q, k, v = qkv(1, 200, 900, 1, size=blackwell.size, dtype=dtype)
    q[0, ::3, 0, 0], k[0, :, 0, 0] = 8, np.arange(900) / 8
    check(blackwell, q, k, v, num_splits=1)


def test_a_row_may_pass_from_ordinary_scores_to_huge_ones(blackwell, splits):
    q, k, v = qkv(1, 400, 400, 1, size=blackwell.size, dtype=BFLOAT16)
    k = (k.astype(np.float32) * np.geomspace(1, 1e12, 400)[:, None, None]).astype(BFLOAT16)
    check(blackwell, q, k, v, causal=True, num_splits=splits)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_the_polynomial_is_accurate_where_it_takes_all_the_weight(blackwell, dtype):
    """Key 184 takes the polynomial. It passes the first tile's maximum by every fraction."""
    q, k, v = (np.zeros((1, length, 1, blackwell.size), dtype) for length in (256, 256, 256))
    q[0, :, 0, 0], q[0, :, 0, 1], v[0, 184] = np.linspace(0, 20, 256), 1, 1
    k[0, 1:, 0, 1], k[0, 184, 0, :2] = -400, (1, 0)
    check(blackwell, q, k, v, num_splits=1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("key", [3, 56, 128 + 95])
def test_a_visible_nan_or_infinite_score_shows_and_a_hidden_one_does_not(blackwell, splits, key, value):
    q, k, v = qkv(1, 300, 300, 1, size=blackwell.size)
    q[..., 0] = 1
    right = blackwell(q, k, v, causal=True, num_splits=splits)
    k[0, key, 0, 0] = value
    out, lse = blackwell(q, k, v, causal=True, num_splits=splits, return_lse=True)
    assert np.array_equal(out[0, :key], right[0, :key])
    assert np.isnan(out[0, key:]).all() and np.isnan(lse[0, 0, key:]).all()


def test_causal_tiles_are_dealt_in_pairs(blackwell):
    batch = blackwell.properties.multiprocessors
    check(blackwell, *qkv(batch, 1000, 1030, 1, size=blackwell.size), causal=True, num_splits=1)
    assert blackwell.plans[0].schedule.pairs_tiles


def test_many_items_of_one_tile_or_none(blackwell):
    """The scheduler is then as far ahead of the epilogue as it can be."""
    random = np.random.default_rng(0)
    queries, keys = random.choice([0, 1, 128, 140, 270], 30), random.choice([0, 0, 5, 128, 129], 30)
    q, k, v = qkv(30, 270, 129, 1, size=blackwell.size)
    bounds = {"cu_seqlens_q": boundaries(queries), "cu_seqlens_k": boundaries(keys)}
    check(
        blackwell, packed(q, queries), packed(k, keys), packed(v, keys), causal=True, num_splits=1, **bounds
    )
    assert blackwell.plans[0].counts_items


def test_nan_outside_a_sequence_is_ignored_and_a_wrong_length_gives_nan(blackwell, splits):
    q, k, v = qkv(3, 300, 300, 1, size=blackwell.size)
    options = {"kv_starts": ints(70, 0, 0), "kv_lengths": ints(200, 301, 3), "num_splits": splits}
    for tensor in (k, v):
        tensor[0, :70] = tensor[0, 200:] = tensor[2, 3:] = np.nan
    out = blackwell(q, k, v, **options)
    assert np.isnan(out[1]).all()
    options["kv_lengths"][1] = 300
    assert np.array_equal(check(blackwell, q, k, v, **options)[0][::2], out[::2])


def test_boundaries_that_are_out_of_order_give_nan(blackwell):
    q, k, v = qkv(3, 100, 50, 1, size=blackwell.size)
    assert np.isnan(blackwell(packed(q, [100] * 3), k, v, cu_seqlens_q=ints(0, 200, 100, 300))).all()


def test_its_log_sum_exp_serves_the_backward_pass(monkeypatch):
    fattn, tensors, gradients = cpu_attention(monkeypatch, "10.0"), qkv(1, 140, 140, 1), []
    for family in ("tcgen05", "prefill"):
        fattn.override(family=family)
        out, lse = fattn(*tensors, causal=True, return_lse=True)
        gradients.append(fattn.backward(tensors[0], *tensors, out, lse, causal=True))
    np.testing.assert_allclose(*gradients, atol=4e-3, rtol=2e-3)


def test_other_calls_keep_the_usual_kernels(monkeypatch):
    fattn = cpu_attention(monkeypatch, "10.0")
    q, k, v = qkv(1, 130, 32, 1)
    *caches, table = paged(k, v, 16)
    for override in ({}, {"rows": 256}):
        fattn.override(**override)
        fattn(q, k, v)
        assert fattn.plans[-1].tile.family == "prefill"
    fattn.override(family="tcgen05")
    check(fattn, *qkv(1, 130, 32, 1, size=96))
    check(fattn, *qkv(1, 130, 32, 1, size=128, v_size=64))
    check(fattn, q, *caches, block_table=table, kv_lengths=ints(32))
    for options in (
        {"softcap": 9.0},
        {"scale": -0.1},
        {"mask": np.arange(32) > 3},
        {"dropout": 0.5, "seed": 1},
    ):
        check(fattn, q, k, v, **options)
    assert {plan.tile.family for plan in fattn.plans} == {"prefill"}


@pytest.mark.parametrize(
    ("arch", "forced", "target", "has_it"),
    [
        ("10.0", "", "10.0", True),
        ("10.3", "", "10.0", True),
        ("10.0", "8.0", "8.0", False),
        ("10.1", "", "10.0", False),
        ("11.0", "", "10.0", False),
        ("12.0", "", "12.0", False),
    ],
)
def test_it_changes_no_gpus_target_or_oldest_driver(monkeypatch, arch, forced, target, has_it):
    monkeypatch.setenv("PTXWHEEL_TARGET", forced)
    fattn = load_kernel("fattn", arch=arch)
    assert (fattn.target, sorted(fattn.addons)) == (target, MODULES * has_it)
    assert fattn.bundle.oldest_cuda(target) <= (12, 8)
    assert bool(fattn.planner.addon_tiles(Features("float16"), 64, 64)) == has_it
    assert not {name for name, _ in fattn.modules_for()} & {*MODULES} and not {*fattn.modules} & {*MODULES}


def test_a_win_counts_for_larger_calls_up_to_a_loss():
    kind = CallKind("float16", 64, 64, 8, 2, "", True, 0, batch=1, queries=256, keys=256)
    won, lost = (Winner(module, 256, 2, 1, 8) for module in ("tcgen05_f16_64", "prefill_f16_64"))
    table = {kind: won, kind._replace(queries=4096, keys=4096): lost}
    assert winner_when_smaller(table, kind._replace(batch=8, queries=512, keys=8192)) == won.module
    for change in ({"queries": 128}, {"queries": 8192, "keys": 8192}, {"heads": 4}, {"causal": False}):
        assert not winner_when_smaller(table, kind._replace(**change))


@pytest.mark.slow
def test_after_tuning_it_serves_batches_and_is_warmed(monkeypatch, tmp_path):
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("PTXWHEEL_TUNING", raising=False)
    fattn, model = (
        cpu_attention(monkeypatch, "10.0", multiprocessors=2),
        {"dtype": "float16", "head_size": 64},
    )
    (result,) = Tuner(fattn, **model, heads=2, causal=True, batch=0, prefill=256).run()
    assert [each.outcome for each in result.verdicts] == [
        "faster"
    ] and result.best.plan.tile.family == "tcgen05"
    assert "tcgen05_f16_64" in dict(fattn.modules_for(**model))
    q, k, v = qkv(3, 300, 300)
    for lengths, family in (([300, 200, 260], "tcgen05"), ([300, 1, 1], "prefill")):
        bounds = {"cu_seqlens_q": boundaries(lengths), "max_seqlen_q": 300}
        check(fattn, packed(q, lengths), k, v, causal=True, **bounds)
        assert fattn.plans[-1].tile.family == family
