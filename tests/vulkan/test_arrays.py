"""How arrays reach the device, those that stay there, and that memory is given back."""

import copy
import gc
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis.extra.numpy import basic_indices

import ptxwheel
from ptxwheel.vulkan import VulkanArray, asarray, memory
from ptxwheel.vulkan.batch import Batch
from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.on_vulkan import adapter, device_name, vulkan_attention
from tests.support.quantised_caches import quantise
from tests.support.reference import BFLOAT16, FLOAT16, assert_right, check

pytestmark = pytest.mark.vulkan


def on_device(*arrays):
    return [asarray(each, device_name()) for each in arrays]


@pytest.fixture
def moved(monkeypatch):
    """Gains the size of each copy, either way."""
    sizes, record = [], Batch._copy

    def counted(batch, source, target, pieces):
        pieces = list(pieces)
        sizes.append(sum(size for *_, size in pieces))
        record(batch, source, target, pieces)

    monkeypatch.setattr(Batch, "_copy", counted)
    return sizes


@settings(suppress_health_check=list(HealthCheck), deadline=None, database=None)
@given(basic_indices((3, 5, 4), allow_newaxis=True))
def test_indexing_and_assigning_follow_numpy(index):
    host = np.arange(60, dtype=np.uint8).reshape(3, 5, 4)
    (array,) = on_device(host)
    assert same_bits(np.asarray(array[index]), np.asarray(host[index]))
    array[index] = host[index] = ~host[index]
    assert same_bits(np.asarray(array), host)


def test_types_views_and_copies():
    host = normal(4, 6, dtype=BFLOAT16)
    (array,) = on_device(host.T)
    assert (array.shape, array.dtype, array.device, len(array)) == ((6, 4), "bfloat16", device_name(), 6)
    assert same_bits(np.asarray(array.transpose(1, 0)), host) and asarray(array) is array
    twins = copy.deepcopy(array), pickle.loads(pickle.dumps(array))
    array[1:] = 0
    array[0] = array[1]
    assert not np.asarray(array, np.float32).any()
    assert all(same_bits(np.asarray(twin), host.T.copy()) for twin in twins)


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (4, 0, IndexError, "outside an axis of 4"),
        ((0, 0, 0), 0, IndexError, "does not suit"),
        ([0, 1], 0, ptxwheel.ArgumentTypeError, "integers and slices"),
        (True, 0, ptxwheel.ArgumentTypeError, "integers and slices"),
        (0, np.zeros(6), ptxwheel.ArgumentTypeError, "is float64, and the array holds float16"),
        (0, np.zeros(5, FLOAT16), ptxwheel.ArgumentError, r"does not broadcast to \[6\]"),
    ],
)
def test_a_wrong_assignment_changes_nothing(index, value, error, message):
    (array,) = on_device(normal(4, 6))
    with pytest.raises(error, match=message):
        array[index] = value
    assert same_bits(np.asarray(array), normal(4, 6))


def test_another_kind_of_device_refuses_it():
    with pytest.raises(ptxwheel.ArgumentTypeError, match="q is of type VulkanArray"):
        ptxwheel.load_kernel("fattn", device="cpu")(*on_device(*qkv(1, 1, 9)))


@pytest.mark.parametrize("kv_format", [None, "q8_0"])
def test_a_decode_step_moves_only_the_new_token(attention, moved, kv_format):
    q, k, v = qkv(1, 1, 3000, 4, 2)
    stored = [quantise(each, kv_format) if kv_format else each for each in (k, v)]
    caches = on_device(*stored)
    for cache in caches:
        cache[:, -1] = 0
    moved.clear()
    attention.append(*caches, k[:, -1:].copy(), v[:, -1:].copy(), ints(2999), kv_format=kv_format)
    out = attention(q, caches[0][:, :3000], caches[1][:, :3000], kv_format=kv_format)
    assert sum(moved) < 4096
    assert isinstance(out, np.ndarray) and same_bits(out, attention(q, *stored, kv_format=kv_format))


def test_results_are_of_the_kind_of_q(attention):
    q, k, v = qkv(1, 3, 70)
    mask = np.tri(3, 70, 60, bool)
    prepared = attention.prepare_mask(*on_device(mask))
    results = attention(*on_device(q), k, v, mask=prepared, return_lse=True)
    assert all(isinstance(each, VulkanArray) for each in (*results, prepared.values))
    assert_right(*map(np.asarray, results), q, k, v, mask=mask)


def test_large_arrays_are_imported_where_the_driver_can(attention, moved):
    q, k, v = qkv(1, 1, 3000)
    check(attention, q, k, v)
    assert (sum(moved) < 4096) == bool(adapter().import_alignment)


