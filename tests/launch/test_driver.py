"""The driver layer, through the real cuda-bindings and the fake libcuda."""

import multiprocessing
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from ptxwheel import driver
from ptxwheel.devices import open_device
from ptxwheel.devices.programs import Program
from ptxwheel.errors import ArgumentError, DriverError, NoDeviceError
from ptxwheel.launch.module import Module
from ptxwheel.targets import Target
from tests.support.fake_driver import SYNCHRONIZING, FakeDriver, inside, on_fake_driver
from tests.support.fake_driver.inside import InterfaceArray, ok
from tests.support.tiny_kernels import INFO, PTX, cubin, module_of, run_saxpy, tiny_module

ONE = (1, 1, 1)


@on_fake_driver(devices=["8.6", "9.0"], version="13.1")
def test_devices_are_described_without_a_context():
    assert driver.version() == (13, 1)
    assert driver.device_count() == 2
    assert driver.current_device() == 0
    assert driver.device(1) == driver.Device(1, "Fake sm_90", Target(9, 0), 132, 232448, 233472, 50 << 20)
    with pytest.raises(NoDeviceError, match="no GPU 2: this process sees 2"):
        driver.device(2)
    assert not inside.calls("cuDevicePrimaryCtxRetain")
    inside.set_device(1)
    assert driver.current_device() == 1


def why_no_device():
    assert driver.device_count() == 0
    with pytest.raises(NoDeviceError) as caught:
        driver.device(0)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"devices": []}, "CUDA_VISIBLE_DEVICES"),
        ({"version": "11.8"}, "update it to 525"),
        ({"fail": {"cuInit": 803}}, "reboot"),
        ({"fail": {"cuDriverGetVersion": 34}}, "stubs folder"),
    ],
)
def test_an_unusable_driver_is_explained(tmp_path, settings, remedy):
    assert remedy in FakeDriver(tmp_path, **settings).run(why_no_device)


@on_fake_driver(version="12.4")
def test_a_cuda_12_driver_needs_cuda_12_bindings():
    if cu.CUDA_VERSION >= 13000:
        assert "install ptxwheel[cu12]" in why_no_device()
    else:
        assert driver.device_count() == 1


@on_fake_driver(devices=["8.0", "9.0"])
def test_linking():
    assert driver.link(PTX, 1) == cubin(90)
    driver.link(PTX.encode(), 0, ["--maxrregcount=32", "-O2", "-lineinfo"])
    assert inside.calls("cuLinkCreate")[-1]["options"] == " --maxrregcount=32 -O2 -lineinfo"
    with pytest.raises(DriverError, match="no option like --fancy"):
        driver.link(PTX, 0, ["--fancy"])
    with pytest.raises(DriverError, match=r"(?s)CUDA_ERROR_INVALID_PTX.*line \d+.*fmb"):
        driver.link(PTX.replace("fma", "fmb"), 0)
    os.environ["CUDA_DISABLE_PTX_JIT"] = "1"
    with pytest.raises(DriverError, match="CUDA_DISABLE_PTX_JIT is set") as caught:
        driver.link(PTX, 0)
    assert caught.value.name == "CUDA_ERROR_JIT_COMPILATION_DISABLED"
    assert len(inside.calls("cuLinkDestroy")) == len(inside.calls("cuLinkCreate")) == 4
    assert inside.current_context() == 0


@on_fake_driver(refused_cubins=1)
def test_loading():
    module = tiny_module()
    assert not inside.calls(), "making a module needs no driver"
    with pytest.raises(DriverError) as caught:
        module.load()
    assert caught.value.name == "CUDA_ERROR_INVALID_IMAGE"
    assert module.load() is module.load()
    assert module.cubin == cubin(80)
    with pytest.raises(DriverError, match=r"another kind of GPU: use `kernel\.on"):
        tiny_module(arch=90).load()

    seen = inside.watch_launches()
    program = Program(PTX.encode(), "driver", is_cubin=False, options=("--maxrregcount=40",))
    direct = Module(INFO, program, open_device(arch="8.0"))
    direct.function("nothing")(grid=1, block=1)
    assert direct.cubin is None
    assert seen[0].image == PTX.encode()
    assert inside.calls("cuModuleLoadDataEx")[-1]["options"] == " --maxrregcount=40"


