"""What NVRTC makes of CUDA C++: calls, state spaces, atomics, warps, printf, assert and malloc."""

import math

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import KernelFault
from tests.support.cpu_programs import cuda_module


@pytest.fixture(params=[("80",), ("90", "-G")], ids=["optimised", "debug"])
def module(request):
    return cuda_module("language.cu", *request.param)


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_calls(module):
    out = np.zeros((40, 5), np.int32)
    module.function("calls")(out, grid=1, block=40)
    expected = [
        [fibonacci(t % 12), t % 3 * 10 + 11, 2 * t + 1, -t if t % 2 else 2 * t, 4 if t % 3 else 3]
        for t in range(40)
    ]
    assert out.tolist() == expected


def test_state_spaces_and_module_variables(module):
    out, t = np.zeros(65, np.float32), np.arange(64)
    module.write("launches", np.uint32(0))
    for weights in ([1, 2, 3, 4], [0, 0, 0, -9]):
        module.write("weights", np.float32(weights))
        module.function("spaces")(out, grid=1, block=64, shared=256)
        assert np.array_equal(
            out[:64], 6 + np.choose(t % 4, [64 - t, 100 * (63 - t) + 1, t % 8 * t + 2, weights[3] + 4])
        )
    assert out[64] == 2


def test_atomics_from_several_host_threads(module, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", "4")
    words, count = np.zeros(7, np.int32), 150 * 97
    sums = [np.zeros(2, dtype) for dtype in (np.float32, np.float64, np.float16, np.uint64)]
    module.function("atomics")(words, *sums, grid=150, block=97)
    i = np.arange(count)
    assert words.tolist() == [*np.bincount(i % 4), 1 - count, np.bitwise_xor.reduce(i), count % 100]
    assert [each[0] for each in sums] == [count / 2, i.sum(), 1000, count - 1 << 33]


def test_locks(module):
    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    module.function("locked")(lock, total, grid=9, block=70)
    assert (lock, total) == (0, 630)


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.slow
def test_blocks_may_wait_for_later_ones_while_all_fit(module, monkeypatch, threads):
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", threads)
    flags = np.zeros(41, np.int32)
    module.function("chain")(flags, grid=40, block=1)
    assert flags.tolist() == list(range(40, -1, -1))
    with pytest.raises(KernelFault, match="deadlock"):
        module.function("chain")(np.zeros(301, np.int32), grid=300, block=1, shared=150_000)


def test_warps(module):
    out, t = np.zeros((64, 10), np.uint32), np.arange(64)
    module.function("warps")(out, grid=1, block=64)
    warp, bit = t.reshape(2, 32)[t // 32], 1 << np.arange(32)
    expected = [
        np.where(t % 8 < 3, t, t - 3),
        np.where(t % 16 > 12, t, t + 3),
        t // 4 * 4 + 1,
        (warp % 3 == 0) @ bit,
        (warp // 5 == t[:, None] // 5) @ bit,
        warp.sum(1),
        np.where(t % 2, t ^ 1, 105 + ((t ^ 1) % 3 > 0)),
    ]
    assert np.array_equal(out[:, :7].T, expected)
    assert (out[:, 8] == 2**32 - 1).all(), "lanes come together again after a loop"
    assert (out[:, 9] == 6).all()


def test_a_switch(module):
    out = np.zeros(8, np.int32)
    module.function("choose")(out, grid=1, block=8)
    assert out.tolist() == [2, 14, -6, 1, 7, 6, 0, 0]


def test_printf(module, capsys):
    module.function("prints")(np.frombuffer(b"name\0", np.uint8), grid=1, block=2)
    assert capsys.readouterr().out == "".join(
        f"{t}  2.50 name 10000000000 x|7   |1.000000e-03 100%\n" for t in (-1, 0)
    )


def test_assert(module):
    module.function("asserts")(64, grid=1, block=64)
    with pytest.raises(
        KernelFault, match=r"thread \(63, 0, 0\).*`threadIdx.x < limit` failed, at .*language.cu:\d+"
    ):
        module.function("asserts")(63, grid=1, block=64)


def test_malloc(module):
    blocks, out = np.zeros(3, np.uint64), np.zeros(3, np.int32)
    module.function("allocates")(blocks, 5, grid=1, block=3)
    with pytest.raises(KernelFault, match="out of bounds"):
        module.function("frees")(blocks, 5, out, grid=1, block=3)
    module.function("frees")(blocks, 4, out, grid=1, block=3)
    assert out.tolist() == [4, 5, 6]
    with pytest.raises(KernelFault, match="out of bounds"):
        module.function("frees")(blocks, 0, out, grid=1, block=3)
    module.function("allocates")(blocks, 1 << 24, grid=1, block=3)
    assert not blocks.any(), "the heap is no larger than a GPU's"


def test_many_blocks_of_the_heap_are_freed_in_any_order(module):
    random, out = np.random.default_rng(0), np.zeros(512, np.int32)
    batches = np.zeros((8, 512), np.uint64)
    for batch in batches:
        module.function("allocates")(batch, 3, grid=1, block=512)
    addresses = batches.reshape(-1)
    for chosen in random.permutation(addresses.size).reshape(8, 512):
        module.function("frees")(addresses[chosen], 2, out, grid=1, block=512)
        assert np.array_equal(out, chosen % 512 + 2)
        with pytest.raises(KernelFault, match="out of bounds"):
            module.function("frees")(addresses[chosen], 0, out, grid=1, block=1)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_the_mathematical_library(module, name, dtype):
    given = np.random.default_rng(0).uniform(0.01, 20, 200).astype(dtype)
    given[0] = 150
    out, x = np.zeros((12, 200), dtype), given.astype(float)
    module.function(f"{name}_functions")(given, out, grid=1, block=200)
    expected = [
        np.sin((given * dtype(1000)).astype(float)),
        np.exp(x),
        np.log(x),
        x ** float(dtype(1.7)),
        [*map(math.erf, x)],
        np.arctan2(x, 2),
        np.cbrt(x),
        np.fmod(x, float(dtype(0.3))),
        [*map(math.gamma, x)],
        np.tanh(x),
        1 / x,
        x**-0.5,
    ]
    with np.errstate(over="ignore"):
        np.testing.assert_array_max_ulp(out, np.array(expected).astype(dtype), 12)


def test_narrow_types(module):
    x, out = np.linspace(-4, 4, 64, dtype=np.float32), np.zeros((64, 5), np.float32)
    module.function("narrow_types")(x, out, grid=1, block=64)
    h, b = x.astype(np.float16).astype(float), x.astype(ml_dtypes.bfloat16).astype(float)
    assert np.array_equal(out[:, 0], (h * h - h).astype(np.float16))
    np.testing.assert_allclose(out[:, 1], np.exp(h) / 3, rtol=2e-3)
    np.testing.assert_allclose(out[:, 2], b * b + b, atol=0.15)
    assert np.array_equal(out[:, 3], x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32))
    assert not out[:, 4].any()


def test_a_wait_with_a_barrier_in_it_lets_later_blocks_start(module, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", "1")
    flag = np.zeros(1, np.int32)
    module.function("semaphore")(flag, grid=2, block=64)
    assert flag == 1


def test_volatile_warp_code(module):
    given, out = np.arange(700, dtype=np.int32), np.zeros(1, np.int32)
    for count in range(0, 700, 7):
        module.function("volatile_sum")(given, count, out, grid=1, block=32)
        assert out == given[:count].sum()


def test_an_early_return_and_a_loop_of_compare_and_swap(module):
    out = np.ones(64, np.int32)
    module.function("returns_early")(np.arange(64, dtype=np.int32), 40, out, grid=1, block=64)
    assert out.tolist() == [*range(78, 38, -1), *[0] * 24]
