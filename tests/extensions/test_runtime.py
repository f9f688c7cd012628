"""The replacement for libcudart, from one wheel: on the CPU device, and on the fake driver."""

import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import ptxwheel
from ptxwheel.loader.discovery import find_bundle
from tests.support import fake_gpu
from tests.support.fake_driver import FakeDriver, inside, on_fake_driver
from tests.support.processes import run_python
from tests.support.samples import needs_nvcc

pytestmark = [needs_nvcc, pytest.mark.usefixtures("scenarios")]

ON_ANY_DEVICE = [
    "attributes_and_occupancy",
    "clusters",
    "devices",
    "errors_of_launches",
    "every_form_of_launch",
    "launching_another_files_template",
    "memory",
    "sorting_with_cub",
    "streams_events_and_graphs",
    "symbols",
    "threads_of_its_own",
]
# The fake driver lacks these, or keeps them where its kernels cannot see them.
ON_THE_CPU_DEVICE = [
    "copies_in_three_dimensions",
    "graphs_built_by_hand",
    "other_kinds_of_memory",
    "tensor_maps",
    "variables_in_kernels",
]


def load():
    library = ptxwheel.load_library("scenarios._C")
    library.add_to.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p
    return library


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", "9.0")
    return load()


@pytest.mark.parametrize("scenario", ON_ANY_DEVICE + ON_THE_CPU_DEVICE)
def test_on_the_cpu_device(library, scenario):
    library[scenario]()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scenario",
    ["every_form_of_launch", "graphs_built_by_hand", "sorting_with_cub", "symbols", "variables_in_kernels"],
)
def test_on_a_gpu(scenario):
    run_python(f"import ptxwheel; ptxwheel.load_library('scenarios._C').{scenario}()")


@on_fake_driver(devices=["9.0"])
def test_on_the_fake_driver():
    bundle = find_bundle("scenarios._C")
    texts = {
        function.symbol: bundle.ptx("9.0", name)
        for name, module in bundle.modules("9.0").items()
        for function in module.functions.values()
    }
    inside.watch_launches(lambda launch: fake_gpu.run_on_cpu(texts[launch.function], launch))
    for scenario in ON_ANY_DEVICE:
        load()[scenario]()


def first_launch():
    """Whether it assembled, and how many kernels were in what it loaded."""
    records = []
    logging.getLogger("ptxwheel").setLevel(logging.INFO)
    logging.getLogger("ptxwheel").addFilter(lambda record: records.append(record))
    launches = inside.watch_launches()
    assert load().add_to(256, 4, 1, None) == 0
    (origin,) = (record.origin for record in records if hasattr(record, "origin"))
    return origin, b"through_shared" in launches[0].image


def test_a_kernel_is_assembled_alone_and_then_cached(tmp_path):
    assert FakeDriver(tmp_path).run(first_launch) == ("jit", False)
    assert FakeDriver(tmp_path).run(first_launch) == ("cache", False)


def test_after_ptxwheel_warm_nothing_is_assembled(tmp_path):
    command = [sys.executable, "-m", "ptxwheel", "warm", "scenarios._C", "--arch", "8.0"]
    subprocess.run(command, check=True)
    assert FakeDriver(tmp_path).run(first_launch) == ("cache", True)


@on_fake_driver()
def test_a_later_launch_is_two_calls_of_the_driver_and_no_python():
    add_to = load().add_to
    add_to(256, 4, 1, None)
    inside.forget_calls()
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    add_to(256, 4, 1, None)
    sys.setprofile(None)
    assert entered == []
    assert [call["name"] for call in inside.calls()] == ["cuCtxGetId", "cuLaunchKernel"]


@on_fake_driver()
def test_even_the_first_launch_can_be_captured():
    launches = inside.watch_launches()
    inside.set_device(0)
    stream = inside.new_stream()
    with inside.capture(stream) as replay:
        assert load().add_to(256, 4, 9, stream) == 0
    assert launches == []
    replay()
    assert [(each.stream, each.block, each.unpack("Qi")) for each in launches] == [
        (stream, (4, 1, 1), (256, 9))
    ]