@on_fake_driver(devices=["8.0", "8.0"])
def test_arrays_choose_the_device_and_the_current_one_stays():
    seen = inside.watch_launches(run_saxpy)
    saxpy = tiny_module(device=0).function("saxpy")
    x, y = (InterfaceArray(np.ones(5, np.float32), device=1) for _ in "xy")

    def call():
        before = inside.current_context()
        saxpy(5, 2.0, x, y, grid=1, block=32)
        assert inside.current_context() == before

    inside.set_device(0)
    call()
    with ThreadPoolExecutor() as threads:
        threads.submit(call).result()
    assert [launch.device for launch in seen] == [1, 1]
    assert y.host.tolist() == [5] * 5
    with pytest.raises(
        ArgumentError, match="argument 4 of saxpy is on GPU 0 but argument 3 of saxpy is on GPU 1"
    ):
        saxpy(5, 2.0, x, InterfaceArray(np.ones(5, np.float32), device=0), grid=1, block=32)
    assert not inside.calls(*SYNCHRONIZING)


@on_fake_driver()
def test_each_context_gets_its_own_handles():
    seen = inside.watch_launches()
    nothing = tiny_module().function("nothing")
    for change in (
        lambda: inside.set_device(0),
        lambda: inside.push_new_context(0),
        lambda: (cu.cuCtxPopCurrent(), cu.cuDevicePrimaryCtxReset(0)),
    ):
        change()
        nothing.launch(b"", ONE, ONE, 0, 0)
        nothing.launch(b"", ONE, ONE, 0, 0)
    assert len(seen) == 6
    assert len(inside.calls("cuModuleLoadDataEx")) == 3


@on_fake_driver()
def test_a_repeated_launch_is_two_driver_calls():
    inside.set_device(0)
    nothing = tiny_module().function("nothing")
    nothing.launch(b"", ONE, ONE, 0, 0)
    inside.forget_calls()
    nothing.launch(b"", ONE, ONE, 0, 0)
    assert [call["name"] for call in inside.calls()] == ["cuCtxGetId", "cuLaunchKernel"]


@on_fake_driver(devices=["9.0"])
def test_threads_do_not_mix_their_parameters_or_tensor_maps():
    seen = inside.watch_launches()
    stage = tiny_module(arch=90).function("stage")
    tensor_map = driver.TensorMap(0, (64, 8), (128,), (64, 8))

    def work(n):
        stage.launch(struct.pack("<QI", n, n), (n, 1, 1), ONE, 0, 0)
        assert inside.read_tensor_map(tensor_map.at(16 * n))["address"] == 16 * n

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(1, 1001)))
    assert sorted((launch.grid[0], *launch.unpack("QI")) for launch in seen) == [
        (n, n, n) for n in range(1, 1001)
    ]


def _in_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0


@on_fake_driver()
def test_forked_workers():
    nothing = tiny_module().function("nothing")
    _in_fork(lambda: nothing(grid=1, block=1))  # before CUDA has started, a fork is free to use it
    nothing(grid=1, block=1)
    held = [driver.Allocation(16, 0, 0)]
    inside.forget_calls()

    def refused():
        held.clear()
        with pytest.raises(NoDeviceError, match="'spawn'"):
            nothing.launch(b"", ONE, ONE, 0, 0)

    _in_fork(refused)
    assert not inside.calls(), "the child used its parent's handles"


@on_fake_driver(devices=["8.6"])
def test_launch_limits():
    seen = inside.watch_launches()
    module = tiny_module()
    room = 99 * 1024 - 400
    module.function("stage")(None, 1, grid=1, block=1, shared=room)
    with pytest.raises(ArgumentError, match=f"leaves it {room} bytes"):
        module.function("stage")(None, 1, grid=1, block=1, shared=room + 1)
    with pytest.raises(ArgumentError, match="at most 256 threads"):
        module.function("saxpy")(0, 0.0, None, None, grid=1, block=(32, 9))
    with pytest.raises(ArgumentError, match="a grid can be at most"):
        module.function("nothing")(grid=(1, 65536), block=1)
    module.function("nothing")(grid=(4, 0), block=1)
    module.function("nothing").launch(b"", (0, 1, 1), ONE, 0, 0)
    assert [launch.shared for launch in seen] == [room]


