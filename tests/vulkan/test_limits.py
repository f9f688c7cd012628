"""Attention on devices with small limits, or with drivers that have faults."""

import sys

import numpy as np
import pytest

import ptxwheel
from ptxwheel.fattn.vulkan import functions
from ptxwheel.fattn.vulkan.tiles import matrices_of
from ptxwheel.vulkan import api, asarray
from ptxwheel.vulkan.context import Context
from tests.support.attention_inputs import boundaries, ints, normal, packed, qkv, same_bits
from tests.support.commands import attempt
from tests.support.on_vulkan import adapter, device_name, vulkan_attention
from tests.support.reference import FLOAT16, assert_right, check

pytestmark = pytest.mark.vulkan
each_family = pytest.mark.parametrize("family", ["decode", "prefill", "matrix"], ids="vulkan-{}".format)


@pytest.fixture
def submissions(monkeypatch):
    counted, execute = [], Context.execute
    monkeypatch.setattr(Context, "execute", lambda *arguments: counted.append(execute(*arguments)))
    return counted


@each_family
def test_sums_are_not_kept_in_fp16(attention, family):
    attention.override(family=family)
    q, k, v = qkv(1, 2, 4096, 1)
    assert (attention(np.zeros_like(q), k, np.full_like(v, 1000), num_splits=1) == 1000).all()


@each_family
@pytest.mark.parametrize("visible", [slice(None), slice(-1, None), slice(0)], ids=["all", "last", "none"])
def test_a_cap_on_very_large_scores(attention, family, visible):
    attention.override(family=family)
    q, k, v = qkv(1, 2, 200, 1)
    q[...], k[...], mask = 20, np.resize([20, -20], 200)[:, None, None], np.zeros(200, bool)
    mask[visible] = True
    check(attention, q, k, v, softcap=30.0, mask=mask)


def test_a_large_cap_keeps_the_digits_of_small_scores(attention):
    tensors = qkv(1, 2, 200, 1)
    assert_right(attention(*tensors, softcap=1e6), None, *tensors)


def test_a_grid_of_only_four_workgroups(monkeypatch):
    attention = vulkan_attention(monkeypatch, largest_grid=(4, 4, 4))
    q, k, v = qkv(5, 330, 330, 5)
    check(attention, q, k, v, mask=np.tri(330, dtype=bool), prepared=True, num_splits=5)
    ends = boundaries([70] * 5)
    check(attention, *(packed(each, [70] * 5) for each in (q, k, v)), cu_seqlens_q=ends, cu_seqlens_k=ends)
    caches = np.zeros((2, *k.shape), FLOAT16)
    attention.append(*caches, k[:, :5], v[:, :5], ints(*[0] * 5))
    assert same_bits(caches[1, :, :5], v[:, :5])
    part = attention(q[:, :5], k, v, return_lse=True)
    assert same_bits(attention.merge(*zip(part, part, strict=True))[0], part[0])


@pytest.mark.parametrize("kib", [16, 32, 48, 64])
@pytest.mark.parametrize("size", [64, 128, 256, pytest.param(576, marks=pytest.mark.slow)])
def test_any_amount_of_shared_memory(monkeypatch, kib, size):
    attention = vulkan_attention(monkeypatch, shared_bytes=kib << 10)
    check(attention, *qkv(1, 70, 90, 1, 1, size, min(size, 512)))
    assert attention.plans[-1].tile.shared_bytes <= kib << 10


def test_a_tile_that_does_not_fit_never_reaches_the_driver(monkeypatch):
    attention = vulkan_attention(monkeypatch, shared_bytes=16 << 10)
    with pytest.raises(ptxwheel.UnsupportedError, match=r"needs [\d,]+ bytes of shared memory.* has 16,384"):
        attention.module("prefill", ROWS=64, K_HEAD=256)


def test_long_work_goes_in_several_submissions(monkeypatch, submissions):
    tensors = qkv(1, 400, 400)
    whole = vulkan_attention(monkeypatch)(*tensors, num_splits=1)
    assert len(submissions) == 1
    monkeypatch.setattr(functions, "_FLOPS_IN_A_SUBMISSION", {True: 1e7, False: 1e7})
    assert same_bits(vulkan_attention(monkeypatch, multiprocessors=1)(*tensors, num_splits=1), whole)
    assert len(submissions) > 6


def test_a_submission_is_sized_for_the_longest_sequence_that_a_packed_batch_could_have(attention):
    q, k, v = (each[0] for each in qkv(1, 64, 4096 + 63, 1))
    check(attention, q, k, v, cu_seqlens_q=boundaries([1] * 64), cu_seqlens_k=boundaries([4096] + [1] * 63))
    assert attention.plans[-1].key_tiles * attention.plans[-1].tile.keys >= 4096