@on_fake_driver(devices=["8.0", "9.0"])
def test_launches_follow_the_current_context():
    library, launches = load(), inside.watch_launches()
    assert library.device_count() == 2
    for device in (1, 0, 1):
        inside.set_device(device)
        assert (library.current_device(), library.add_to(256, 1, 1, None)) == (device, 0)
    library.reset_device()
    assert library.add_to(256, 1, 1, None) == 0
    inside.push_new_context(0)
    assert library.add_to(256, 1, 1, None) == 0
    assert [each.device for each in launches] == [1, 0, 1, 1, 0]
    assert launches[0].image != launches[1].image


@on_fake_driver()
def test_threads_that_launch_at_once_load_the_kernel_once():
    add_to, ready = load().add_to, threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: (ready.wait(), add_to(256, 1, 1, None))[1], range(4))) == [0] * 4
    assert (len(inside.calls("cuModuleLoadDataEx")), len(inside.calls("cuLaunchKernel"))) == (1, 4)


@on_fake_driver(devices=[])
def test_with_no_gpu_only_using_one_raises():
    assert load().device_count() == 0
    with pytest.raises(ptxwheel.NoDeviceError, match="PTXWHEEL_DEVICE=cpu"):
        load().add_to(256, 1, 1, None)


@on_fake_driver(devices=["7.5"])
def test_a_gpu_that_no_target_serves_is_named():
    with pytest.raises(ptxwheel.TargetError, match=r"7\.5"):
        load().add_to(256, 1, 1, None)


def call_cublas():
    try:
        return load().use_cublas()
    except ptxwheel.Error as error:
        return str(error)


@pytest.mark.parametrize(
    ("version", "file"), [("12.4", "cublas/lib/libcublas.so.12"), ("13.0", "cu13/lib/libcublas.so.13")]
)
def test_cublas_comes_from_the_wheel_that_the_driver_can_run(tmp_path, monkeypatch, version, file):
    path = tmp_path / "wheels/nvidia" / file
    path.parent.mkdir(parents=True)
    source = b"int cublasCreate_v2(void** handle) { return 42; }"
    subprocess.run(["g++", "-shared", "-x", "c", "-", "-o", path], input=source, check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "wheels"), prepend=os.pathsep)
    assert FakeDriver(tmp_path, version=version).run(call_cublas) == 42


def test_a_missing_cublas_names_its_wheel(tmp_path):
    assert "pip install nvidia-cublas-cu12" in FakeDriver(tmp_path, version="12.4").run(call_cublas)


def test_the_cpu_device_refuses_cublas_by_name(library):
    with pytest.raises(ptxwheel.UnsupportedError, match="cublasCreate_v2"):
        library.use_cublas()


@pytest.mark.usefixtures("library")
def test_host_code_that_exits_on_an_error_still_explains_it():
    program = "import ptxwheel; ptxwheel.load_library('scenarios._C').use_cublas_or_exit()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 3
    assert all("does not support cublasCreate_v2" in text for text in (done.stdout, done.stderr))


def test_a_fault_reaches_python_whether_host_code_ignores_it_or_throws(library):
    for function, kind in ((library.race_unchecked, "race"), (library.overrun_and_throw, "bounds")):
        with pytest.raises(ptxwheel.KernelFault) as caught:
            function()
        assert caught.value.kind == kind
        library.every_form_of_launch()  # the fault is over


def test_ctrl_c_ends_a_loop_of_launches(library):
    value = np.zeros(1, np.int32)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            library.launch_after_ctrl_c(ctypes.c_void_p(value.ctypes.data))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert value[0] == 1


def test_a_fault_with_no_python_caller_is_logged(library, caplog):
    library.overrun_on_a_thread()
    assert "byte 8 of memory from cudaMalloc, which spans 8 bytes" in caplog.text