@on_fake_driver(devices=["9.0"])
def test_tensor_maps():
    layout = {"shape": (128, 3, 1000, 2), "byte_strides": (256, 768, 768000), "box": (64, 1, 128, 1)}
    tensor_map = driver.TensorMap(0, **layout)
    for address in (4096, 1 << 40):
        descriptor = tensor_map.at(address)
        assert len(descriptor) == 128
        assert inside.read_tensor_map(descriptor) == layout | {
            "address": address,
            "item_size": 2,
            "swizzle": 128,
        }
    assert len(inside.calls("cuTensorMapEncodeTiled")) == 1
    for rows in (7, 7, 1000):
        made = inside.read_tensor_map(tensor_map.at(4096, (128, 3, rows, 2, 256, 768, 768 * rows)))
        assert (made["shape"][2], made["byte_strides"][2]) == (rows, 768 * rows)
    assert [call["status"] for call in inside.calls("cuTensorMapEncodeTiled")].count(0) == 3
    with pytest.raises(DriverError, match=r"byte_strides=\(-256, "):
        tensor_map.at(4096, (128, 3, 7, 2, -256, 768, 768000))
    with pytest.raises(DriverError, match="tensor map at 0x1002 with shape"):
        tensor_map.at(4098)
    for wrong in ({"box": (128, 1, 1, 1)}, {"box": (64, 1, 257, 1)}, {"byte_strides": (256, 776, 776000)}):
        with pytest.raises(DriverError, match="CUDA_ERROR_INVALID_VALUE"):
            driver.TensorMap(0, **layout | wrong).at(4096)


@on_fake_driver(devices=["9.0"])
def test_even_a_first_use_is_legal_during_capture():
    inside.set_device(0)
    seen = inside.watch_launches()
    stream = inside.new_stream(blocking=True)
    dropped = [driver.Allocation(64, 0, stream), driver.Allocation(64, 0, 0)]
    with inside.capture(stream) as replay:
        dropped.clear()
        module = module_of(driver.link(PTX, 0))
        workspace = driver.Allocation(256, 0, stream)
        driver.zero(workspace.pointer, 256, 0, stream)
        driver.TensorMap(0, (64, 2), (128,), (64, 2)).at(workspace.pointer)
        module.function("stage")(workspace.pointer, 7, grid=1, block=1, shared=200_000, stream=stream)
        del workspace
        driver.release_unused()
    assert not seen
    replay()
    assert len(seen) == 1
    driver.release_unused()
    assert [call["status"] for call in inside.calls("cuMemFreeAsync")] == [0, 0, 0]


@on_fake_driver()
def test_the_fake_driver_is_strict_about_capture():
    inside.set_device(0)
    with pytest.raises(AssertionError, match="CAPTURE_INVALIDATED"), inside.capture(inside.new_stream()):
        assert cu.cuModuleLoadData(cubin(80))[0].name == "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"


@on_fake_driver(devices=["8.0", "5.0"])
def test_the_pool_keeps_its_memory_across_synchronisations():
    inside.set_device(0)
    for _ in range(5):
        memory = driver.Allocation(1000, 0, 0)
        driver.zero(memory.pointer, 999, 0, 0)
        assert inside.memory(memory.pointer, 1000, np.uint8).tolist() == [0] * 999 + [255]
        del memory
        ok(cu.cuCtxSynchronize())
    assert sum("fresh_bytes" in call for call in inside.calls()) == 1

    without_pools = driver.Allocation(0, 1, 0)
    assert driver.pointer_device(without_pools.pointer) == 1
    del without_pools
    assert [call["status"] for call in inside.calls("cuMemFree")] == [0]


@on_fake_driver(devices=["10.0"], version="13.1")
def test_a_small_tensor_s_map_is_repaired_for_the_drivers_that_need_it():
    def has_bit_85(rows, row_bytes):
        descriptor = driver.TensorMap(0, (64, rows), (row_bytes,), (64, 8)).at(4096)
        return bool(int.from_bytes(descriptor, "little") >> 85 & 1)

    assert not has_bit_85(8, 256)
    assert not has_bit_85(512, 256), "it ends 128 bytes short of 128 KiB"
    assert has_bit_85(1024, 128)
    assert has_bit_85(8, 1 << 15), "it holds little, but spans more than 128 KiB"
