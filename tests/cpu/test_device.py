"""Choosing the CPU device, its cache, its limits, its counts, and stopping it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ptxwheel import (
    ArgumentError,
    ArgumentTypeError,
    KernelFault,
    TargetError,
    arrays,
    cpu,
    load_kernel,
    load_ptx,
)
from ptxwheel.cli import main
from tests.support.attention_inputs import qkv
from tests.support.cpu_programs import cuda_module, kernel_of, ptx_of
from tests.support.reference import check
from tests.support.tiny_kernels import PTX


def saxpy(n=1000):
    x, y = np.arange(n, dtype=np.float32), np.ones(n, np.float32)
    load_ptx(PTX, device="cpu").function("saxpy")(n, 2.0, x, y, grid=-(-n // 256), block=256)
    assert np.array_equal(y, 2 * x + 1)


def test_it_acts_as_the_gpu_that_is_asked_for(monkeypatch):
    assert load_kernel("fattn", device="cpu").target == "8.0"
    assert load_kernel("fattn", device="cpu", arch="9.0").target == "9.0a"
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", "8.9")
    fattn = pickle.loads(pickle.dumps(load_kernel("fattn")))
    assert (fattn.device, fattn.target, fattn.properties.shared_per_block) == ("cpu", "8.9", 99 << 10)
    check(fattn, *qkv(1, 3, 20))
    assert load_kernel("fattn", arch="9.0").device is None, "arch= alone still means an absent GPU"
    assert arrays.scope_for(np.ones(1), "x").device == "cpu"


def test_it_is_never_chosen_silently():
    saxpy()
    with pytest.raises(ArgumentError, match=r"q is in host memory.*PTXWHEEL_DEVICE=cpu"):
        load_kernel("fattn", arch="8.0")(*qkv(1, 1, 1))
    with pytest.raises(ArgumentError, match="PTXWHEEL_DEVICE=cpu"):
        arrays.scope_for(np.ones(1), "x")
    program = "import ptxwheel; ptxwheel.load_kernel('fattn')"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert "NoDeviceError" in done.stderr and "load_kernel('fattn', device=\"cpu\")" in done.stderr


@pytest.mark.parametrize(
    ("variable", "value"),
    [("DEVICE", "tpu"), ("CPU_ARCH", "hopper9"), ("CPU_MULTIPROCESSORS", "0"), ("CPU_THREADS", "many")],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv(f"PTXWHEEL_{variable}", value)
    with pytest.raises(ValueError, match=f"PTXWHEEL_{variable}"):
        load_ptx(PTX).function("nothing")(grid=1, block=1)


def test_decoded_modules_are_cached_and_heal(monkeypatch, tmp_path):
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path))
    assert [load_kernel("fattn", device="cpu").module("merge").origin for _ in range(2)] == ["jit", "cache"]
    (entry,) = tmp_path.glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [load_kernel("fattn", device="cpu").module("merge").origin for _ in range(2)] == ["jit", "cache"]
    assert not load_kernel("fattn", arch="8.0").is_cached("merge"), "an image is no cubin"


def test_load_ptx_assembles_for_an_absent_gpu_too():
    first, second = (load_ptx(PTX.encode() + b"\0", arch="8.6") for _ in range(2))
    assert (first.cubin[:4], second.origin) == (b"\x7fELF", "cache")


def test_load_ptx_finds_a_cpp_kernel_by_its_name():
    out = np.zeros(1, np.uint32)
    load_ptx(ptx_of("st.u32 [%out], 7;").replace(" k(", " _ZN2my4fillEPj("), device="cpu").function("fill")(
        out, grid=1, block=1
    )
    assert out == 7


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: load_ptx("kernel.ptx", device="cpu"), ArgumentError, "not a path"),
        (lambda: load_ptx(None, device="cpu"), ArgumentTypeError, "text of PTX"),
        (lambda: load_ptx(ptx_of(""), device="cpu", arch="8.0"), TargetError, 'Pass arch="9.0a"'),
        (lambda: kernel_of("")([1.0], grid=1, block=1), ArgumentTypeError, "of type list"),
        (lambda: kernel_of("")(np.array([None]), grid=1, block=1), ArgumentTypeError, "dtype object"),
        (lambda: kernel_of("")(0, grid=1, block=1025), ArgumentError, "at most 1024 threads"),
        (lambda: kernel_of("")(0, grid=(1, 65536), block=1), ArgumentError, "a grid can be at most"),
        (lambda: kernel_of("")(0, grid=1, block=1, shared=228 << 10), ArgumentError, "232448 bytes"),
        (
            lambda: load_ptx(PTX, device="cpu").function("saxpy")(0, 0, 0, 0, grid=1, block=512),
            ArgumentError,
            "256 threads",
        ),
        (lambda: load_ptx(PTX, device="cpu").write("weights", b"short"), ArgumentError, "has 8 bytes"),
        (
            lambda: cpu.CpuDevice.acting_as(load_kernel("fattn", arch=90).arch).tensor_map(
                (8, 8), (8,), (8, 8)
            ),
            ArgumentError,
            "multiples of 16",
        ),
    ],
)
def test_bad_input_is_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_a_bare_address_needs_to_be_made_accessible():
    out, kernel = np.zeros(1, np.uint32), kernel_of("st.u32 [%out], 7;")
    kernel(out, grid=1, block=1)
    with pytest.raises(KernelFault, match="accessible") as caught:
        kernel(out.ctypes.data, grid=1, block=1)
    assert pickle.loads(pickle.dumps(caught.value)).line == caught.value.line
    out[0] = 0
    with cpu.accessible(out):
        kernel(out.ctypes.data, grid=1, block=1)
    assert out == 7


@pytest.mark.parametrize(
    ("update", "read"), [("red.add.u32 [%out], 1;", 0), ("atom.add.u32 %r1, [%out], 1;", 128)]
)
def test_an_atomic_counts_as_a_read_only_if_it_returns_a_value(update, read):
    with cpu.counting() as counts:
        kernel_of(update)(np.zeros(1, np.uint32), grid=1, block=32)
    assert (counts.global_bytes_read, counts.global_bytes_written) == (read, 128)


def test_counts():
    with cpu.counting() as outer:
        with cpu.counting() as inner:
            saxpy(1000)
        saxpy(32)
    assert (inner.launches, inner.global_bytes_read, inner.global_bytes_written) == (1, 8000, 4000)
    assert inner.instructions == 32 * 17
    assert (outer.launches, outer.instructions - inner.instructions) == (2, 17 + 7 * 7)
    assert (
        sum(count for line, count in inner.instructions_by_line.items() if line.opcode == "fma.rn.f32") == 32
    )


@pytest.mark.parametrize(
    ("load", "stride", "conflicts"),
    [
        ("u32 %r2", 0, 0),
        ("u32 %r2", 4, 0),
        ("u32 %r2", 8, 1),
        ("u32 %r2", 128, 31),
        ("u32 %r2", 132, 0),
        ("u8 %r2", 1, 0),
        ("u64 %d2", 8, 0),
        ("v4.u32 {%r2, %r3, %r4, %r5}", 16, 0),
        ("v4.u32 {%r2, %r3, %r4, %r5}", 128, 28),
    ],
)
def test_bank_conflicts(load, stride, conflicts):
    with cpu.counting() as counts:
        kernel_of(f"mad.lo.u32 %r1, %t, {stride}, %s; ld.shared.{load}, [%r1];")(
            0, grid=3, block=32, shared=8192
        )
    assert counts.bank_conflicts == sum(counts.bank_conflicts_by_line.values()) == 3 * conflicts


def test_launches_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(saxpy, range(20_000, 20_016)))


def test_ctrl_c_stops_an_endless_kernel(monkeypatch, request):
    # A shell makes its background jobs ignore the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", "2")
    count, kernel, threads = (
        np.zeros(1, np.uint32),
        cuda_module("language.cu", "80").function("endless"),
        threading.active_count(),
    )

    def interrupt():
        while count < 100_000:
            threading.Event().wait(0.01)
        signal.raise_signal(signal.SIGINT)

    (interrupter := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        kernel(count, grid=4, block=1)
    interrupter.join()
    assert threading.active_count() == threads
    saxpy()


def test_the_warm_command_follows_the_default_device(monkeypatch, tmp_path):
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    assert main(["warm", "fattn", "merge", "--quiet"]) == 0
    assert load_kernel("fattn").module("merge").origin == "cache"