def test_copies_are_checked_too(library):
    with pytest.raises(ptxwheel.ArgumentError, match=r"8 bytes at .* are out of bounds"):
        library.copy_too_much()


def test_an_array_that_is_passed_by_address_keeps_its_bounds(library):
    model = SimpleNamespace(layers=[np.arange(4, dtype=np.int32)])
    library.add_to(model.layers[0].ctypes.data, 4, 10, None)
    assert model.layers[0].tolist() == [10, 11, 12, 13]
    with pytest.raises(ptxwheel.KernelFault, match="byte 16 of the caller's array"):
        library.add_to(model.layers[0].ctypes.data, 5, 10, None)
    array = weakref.ref(model.layers.pop())
    gc.collect()
    assert array() is None


@pytest.mark.parametrize(
    ("which", "kind", "message"),
    [
        (0, ValueError, "no such thing"),
        (1, IndexError, "past the end"),
        (2, MemoryError, "bad_alloc"),
        (3, RuntimeError, "déjà vu"),
        (4, RuntimeError, "no std::exception"),
    ],
)
def test_a_cpp_exception_becomes_pythons(library, which, kind, message):
    with pytest.raises(kind, match=message):
        library.throw_one(which)


def test_arguments_and_results_of_every_kind_pass_the_guard(library):
    def struct(**fields):
        return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})

    large, function = struct(values=ctypes.c_long * 100)(), library["sum_of_all"]
    large.values[99] = 1000
    function.argtypes = [*[ctypes.c_long] * 7, *[ctypes.c_double] * 9, type(large)]
    function.restype = struct(whole=ctypes.c_long, part=ctypes.c_double)
    result = function(*range(1, 8), *(n / 2 for n in range(1, 10)), large)
    assert (result.whole, result.part) == (1140, 142.5)
    with pytest.raises(ptxwheel.ArgumentError, match="by pointer"):
        function.argtypes = [struct(values=ctypes.c_long * 200)]


def test_arguments_that_the_guard_would_cut_short_are_refused_however_they_are_passed(library):
    def struct(longs):
        return type("Struct", (ctypes.Structure,), {"_fields_": [("values", ctypes.c_long * longs)]})()

    function, large, too_large = library["sum_of_all"], struct(100), struct(200)
    large.values[99], function.restype = 1000, ctypes.c_long
    numbers = [*map(ctypes.c_long, range(1, 8)), *[ctypes.c_double()] * 9]
    assert function(*numbers, large) == 1140
    for arguments in ([too_large], [large, large], [0] * 200, [SimpleNamespace(_as_parameter_=too_large)]):
        with pytest.raises(ptxwheel.ArgumentError, match="by pointer"):
            function(*arguments)

    function.argtypes = [*map(type, numbers), SimpleNamespace(from_param=struct)]
    assert function(*numbers, 100) == 140
    with pytest.raises(ptxwheel.ArgumentError, match="by pointer"):
        function(*numbers, 200)
    function.argtypes = [*map(type, numbers)]
    with pytest.raises(TypeError, match="takes 16 arguments"):
        function(*numbers, too_large)
    function.argtypes = None
    assert function(*numbers, large) == 1140


@pytest.mark.usefixtures("library")
def test_plain_ctypes_can_load_it_and_a_destructor_may_outlive_python():
    program = """if True:
        import ctypes, importlib.util
        library = ctypes.CDLL(importlib.util.find_spec("scenarios._C").origin)
        library.launching_another_files_template()
        library.keep_memory_until_exit()
    """
    assert run_python(program) == "freed with status 0"


def test_wrong_names_are_explained(library):
    foreign = "numpy._core._multiarray_umath"
    for name, words in (("no.such", "pip install -e"), ("json", "No installed"), (foreign, "ctypes.CDLL")):
        with pytest.raises(ptxwheel.KernelNotFoundError, match=words):
            ptxwheel.load_library(name)
    with pytest.raises(AttributeError, match='extern "C"'):
        library.launching_amount()