def test_views_of_one_allocation(any_memory):
    fused = normal(1, 70, 4, 2, 64)
    q, k, v, out = (fused[:, :, part] for part in range(4))
    before = fused.copy()
    assert any_memory(q, k, v, out=out) is out
    assert_right(out, None, q, k, v)
    assert same_bits(fused[:, :, :3].copy(), before[:, :, :3].copy())
    with pytest.raises(ptxwheel.ArgumentError, match="out is the same memory as k"):
        any_memory(q[:, 1:], k[:, :-1], v[:, :-1], out=k[:, 1:])


def test_read_only_arrays_and_files_are_never_imported(any_memory, tmp_path, monkeypatch):
    q, k, v = qkv(1, 3, 70)
    k.tofile(tmp_path / "k")
    v.flags.writeable = False
    k, asked, imported = np.memmap(tmp_path / "k", FLOAT16, "r", shape=k.shape), [], memory.Heap.imported
    monkeypatch.setattr(memory.Heap, "imported", lambda *given: asked.append(given[1]) or imported(*given))
    check(any_memory, q, k, v)
    on_device(k)
    assert asked and not {k.ctypes.data, v.ctypes.data} & set(asked)


def test_threads_that_write_interleaved_parts_of_one_output(any_memory):
    q, k, v = qkv(1, 40, 70, 8)
    expected = any_memory(q, k, v)
    for _ in range(5):
        out = np.zeros_like(q)
        parts = [[each[:, :, head : head + 1] for each in (q, k, v, out)] for head in range(8)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda part: any_memory(*part[:3], out=part[3]), parts))
        np.testing.assert_allclose(out, expected, atol=1e-3)


def test_threads_that_append_to_different_rows_of_one_host_cache(any_memory):
    _, k, v = qkv(8, 1, 5)
    caches = np.zeros((2, *k.shape), FLOAT16)

    def append(row):
        for token in range(5):
            new = (each[row : row + 1, token : token + 1] for each in (k, v))
            any_memory.append(*caches, *new, ints(token), kv_batch_index=ints(row))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(append, range(8)))
    assert same_bits(caches, np.stack([k, v]))


def test_views_that_fit_of_an_allocation_that_does_not(monkeypatch):
    k, v = normal(2, 1, 5000, 1, 64)
    check(vulkan_attention(monkeypatch, largest_allocation=1 << 20), normal(1, 1, 1, 64), k, v)


def test_written_views_of_an_allocation_that_is_too_large_to_take_whole(attention):
    huge = np.zeros(300 << 20, np.uint8).view(FLOAT16)
    fused = huge[: 9 * 2 * 64].reshape(1, 9, 2, 1, 64)
    q, k, v = qkv(1, 9, 9, 1)
    fused[:, :, 0], fused[:, :, 1] = k, v
    check(attention, q, fused[:, :, 0], fused[:, :, 1])
    with pytest.raises(ptxwheel.ArgumentError, match="out and k lie in the same memory"):
        attention(q, fused[:, :, 0], v, out=fused[:, :, 1])


def test_gpu_assisted_validation_reports_an_overrun_by_one_key(attention):
    """So that its silence elsewhere means something."""
    q, k, v = on_device(*qkv(1, 1, 32, 1))  # 4,096 bytes, which fill a buffer
    longer = [VulkanArray(each.view._replace(shape=(1, 33, 1, 64)), None) for each in (k, v)]
    assert attention(q, *longer).shape == q.shape


def test_memory_is_freed_with_the_last_view(monkeypatch):
    heap = vulkan_attention(monkeypatch, name="with a heap of its own").compute_device.heap
    view = on_device(np.zeros(memory.MOST_IDLE_BYTES + 1, np.uint8))[0][5:]
    assert max(each.size for each in heap.live.values() if not each.host) > memory.MOST_IDLE_BYTES
    del view
    assert sum(each.size for each in heap.live.values()) <= memory.MOST_IDLE_BYTES


@pytest.mark.slow
def test_memory_does_not_grow_over_ten_thousand_calls(any_memory):
    q, k, v = qkv(1, 1, 100, 1)
    heap = any_memory.compute_device.heap

    def after(calls):
        for call in range(calls):
            keys = 1 + call % 100
            any_memory(on_device(q)[0] if call % 10 == 0 else q, k[:, :keys], v[:, :keys])
        gc.collect()
        return len(heap.live), len(gc.get_objects()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    (buffers, objects, kib), (buffers_after, objects_after, kib_after) = after(500), after(10_000)
    assert buffers_after == buffers and objects_after < objects + 100 and kib_after < kib + 8192
