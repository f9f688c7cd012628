"""The installed fattn bundle through the whole stack: planner, loader, cuda-bindings and the fake driver.

The driver checks each launch against the real cubin, and the CPU device then runs its PTX.
"""

import math
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from ptxwheel import ArgumentError, load_kernel
from tests.support import stand_ins
from tests.support.fake_driver import SYNCHRONIZING, inside, on_fake_driver
from tests.support.fake_driver.inside import DLPackArray, InterfaceArray, ok
from tests.support.fake_gpu import run_launches
from tests.support.loading import needs_cuda_12
from tests.support.on_gpu import GpuAttention
from tests.support.reference import BFLOAT16, assert_right, check

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _shared_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "attention-cubins"))
    monkeypatch.delenv("PTXWHEEL_TARGET", raising=False)


def tensors(queries, keys, heads=2, kv_heads=1):
    shapes = (1, queries, heads, 64), (1, keys, kv_heads, 64), (1, keys, kv_heads, 64)
    return [RANDOM.standard_normal(shape).astype(BFLOAT16) for shape in shapes]


def fetch(result):
    memory = inside.memory(result.view.pointer, math.prod(result.shape), result.dtype)
    return memory.reshape(result.shape).copy()


def start():
    inside.set_device(0)
    return run_launches(), load_kernel("fattn"), inside.new_stream()


def streams_given_work():
    return {call["stream"] for call in inside.calls() if "stream" in call}


@on_fake_driver(devices=["9.0"])
def test_hopper_gets_tensor_maps_of_each_calls_own_arrays():
    seen, fattn, stream = start()
    for _ in range(2):
        q, k, v = tensors(190, 70, heads=142, kv_heads=2)
        k = k.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3)
        out = fattn(*map(InterfaceArray, (q, k, v)), window=(30, 0), num_splits=1, stream=stream)
        assert_right(fetch(out), None, q, k, v, window=(30, 0))
        parameters = b"".join(seen[-1].arguments)
        maps = [inside.read_tensor_map(parameters[128 * i :]) for i in range(4)]
        assert [each["address"] for each in maps] == [*(x.ctypes.data for x in (q, k, v)), out.view.pointer]
        assert (maps[1]["shape"], maps[1]["byte_strides"][:2]) == ((64, 2, 70, 1), (70 * 128, 128))
    exports = fattn.info(fattn.plans[0].tile.module).exports
    assert seen[-1][2:5] == ((132, 1, 1), (exports["threads"], 1, 1), exports["shared_bytes"])
    assert len(inside.calls("cuTensorMapEncodeTiled")) == 4
    assert len(inside.calls("cuMemsetD8Async")) == 2, "the scheduler's counter starts anew in each call"
    assert streams_given_work() == {stream}


