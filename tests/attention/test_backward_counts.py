"""What the backward pass costs, as the CPU device counts it and as the planner lays it out."""

import numpy as np
import pytest

from ptxwheel import cpu
from ptxwheel.devices import nominal_device
from ptxwheel.fattn.check.backward import BackwardCall
from ptxwheel.fattn.check.layout import contiguous_view
from ptxwheel.fattn.planning.backward import plan_backward
from ptxwheel.targets import parse_target
from tests.support.attention_inputs import qkv, same_bits
from tests.support.gradient_reference import check_backward
from tests.support.on_cpu import cpu_attention
from tests.support.shipped import exports


def products(fattn, queries, keys, size=64, **options):
    """How many matrix instructions of 16 x 8 x 16 a backward call runs."""
    q, k, v = qkv(1, queries, keys, 1, 1, size)
    with cpu.counting() as counts:
        fattn.backward(q, q, k, v, q, np.full((1, 1, queries), 9, np.float32), **options)
    lines = counts.instructions_by_line.items()
    return sum(count for line, count in lines if line.opcode.startswith("mma") and "bf16" not in line.opcode)


def five_products(area, size=64):
    return 5 * area * size // (16 * 8 * 16)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_tile_takes_five_products(host, deterministic):
    assert products(host, 128, 256, 128, deterministic=deterministic) == five_products(128 * 256, 128)


def test_hidden_tiles_are_skipped(host):
    documents = np.arange(512)[:, None] // 128 == np.arange(512) // 128
    for options, tiles in [
        ({"causal": True}, 10),
        ({"window": (128, 0)}, 7),
        ({"mask": documents}, 4),
        ({"mask": host.prepare_mask(documents)}, 4),
        ({"kv_lengths": np.int32([100])}, 4),
    ]:
        assert products(host, 512, 512, **options) == five_products(tiles * 128 * 128), options.keys()


@pytest.mark.parametrize("group", [1, 2])
def test_a_mask_is_followed_over_more_tiles_than_a_warp_looks_up_at_once(monkeypatch, group):
    fattn = cpu_attention(monkeypatch, "8.6", multiprocessors=1)
    mask = np.zeros((group, 2200, 1), bool)
    mask[-1, :9], mask[0, -3:] = True, True
    check_backward(fattn, *qkv(1, 2200, 20, group, 1, 128), mask=mask, prepared=True)
    assert [plan.splits for plan in fattn.backward_plans] == [1]


def test_deterministic_bits_do_not_depend_on_the_order_of_blocks(monkeypatch):
    fattn = cpu_attention(monkeypatch, "8.6", multiprocessors=4)
    tensors, results = qkv(1, 1300, 500, 1, 1), []
    for threads in "124":
        monkeypatch.setenv("PTXWHEEL_CPU_THREADS", threads)
        out, lse = fattn(*tensors, return_lse=True)
        results.append(fattn.backward(tensors[0], *tensors, out, lse, deterministic=True))
    (plan,) = fattn.backward_plans
    assert plan.splits > 1 and 1 < plan.dq_copies < 500 / plan.tile.keys
    assert all(all(map(same_bits, results[0], each)) for each in results[1:])
    check_backward(fattn, *tensors, deterministic=True)


def plan_on_h100(batch, length, heads, kv_heads, deterministic=False, keys=None):
    q = contiguous_view((batch, length, heads, 128), "bfloat16")
    k = contiguous_view((batch, keys or length, kv_heads, 128), "bfloat16")
    views = {"q": q, "out": q, "d_out": q, "k": k, "v": k}
    views["lse"] = contiguous_view((batch, heads, length), "float32")
    call = BackwardCall(views, {"causal": keys is None}, None, deterministic, False)
    return plan_backward(call, exports("9.0a"), nominal_device(parse_target("9.0")))


@pytest.mark.parametrize("length", [2**12, 2**16, 2**20])
def test_memory_is_linear_in_the_length(length):
    q_bytes = length * 32 * 128 * 2
    assert sum(plan_on_h100(1, length, 32, 8).workspace) == q_bytes * 2 + length * 32 * 12 + (8 + 1) * 16 + 4
    assert sum(plan_on_h100(1, length, 32, 8, deterministic=True).workspace) <= 14 * q_bytes


def test_the_longest_causal_tiles_start_first():
    plan = plan_on_h100(1, 4096, 32, 8)
    assert plan.section_ranges == plan.key_ranges


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("length", "heads", "keys"), [(2048, 32, None), (16384, 8, 77)])
def test_one_kv_head_still_fills_the_gpu(length, heads, keys, deterministic):
    assert plan_on_h100(1, length, heads, 1, deterministic, keys).grid[0] >= (64 if keys else 120)
