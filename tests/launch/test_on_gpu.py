"""Launching on a real GPU, with each array library that is installed."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ptxwheel import ArgumentError, driver, load_kernel
from tests.support.reference import assert_right
from tests.support.tiny_kernels import PTX, doubled, module_of

pytestmark = pytest.mark.gpu
COUNT = 1 << 20
VALUES = np.arange(COUNT, dtype=np.float32)
QKV = np.random.default_rng(0).standard_normal((3, 2, 300, 4, 64)).astype(np.float16)


def function(name, device=0):
    return module_of(driver.link(PTX, device), device).function(name)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return torch


def test_torch_on_a_side_stream_and_in_a_graph(torch):
    saxpy, x = function("saxpy"), torch.zeros(COUNT, device="cuda")
    doubled(saxpy, x.fill_(1))  # the driver may wait for the GPU when it first loads a kernel
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        x.fill_(3)
        result = doubled(saxpy, x)
        assert not side.query(), "the call waited for the GPU"
        assert result.eq(6).all()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = doubled(function("saxpy"), x)  # even the first load is legal here
    x.fill_(5)
    graph.replay()
    assert result.eq(10).all()


def test_a_named_stream_follows_the_current_one(torch):
    saxpy, x, side = function("saxpy"), torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    doubled(saxpy, x, side)
    torch.cuda._sleep(100_000_000)
    result = doubled(saxpy, x + 1, side)
    side.synchronize()
    assert result.eq(2).all()


def test_structs_and_large_shared_memory(torch):
    out = torch.zeros(3, dtype=torch.int32, device="cuda")
    function("echo")(3, struct.pack("I124x", 1), struct.pack("I12x", 2), out, grid=1, block=1)
    assert out.tolist() == [1, 2, 3]
    room = driver.device(0).shared_per_block - 400
    function("stage")(out, 7, grid=1, block=1, shared=room)
    assert out[0] == 7
    with pytest.raises(ArgumentError, match="dynamic shared memory"):
        function("stage")(out, 7, grid=1, block=1, shared=room + 1024)


def test_the_last_device_from_a_new_thread(torch):
    last = torch.cuda.device_count() - 1
    saxpy = function("saxpy", last)
    x, y = (torch.ones(5, device=f"cuda:{last}") for _ in "xy")
    with ThreadPoolExecutor() as threads:
        threads.submit(saxpy, 5, 2.0, x, y, grid=1, block=32).result()
    saxpy(5, 2.0, x, y, grid=1, block=32)
    assert (y.tolist(), torch.cuda.current_device()) == ([5] * 5, 0)
    if last:
        with pytest.raises(ArgumentError, match="move them to one device"):
            saxpy(5, 2.0, x, y.to("cuda:0"), grid=1, block=32)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        result = doubled(function("saxpy"), cupy.asarray(VALUES) + 1)
        np.testing.assert_array_equal(result.get(), 2 * (VALUES + 1))
        out = load_kernel("fattn")(*(-cupy.asarray(-x) for x in QKV), causal=True)
        assert_right(out.get(), None, *QKV, causal=True)


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX has no CUDA")
    result = doubled(function("saxpy"), jax.numpy.asarray(VALUES) + 1)
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result - 2, 2 * VALUES)
    out = load_kernel("fattn")(*(-jax.numpy.asarray(-x) for x in QKV), causal=True)
    assert_right(np.asarray(out), None, *QKV, causal=True)


def test_a_jax_array_is_donated_while_the_kernel_reads_it():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX has no CUDA")
    saxpy, overwrite = function("saxpy"), jax.jit(lambda x: x * 0, donate_argnums=0)
    for _ in range(20):
        x = jax.numpy.asarray(VALUES) + 1
        result = doubled(saxpy, x)
        overwrite(x)
        assert x.is_deleted()
        np.testing.assert_array_equal(result, 2 * (VALUES + 1))


def test_launch_options():
    stage, out = function("stage"), driver.Allocation(4, 0, 0)
    blocks = stage.resident_blocks(32, shared=16) * driver.device(0).multiprocessors
    options = [
        {"grid": blocks, "cooperative": driver.device(0).arch.major >= 6},
        {"grid": 1, "dependent": True},
    ]
    options += [{"grid": 4, "cluster": 2}] if driver.device(0).arch.major >= 9 else []
    for value, each in enumerate(options, 1):
        stage(out.pointer, value, block=32, shared=16, stream=0, **each)
        assert driver.read(out.pointer, 4, 0) == struct.pack("I", value)


def test_numba():
    cuda = pytest.importorskip("numba.cuda")
    result = doubled(function("saxpy"), cuda.to_device(VALUES, stream=cuda.stream()))
    cuda.synchronize()
    np.testing.assert_array_equal(result.copy_to_host(), 2 * VALUES)


def test_a_steady_decode_loop_takes_no_more_memory(torch):
    fattn, lengths = load_kernel("fattn"), torch.ones(1, dtype=torch.int32, device="cuda")
    q, out, k = (torch.randn(1, n, 8, 128, device="cuda").half() for n in (1, 1, 32768))
    segments = []
    for _ in range(20):
        fattn(q, k, k, kv_lengths=lengths.add_(1000), out=out)
        torch.cuda.synchronize()
        segments.append(torch.cuda.memory_stats()["segment.all.allocated"])
    assert len(set(segments)) == 1
