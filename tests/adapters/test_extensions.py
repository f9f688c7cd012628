"""torch extensions that are built against the stand-in for ATen and pybind11, or on torch's stable ABI."""

import ctypes
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from ptxwheel.errors import ArgumentError, KernelFault, UnsupportedError
from tests.support.fake_driver import FakeDriver, inside
from tests.support.processes import run_python
from tests.support.projects import Sample, assert_mentions
from tests.support.samples import needs_nvcc
from tests.support.torch_extensions import (
    SOURCES,
    build_against_torch,
    shared_build_cache,
    site_with,
    with_sources,
)

torch = pytest.importorskip("torch", reason="these extensions need torch")
pytestmark = needs_nvcc

INTEGERS = "bool", "uint8", "int8", "int16", "int32", "int64"


def imported(name, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", "8.0")
    monkeypatch.syspath_prepend(site_with(name))
    return importlib.import_module(f"{name}_c")


@pytest.fixture
def classic(monkeypatch):
    return imported("classic", monkeypatch)


def environment_with(name, **more):
    plain = {key: value for key, value in os.environ.items() if key != "PTXWHEEL_DEVICE"}
    return plain | {"PYTHONPATH": str(site_with(name)), **more}


@pytest.mark.slow
def test_the_stand_in_agrees_with_torch(tmp_path):
    def results(folder, **more):
        command = [sys.executable, SOURCES / "like_torch.py", folder]
        return json.loads(subprocess.check_output(command, env=environment_with("like_torch", **more)))

    expected = results(build_against_torch(SOURCES / "like_torch.cpp", "like_torch_c", tmp_path))
    assert len(expected) > 2000
    # With no device named, torch's functions are called as they are for a GPU's tensors.
    for device in ({}, {"PTXWHEEL_DEVICE": "cpu"}):
        found = results(site_with("like_torch"), **device)
        assert [(a, b) for a, b in zip(expected, found, strict=True) if a != b] == []


@pytest.mark.parametrize("dtype", [*INTEGERS, "half", "bfloat16", "float", "double", "cfloat", "cdouble"])
def test_dispatch_accessors_and_atomics(classic, dtype):
    x = (torch.arange(33 * 4) % 7).reshape(33, 4).t().to(getattr(torch, dtype))
    if x.is_complex():
        x = x * (1 + 2j)
    torch.testing.assert_close(classic.row_sums(x), x.sum(1).to(x.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_kernels_round_after_each_operation(classic, dtype):
    x = torch.linspace(-9, 9, 64).to(dtype)
    assert torch.equal(classic.mixed(x), -x * x + 3)
    with pytest.raises(KernelFault, match="value != 13"):
        classic.mixed(torch.tensor([13], dtype=dtype))


def test_an_ignored_fault_reaches_the_caller_and_no_later_one(classic):
    x = torch.zeros(5)
    overrun = r"byte 20 of the storage of a tensor of \[5\] float32"
    with pytest.raises(KernelFault, match=overrun):
        classic.mark_first(x, 6)
    with pytest.raises(RuntimeError, match=overrun):
        torch.ops.classic.cuda_first(x, 6)
    assert classic.row_sums(torch.ones(1, 3)).item() == 3


@pytest.mark.parametrize(("rows", "shared_bytes"), [(65536, 0), (0, 0), (1, 65536)])
def test_a_refused_launch_is_raised_even_if_unchecked(classic, rows, shared_bytes):
    for call in (classic.unchecked, torch.ops.classic.unchecked):
        x = torch.ones(1)
        storage = weakref.ref(x.untyped_storage())
        with pytest.raises(RuntimeError, match="CUDA error: invalid"):
            call(x, rows, shared_bytes)
        with pytest.raises(RuntimeError, match="x is empty"):
            call(x[:0], rows, shared_bytes)
        assert call(x, 1, 0).item() == 1
        del x
        gc.collect()
        assert storage() is None


def test_kernels_may_touch_a_storage_until_it_is_freed_or_moved(classic):
    x = torch.zeros(4)
    address = classic.address(x[2:])
    gc.collect()
    classic.mark_at(address)
    assert x.tolist() == [0, 0, 1, 0]
    del x
    with pytest.raises(KernelFault):
        classic.mark_at(address)
    classic.grow(x := torch.zeros(1), False)
    assert x.tolist() == [1] * 64
    with pytest.raises(KernelFault):
        classic.grow(torch.zeros(1), True)


def test_a_new_tensor_is_undefined_until_it_is_written(classic):
    x = torch.arange(8.0)
    with pytest.raises(KernelFault, match="undefined value") as caught:
        classic.add_to_new(x, "never")
    assert caught.value.kind == "uninitialised"
    for clear in ("before", "after", "memset"):
        assert torch.equal(classic.add_to_new(x, clear), x)


@pytest.mark.parametrize("x", [torch.full([4], -1), torch.tensor([0x3F80FFFF]).int().view(torch.float32)])
def test_what_torch_wrote_to_a_new_tensor_may_look_like_poison(classic, x):
    classic.copy_through_new(x, y := torch.zeros_like(x))
    assert torch.equal(x, y)


def test_garbage_is_allowed_only_in_what_looks_like_a_workspace(classic):
    workspace = torch.zeros(128, dtype=torch.uint8)
    classic.store_garbage(workspace, 4)
    assert workspace.all()
    image, words = torch.zeros(32, 4, dtype=torch.uint8), torch.zeros(32, dtype=torch.int32)
    for result, store_bytes in ((workspace, 1), (image, 4), (words, 4)):
        with pytest.raises(KernelFault, match="stores an undefined value"):
            classic.store_garbage(result, store_bytes)


def test_the_cpu_device_acts_as_one_gpu(classic):
    x = torch.ones(2, 3)
    new, like, pinned = classic.new_tensors(x)
    assert new.isnan().all() and like.isnan().all() and pinned.tolist() == [0, 0]
    assert classic.to_host(x).data_ptr() != x.data_ptr()
    assert classic.major() == 8
    classic.launch_on(0)
    with pytest.raises(ArgumentError, match="cuda:1"):
        classic.launch_on(1)
    with pytest.raises(UnsupportedError, match="cuBLAS"):
        classic.cublas()
    with pytest.raises(RuntimeError, match="CUDA error: invalid"):
        classic.launch(2000)
    with pytest.raises(RuntimeError, match="x must be on a GPU"):
        classic.row_sums(x.to("meta"))


@pytest.mark.parametrize(("name", "value"), [("cpu_first", 1), ("cuda_first", 1), ("cpu_only", -1)])
def test_an_operator_runs_its_cuda_kernel_if_it_has_one(classic, name, value):
    getattr(torch.ops.classic, name)(x := torch.zeros(2), 2)
    assert x.tolist() == [value, value]


def test_a_kernel_that_does_not_match_its_schema_is_refused(classic):
    with pytest.raises(RuntimeError, match=r"float count.* does not match .*int _1"):
        torch.ops.classic.mistyped(torch.zeros(2), 1.0)


def test_calls_keep_no_tensor_alive(classic):
    def storages_of(call):
        x = torch.ones(2, 2)
        try:
            return [weakref.ref(each.untyped_storage()) for each in (x, call(x))]
        except NotImplementedError:
            assert call is classic.mixed
            return [weakref.ref(x.untyped_storage())]

    for call in (classic.row_sums, torch.ops.classic.row_sums, classic.mixed):
        assert not any(each() is not None for each in storages_of(call)), call


def test_threads_may_make_a_first_launch_at_once():
    code = "from tests.adapters.test_extensions import launch_in_threads; launch_in_threads()"
    run_python(code, environment_with("classic", PTXWHEEL_DEVICE="cpu", PTXWHEEL_CPU_ARCH="8.0"))


def launch_in_threads():
    module, together = importlib.import_module("classic_c"), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: (together.wait(), module.launch_once())[1], range(4))) == [1] * 4


def test_bound_functions_beside_threads_and_forks():
    code = "from tests.adapters.test_extensions import use_threads_and_fork; use_threads_and_fork()"
    # Python's debugging allocator ends a process that calls it without the GIL.
    more = {"PTXWHEEL_DEVICE": "cpu", "PTXWHEEL_CPU_ARCH": "8.0", "PYTHONMALLOC": "debug"}
    run_python(code, environment_with("classic", **more))


def use_threads_and_fork():
    module = importlib.import_module("classic_c")
    module.in_thread(x := torch.full((2,), 3.0))
    assert x.tolist() == [1, 6]
    assert module.with_objects("given") == ["given", [1.5], None]

    (has_begun, begin), (has_ended, end) = os.pipe(), os.pipe()
    threading.Thread(target=module.echo, args=(begin, has_ended), daemon=True).start()
    os.read(has_begun, 1)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(len(module.with_objects(None)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    os.write(end, b"x")

    # A daemon thread that is still making calls must not spoil the exit.
    module.launch_once()
    threading.Thread(target=lambda: all(iter(module.launch_once, None)), daemon=True).start()


def test_a_library_that_is_loaded_by_its_path_registers_its_operators():
    code = f"""
import torch
torch.ops.load_library({str(site_with("classic") / "classic_c.so")!r})
print(torch.ops.classic.row_sums(torch.ones(2, 3)).tolist())"""
    assert run_python(code, environment_with("classic", PTXWHEEL_DEVICE="cpu")) == "[3.0, 3.0]"


@pytest.mark.parametrize(
    ("name", "loading"),
    [("classic", "import classic_c"), ("stable", "import stable_c"), ("stable", "load_library('stable_c')")],
)
def test_another_thread_can_load_a_library_while_an_import_registers_operators(name, loading):
    code = f"""
import ctypes, faulthandler, threading, torch
from ptxwheel import load_library
from ptxwheel.host import torch_operators

def implement(*arguments, register=torch_operators._register):
    thread = threading.Thread(target=lambda: print(bool(ctypes.CDLL("libm.so.6")), end=" "))
    thread.start()
    thread.join()
    register(*arguments)

torch_operators._register = implement
faulthandler.dump_traceback_later(60, exit=True)
{loading}"""
    assert set(run_python(code, environment_with(name, PTXWHEEL_DEVICE="cpu")).split()) == {"True"}


def test_a_failure_to_register_is_raised_by_the_import():
    code = """
import torch
taken = torch.library.Library("classic", "FRAGMENT")
taken.define("row_sums(int x) -> int")
try:
    import classic_c
except RuntimeError as error:
    print(error)"""
    assert_mentions(run_python(code, environment_with("classic")), "classic::row_sums", "multiple times")


def launch_beside_a_torch_with_two_gpus():
    """torch cannot start on the fake driver, so its C functions for devices and streams are played here."""
    from cuda.bindings import driver

    from ptxwheel.host import torch_calls

    driver.cuInit(0)
    contexts, streams, devices = [driver.cuDevicePrimaryCtxRetain(i)[1] for i in (0, 1)], [], [0]
    for context in reversed(contexts):
        driver.cuCtxSetCurrent(context)
        streams.insert(0, int(driver.cuStreamCreate(1)[1]))

    def store(address, kind, value):
        kind.from_address(address).value = value

    def switch(change):
        change()
        driver.cuCtxSetCurrent(contexts[devices[-1]])

    def played(function, *parameters):
        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(lambda *given: function(*given) or 0)

    index, pointer = ctypes.c_int, ctypes.c_void_p
    functions = {
        "aoti_torch_get_current_device_index": played(lambda to: store(to, index, devices[-1]), pointer),
        "aoti_torch_get_current_cuda_stream": played(
            lambda i, to: store(to, pointer, streams[i]), index, pointer
        ),
        "aoti_torch_create_cuda_guard": played(
            lambda i, to: switch(lambda: devices.append(i)) or store(to, pointer, 1), index, pointer
        ),
        "aoti_torch_delete_cuda_guard": played(lambda _: switch(devices.pop), pointer),
    }
    torchs = torch_calls.c_function
    torch_calls.c_function = lambda name: functions.get(name) or torchs(name)
    module, launches = importlib.import_module("classic_c"), inside.watch_launches()
    module.launch_on(1)
    module.launch(1)
    assert [each.stream for each in launches] == streams[::-1]
    with pytest.raises(RuntimeError, match="x must be on a GPU"):
        module.row_sums(torch.ones(1, 1))


def test_launches_go_to_torchs_device_and_stream(tmp_path, monkeypatch):
    monkeypatch.delenv("PTXWHEEL_DEVICE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(site_with("classic")))
    fake = FakeDriver(tmp_path, devices=["8.0", "8.6"])
    fake.run(launch_beside_a_torch_with_two_gpus)
    assert [call["device"] for call in fake.calls("cuLaunchKernel", "cuLaunchKernelEx")] == [1, 0]


def test_sources_on_the_stable_abi(monkeypatch):
    imported("stable", monkeypatch)
    x = torch.arange(8.0)[::2]
    doubled, zeros, full = torch.ops.stable.doubled(x, 4)
    assert (doubled.tolist(), zeros.tolist(), full.tolist()) == ([0, 4, 8, 12], [0, 0], [1.5, 1.5])
    assert torch.ops.stable.doubled(x, 3)[0][3].isnan()
    with pytest.raises(RuntimeError, match="byte 16 of the storage"):
        torch.ops.stable.doubled(x, 5)
    with pytest.raises(RuntimeError, match="x must be a vector"):
        torch.ops.stable.doubled(x[None], 4)


LACKING = """
#include <torch/extension.h>
void f(at::Tensor x) { x.erfinv(); at::native::unknown(x); torch::randn({1}); x.view(1, 2, 3); }
void g(at::Tensor x) { x.index({true}); }
struct F : torch::autograd::Function<F> {};
PYBIND11_MODULE(m, m) { py::class_<F> c; m.def("f", [](std::set<int>) {}); }
"""


@pytest.mark.parametrize("file", ["a.cpp", "a.cu"])
def test_what_the_stand_in_lacks_is_named(tmp_path, file):
    def error_of(source):
        sample = with_sources(Sample(tmp_path), "lacking", f'sources = ["{file}", "empty.cu"]')
        sample.write({file: source})
        with shared_build_cache(), pytest.raises(SystemExit) as caught:
            sample.hook("build_wheel")
        return str(caught.value)

    error = error_of(LACKING)
    assert_mentions(error, "lacks torch::autograd::Function", "lacks py::class_", "cannot convert this type")
    assert_mentions(
        error.splitlines()[-1], "stand-in", "at::Tensor::erfinv", "torch::randn", "at::Tensor::view"
    )
    assert_mentions(error, "TensorIndex::TensorIndex(", "deleted function")
    assert "lacks <ATen/Generator.h>" in error_of("#include <ATen/Generator.h>\n")


def test_tests_for_a_gpu_run_under_the_plugin(tmp_path):
    (tmp_path / "conftest.py").write_text("import classic_c\n")
    (tmp_path / "test_on_gpu.py").write_text(
        """
import classic_c, pytest, torch

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sums():
    layer = torch.nn.Linear(3, 2).cuda().to("cuda:0")
    x = layer(torch.ones(4, 3, device="cuda").to(torch.device("cuda"), torch.float32))
    assert x.is_cuda
    torch.testing.assert_close(torch.ops.classic.row_sums(x.detach()), x.sum(1))
    torch.cuda.synchronize()
    x.sum().backward()
    torch.optim.Adam(layer.parameters()).step()
"""
    )
    command = [sys.executable, "-m", "pytest", "-p", "ptxwheel.cuda_on_cpu"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment_with("classic"), capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