@pytest.mark.parametrize("family", ["decode", "prefill"])
def test_one_split_over_very_many_keys(attention, family):
    attention.override(family=family)
    keys = 600_000
    q, k, v = (np.zeros((1, length, 1, 8), FLOAT16) for length in (1, keys, keys))
    v[0, -keys // 4 :] = 1
    assert (attention(q, k, v, num_splits=1) == 0.25).all()


def test_a_pool_larger_than_a_descriptor_could_bind(attention):
    q, k, _ = qkv(1, 1, 32, 1)
    pool = np.zeros((80_000, 16, 1, 64), FLOAT16)  # 164 MB
    pool[[0, -1]] = k.reshape(2, 16, 1, 64)
    pool, table = asarray(pool, device_name()), ints([0, 79_999])
    out = attention(q, pool, pool, block_table=table)
    assert_right(out, None, q, k, k)


def test_an_array_larger_than_any_allocation_is_refused(monkeypatch):
    attention = vulkan_attention(monkeypatch, largest_allocation=1 << 20)
    with pytest.raises(ptxwheel.UnsupportedError, match=r"allocates at most 1,048,576 at once. Divide"):
        attention(*qkv(1, 1, 5000))


@pytest.mark.parametrize("fault", ["subgroup size", "compiler"], ids="vulkan-matrix with a wrong {}".format)
def test_matrices_that_fail_the_probe_are_not_used(monkeypatch, caplog, fault):
    real = matrices_of(adapter()).subgroup_size
    attention = vulkan_attention(
        monkeypatch, name=fault, kind="integrated", granted_subgroup_sizes=(2 * real,)
    )
    create = api.Instance.create

    def create_wrongly(instance, name, *arguments):
        stage = arguments[3].stage if name == "vkCreateComputePipelines" else None
        if stage and stage.pNext and fault == "compiler":
            raise ptxwheel.DriverError("failed", "VK_ERROR_UNKNOWN")
        if stage:
            stage.pNext = None  # as a driver that runs another size than it granted
        return create(instance, name, *arguments)

    monkeypatch.setattr(api.Instance, "create", create_wrongly)
    check(attention, *qkv(1, 70, 90))
    assert attention.plans[-1].tile.family == "prefill" and "failed a test" in caplog.text


@pytest.mark.parametrize("kind", ["integrated"], ids=["vulkan-matrix"])
def test_a_gpu_takes_matrices_that_pass_the_probe(monkeypatch, kind):
    attention = vulkan_attention(monkeypatch, kind=kind)
    check(attention, *qkv(1, 70, 90))
    assert attention.plans[-1].tile.family == "matrix"


@pytest.mark.parametrize("vendor", ["AMD", "Intel"])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.slow
def test_every_tile_that_a_gpu_would_get(monkeypatch, vendor, size):
    attention = vulkan_attention(monkeypatch, kind="integrated", vendor=vendor, least_subgroup_size=16)
    tensors = qkv(1, 35, 200, 2, 1, size)
    check(attention, *tensors)
    for tile in attention.planner.tiles(attention.plans[-1].features, size, size):
        attention.override(module=tile.module, rows=tile.rows)
        check(attention, *tensors, causal=True)
        assert attention.plans[-1].tile == tile


def test_a_lost_device_gives_one_clear_error(monkeypatch, submissions):
    attention = vulkan_attention(monkeypatch, name="about to be lost")
    tensors, run = qkv(1, 1, 9), api.Instance.run

    def lose(instance, name, *arguments):
        result = run(instance, name, *arguments)
        return -4 if name == "vkWaitForFences" else result

    with monkeypatch.context() as patch:
        patch.setattr(api.Instance, "run", lose)
        with pytest.raises(ptxwheel.DriverError, match=r"was lost.*Start a new process") as first:
            attention(*tensors)
    with pytest.raises(ptxwheel.DriverError) as second:
        attention(*tensors)
    assert str(second.value) == str(first.value) and second.value.name == "VK_ERROR_DEVICE_LOST"


def test_a_missing_feature_is_named(monkeypatch):
    attention = vulkan_attention(monkeypatch, features=adapter().features - {"shaderInt64"})
    with pytest.raises(ptxwheel.UnsupportedError, match=r"needs the Vulkan feature shaderInt64.* Install "):
        attention(*qkv(1, 1, 9))


def test_what_vulkan_lacks_is_refused_by_name(attention):
    q, k, v = qkv(1, 2, 9)
    with pytest.raises(ptxwheel.UnsupportedError, match="dropout is not implemented on Vulkan"):
        attention(q, k, v, dropout=0.1, seed=0)
    with pytest.raises(ptxwheel.UnsupportedError, match="backward pass is not implemented on Vulkan"):
        attention.backward(q, q, k, v, q, normal(1, 2, 2, dtype=np.float32))
    with pytest.raises(ptxwheel.UnsupportedError, match="backward pass is not implemented on Vulkan"):
        attention.warm(backward=True)
    with pytest.raises(ptxwheel.ArgumentError, match="takes no stream"):
        attention(q, k, v, stream=7)


def test_it_needs_no_cuda_bindings_and_a_forked_child_is_told_why_it_cannot_go_on():
    program = f"""if True:
        import os, sys
        sys.modules["cuda"] = None
        import numpy as np, ptxwheel
        fattn, x = ptxwheel.load_kernel("fattn", device={device_name()!r}), np.ones((1, 1, 1, 64), np.float16)
        print(fattn(x, x, x).sum(), flush=True)
        if not os.fork():
            fattn(x, x, x)
        os.wait()
    """
    output = attempt(sys.executable, "-W", "ignore", "-c", program).stdout
    assert output.startswith("64.0\n") and 'get_context("spawn")' in output