@on_fake_driver(devices=["8.0"])
def test_lengths_that_share_a_plan_launch_only_the_blocks_that_they_need():
    seen, fattn, lengths = inside.watch_launches(), load_kernel("fattn"), (4097, 4352, 4200)
    q, k, v = tensors(max(lengths), 70, heads=1, kv_heads=1)
    for rows in lengths:
        fattn(*map(InterfaceArray, (q[:, :rows], k, v)), num_splits=1)
    (plan,) = fattn.plans
    assert [each.grid[0] for each in seen] == [-(-rows // plan.tile.rows) for rows in lengths]


@pytest.mark.parametrize("target", ["5.0", "8.0"])
@on_fake_driver(devices=["9.0"])
@pytest.mark.slow
def test_launch_sizes_are_those_of_an_older_target(target):
    os.environ["PTXWHEEL_TARGET"] = target
    _, fattn, _ = start()
    q, k, v = tensors(70, 70)
    assert_right(fetch(fattn(*map(DLPackArray, (q, k, v)), num_splits=1)), None, q, k, v)
    assert not inside.calls("cuTensorMapEncodeTiled")


@on_fake_driver()
def test_helper_kernels_use_the_side_stream_and_join_a_graph():
    seen, fattn, stream = start()
    (q, k, v), (_, new_k, new_v) = tensors(1, 200), tensors(1, 1)
    mask, lengths = RANDOM.random((1, 200)) < 0.7, np.array([100], np.int32)
    given = [InterfaceArray(x) for x in (q, k, v, new_k, new_v, lengths, mask)]

    def step(q, k, v, new_k, new_v, lengths, mask):
        _, grown = fattn.append(k, v, new_k, new_v, lengths, stream=stream)
        prepared = fattn.prepare_mask(mask, stream=stream)
        return grown, prepared, fattn(q, k, v, mask=prepared, kv_lengths=grown, num_splits=2, stream=stream)

    with inside.capture(stream) as replay:  # the first call, so the modules load during the capture
        *held, out = step(*given)
    for length in (100, 199):
        lengths[0], v[:], mask[:] = length, -v, ~mask
        replay()
        assert np.array_equal(v[:, length], new_v[:, 0])
        assert_right(fetch(out), None, q, k, v, mask=mask, kv_lengths=lengths + 1)
    assert [each.function for each in seen] == ["append", "prepare_mask", "attention", "merge"] * 2
    assert np.array_equal(fetch(step(*given)[2]), fetch(out))
    assert streams_given_work() == {stream}
    assert held and not inside.calls(*SYNCHRONIZING)


@pytest.mark.parametrize(("target", "overlaps"), [("9.0a", True), ("8.0", False)])
@on_fake_driver(devices=["9.0"])
def test_the_merge_is_a_dependent_launch_where_its_ptx_can_wait(target, overlaps):
    os.environ["PTXWHEEL_TARGET"] = target
    seen, fattn, _ = start()
    q, k, v = tensors(1, 200)
    assert_right(fetch(fattn(*map(DLPackArray, (q, k, v)), num_splits=3)), None, q, k, v)
    assert [(each.function, each.dependent) for each in seen] == [("attention", False), ("merge", overlaps)]
    assert ("griddepcontrol.wait" in fattn.ptx("merge")) == overlaps


@on_fake_driver(devices=["9.0"])
def test_a_cluster_merges_its_splits_with_no_workspace_and_no_second_launch():
    seen, fattn, _ = start()
    q, k, v = tensors(1, 300)
    out = np.empty_like(q)
    fattn.override(splits=4, cluster=4)
    fattn(*map(DLPackArray, (q, k, v)), out=DLPackArray(out))
    assert_right(out, None, q, k, v)
    assert [(each.function, each.grid, each.cluster) for each in seen] == [
        ("attention", (1, 1, 4), (1, 1, 4))
    ]
    assert not inside.calls("cuMemAllocFromPoolAsync")


@on_fake_driver(devices=["8.6"])
def test_a_first_prefill_also_assembles_what_decoding_needs():
    _, fattn, _ = start()
    fattn(*map(DLPackArray, tensors(70, 70)), softcap=20.0, alibi_slopes=DLPackArray(np.ones(2, np.float32)))
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            thread.join()
    loaded = set(fattn._loaded)
    fattn(*map(DLPackArray, tensors(1, 999)), softcap=20.0, alibi_slopes=DLPackArray(np.ones(2, np.float32)))
    assert [plan.tile.family for plan in fattn.plans] == ["prefill", "decode"] and fattn.plans[1].merge_grid
    assert set(fattn._loaded) == loaded


@needs_cuda_12
@on_fake_driver(devices=["7.0"])
@pytest.mark.slow
def test_tuning_replays_graphs_that_hold_only_kernels():
    from ptxwheel.fattn.tuning import Tuner, inputs

    inputs._MOST_COPIES = 2
    seen, fattn, _ = start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PTXWHEEL_CACHE_PATH"] = os.environ["PTXWHEEL_CACHE_DIR"]
        os.environ["PTXWHEEL_CACHE_DIR"] = folder
        tuner = Tuner(fattn, dtype="float16", head_size=8, heads=1, batch=1, context=128, prefill=0)
        (result,) = tuner.run()
        assert tuner.path.exists() and tuner.unit == "µs"
    assert result.tried == 2 and not result.wrong and 0 < result.best.cost <= result.default.cost
    assert len(inside.calls("cuGraphExecDestroy")) == len(inside.calls("cuStreamBeginCapture")) >= 2
    assert not [call for call in inside.calls("cuMemAllocFromPoolAsync") if call["stream"] > 2]
    assert len({launch.arguments[0][8:16] for launch in seen}) == 2, "the calls take turns with copies of K"


@on_fake_driver()
def test_a_steady_decode_loop_asks_the_driver_for_no_new_memory():
    seen, fattn, stream = start()
    q, k, v = tensors(1, 4096)
    out, mask, lengths = np.empty_like(q), np.ones((1, 4096), bool), np.array([1], np.int32)
    given = [InterfaceArray(x, stream=stream) for x in (q, k, v, out, mask, lengths)]
    prepared = fattn.prepare_mask(given[4])

    def step():
        lengths[0] += 40
        mask[0, lengths[0] - 3] = False
        fattn.prepare_mask(given[4], out=prepared)
        assert fattn(*given[:3], out=given[3], mask=prepared, kv_lengths=given[5]) is given[3]
        ok(cu.cuStreamSynchronize(stream))  # as sampling does; the device's default pool would now shrink

    step()
    assert any("fresh_bytes" in call for call in inside.calls())
    inside.forget_calls()
    for _ in range(5):
        step()
    assert seen[-1].function == "merge", "the loop should need a workspace"
    assert not [call for call in inside.calls() if "fresh_bytes" in call]
    assert not inside.calls("cuModuleLoadDataEx", "cuMemAlloc")
    assert_right(out, None, q, k, v, mask=mask, kv_lengths=lengths)


@on_fake_driver(devices=["9.0", "8.0"])
def test_tensors_on_another_device_and_a_new_thread():
    seen, fattn, _ = start()
    q, k, v = tensors(1, 70)
    there = [InterfaceArray(x, device=1) for x in (q, k, v)]

    def call():
        before = inside.current_context()
        out = fattn(*there, num_splits=2)
        assert (out.device, inside.current_context()) == (1, before)
        assert_right(fetch(out), None, q, k, v)

    with ThreadPoolExecutor() as threads:
        threads.submit(call).result()
    call()
    assert (fattn.target, {launch.device for launch in seen}) == ("9.0a", {1})
    with pytest.raises(ArgumentError, match="v is on GPU 0 but q is on GPU 1"):
        fattn(*there[:2], InterfaceArray(v.copy(), device=0))
    assert len(seen) == 4


@on_fake_driver()
def test_cupy_and_jax_need_no_torch():
    sys.modules["torch"] = None  # importing it now fails
    seen, fattn, stream = start()
    cupy, jax = stand_ins.install_cupy(), stand_ins.install_jax(inside.new_stream())
    cupy.current = stream
    q, k, v = tensors(1, 70)
    for kind, its_stream in ((cupy.ndarray, stream), (jax.Array, 0)):
        out, lse = fattn(*map(kind, (q, k, v)), num_splits=2, return_lse=True)
        assert isinstance(out, kind) and isinstance(lse, kind)
        assert_right(out.host, lse.host, q, k, v)
        assert [launch.stream for launch in seen[-2:]] == [its_stream] * 2
    assert not inside.calls(*SYNCHRONIZING)


@on_fake_driver(devices=["9.0"])
def test_the_gpu_tests_own_way_to_the_device():
    start()
    attention = GpuAttention()
    q, k, v = tensors(70, 90)
    check(attention, q, k[:, ::-1], v, mask=RANDOM.random((70, 90)) < 0.5, prepared=True)
    out = np.zeros_like(q)
    assert attention(q, k, v, out=out) is out
    assert_right(out, None, q, k, v)
