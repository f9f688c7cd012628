"""Each kind of array: its view, its stream, how long it lives, and the kind of result that comes back."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

from ptxwheel import arrays, driver
from ptxwheel.devices.cuda import dlpack
from ptxwheel.devices.host_arrays import numpy_type
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tests.support import stand_ins
from tests.support.fake_driver import SYNCHRONIZING, inside, on_fake_driver
from tests.support.fake_driver.inside import DLPackArray, InterfaceArray
from tests.support.tiny_kernels import doubled, run_saxpy, tiny_module


def ones():
    return np.ones(4, np.float32)


def waits():
    """Each (first stream, waiting stream) that was ordered through an event."""
    recorded = {call["event"]: call["stream"] for call in inside.calls("cuEventRecord")}
    return [(recorded[call["event"]], call["stream"]) for call in inside.calls("cuStreamWaitEvent")]


def start():
    inside.set_device(0)
    saxpy = tiny_module().function("saxpy")
    return saxpy, inside.watch_launches(run_saxpy), inside.new_stream(), inside.new_stream()


@pytest.mark.parametrize(
    "stream",
    [
        4096,
        cu.CUstream(4096),
        SimpleNamespace(cuda_stream=4096),
        SimpleNamespace(ptr=4096),
        SimpleNamespace(__cuda_stream__=lambda: (0, 4096)),
    ],
)
def test_streams_of_every_kind(stream):
    assert arrays.stream_handle(stream) == 4096


@pytest.mark.parametrize(
    ("stream", "error"), [("0", ArgumentTypeError), (True, ArgumentTypeError), (-1, ArgumentError)]
)
def test_what_is_no_stream(stream, error):
    with pytest.raises(error, match="stream"):
        arrays.stream_handle(stream)


@on_fake_driver(devices=["8.0", "8.0"])
def test_views_keep_shape_strides_and_type():
    cupy = stand_ins.install_cupy()
    for kind in (InterfaceArray, DLPackArray, cupy.ndarray):
        for dtype in ("float16", numpy_type("bfloat16"), "int32", "bool", "float64"):
            host = np.zeros((3, 4, 5), dtype)[1:, ::2].transpose(2, 0, 1)
            array = kind(host, 1)
            view = arrays.scope_for(array, "x").view(array, "x")
            assert view[:5] == (host.ctypes.data, (5, 2, 2), (1, 20, 10), np.dtype(dtype).name, 1)


@on_fake_driver()
def test_arrays_that_cannot_be_used():
    frozen = ones()
    frozen.flags.writeable = False
    scope = arrays.scope_for(InterfaceArray(ones()), "x")
    for kind in (InterfaceArray, DLPackArray):
        scope.view(kind(frozen), "x")
        with pytest.raises(ArgumentError, match="out is written in place, but it is read-only"):
            scope.view(kind(frozen), "out", writable=True)
    with pytest.raises(ArgumentError, match="not whole elements"):
        scope.view(InterfaceArray(np.zeros(4, "f4,i1")["f0"]), "x")
    with pytest.raises(ArgumentError, match="y is in host memory"):
        scope.view(SimpleNamespace(__cuda_array_interface__=np.ones(1 << 20).__array_interface__), "y")
    with pytest.raises(ArgumentTypeError, match=r"y must be a GPU array .* not list"):
        scope.view([1.0], "y")


@on_fake_driver()
def test_dlpack_capsules_that_cannot_be_trusted():
    class Altered(DLPackArray):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            header = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
            inside.memory(header, 8, "uint32")[self.word] = 2
            return capsule

    array = Altered(ones())
    with arrays.scope_for(array, "x") as scope:
        array.word = 0  # the major version
        with pytest.raises(ArgumentTypeError, match="it came as DLPack 2"):
            scope.view(array, "x")
        array.word = 6  # the flags, where 2 marks a copy
        with pytest.raises(ArgumentError, match="out is written in place"):
            scope.view(array, "out", writable=True)


@on_fake_driver()
def test_a_launch_follows_the_work_that_made_its_arrays():
    saxpy, seen, first, second = start()
    x, y = InterfaceArray(ones(), stream=first), DLPackArray(ones())
    saxpy(4, 2.0, x, y, grid=1, block=32)
    assert (seen[-1].stream, y.streams, waits()) == (first, [first], [])
    saxpy(4, 2.0, x, y, grid=1, block=32, stream=second)
    assert (seen[-1].stream, y.streams[-1], waits()) == (second, second, [(first, second)])
    saxpy(4, 2.0, y, y, grid=1, block=32)
    assert (seen[-1].stream, y.streams[-1]) == (0, 1), "DLPack calls the default stream 1"
    assert y.host.tolist() == [15] * 4
    assert not inside.calls(*SYNCHRONIZING)


@on_fake_driver()
def test_an_array_lives_until_the_gpu_is_done_with_it():
    saxpy, _, stream, _ = start()
    y = InterfaceArray(ones())
    for kind in (InterfaceArray, DLPackArray):
        host = ones()
        alive = weakref.ref(host)
        inside.set_busy(True)
        saxpy(4, 2.0, kind(host), y, grid=1, block=32, stream=stream)
        del host
        saxpy(4, 2.0, y, y, grid=1, block=32, stream=stream)
        assert alive() is not None
        inside.set_busy(False)
        saxpy(4, 2.0, y, y, grid=1, block=32, stream=stream)
        assert alive() is None
    driver.release_unused()
    assert len(inside.calls("cuEventCreate")) == len(inside.calls("cuEventDestroy"))


@on_fake_driver()
def test_a_result_for_an_unknown_library_is_shared_in_stream_order():
    saxpy, _, first, second = start()
    result = doubled(saxpy, DLPackArray(ones()), first)
    assert result.__cuda_array_interface__["stream"] == first
    again = doubled(saxpy, result)
    assert (again.stream, waits()) == (first, [])

    view, _ = dlpack.read(again, "result", second)
    assert (view.shape, view.dtype, view.device, waits()) == ((4,), "float32", 0, [(first, second)])
    del result, again
    assert inside.memory(view.pointer, 4, "float32").tolist() == [4] * 4, "the capsule holds the memory"
    del view
    assert [call["stream"] for call in inside.calls("cuMemFreeAsync")] == [first, first]


@on_fake_driver()
def test_a_captured_call_fills_its_result_at_each_replay():
    saxpy, _, stream, _ = start()
    cupy = stand_ins.install_cupy()
    cupy.current = stream
    for x in (InterfaceArray(ones()), DLPackArray(ones()), cupy.ndarray(ones())):
        with inside.capture(stream) as replay:
            result = doubled(saxpy, x, stream)
        pointer = result.data.ptr if isinstance(result, cupy.ndarray) else result.view.pointer
        for value in (3, 5):
            x.host[:] = value
            replay()
            assert inside.memory(pointer, 4, "float32").tolist() == [2 * value] * 4


@on_fake_driver(devices=["8.0", "8.0"])
def test_cupy():
    saxpy, seen, first, second = start()
    cupy = stand_ins.install_cupy()
    cupy.current = first
    result = doubled(saxpy, cupy.ndarray(ones()))
    assert isinstance(result, cupy.ndarray)
    assert (result.host.tolist(), seen[-1].stream) == ([2] * 4, first)
    assert not inside.calls("cuEventRecord", "cuMemAllocFromPoolAsync"), "CuPy's own pool keeps the order"

    doubled(saxpy, result, second)
    assert (seen[-1].stream, set(waits())) == (second, {(first, second)})
    tiny_module().function("nothing")(grid=1, block=1)
    assert seen[-1].stream == first
    cupy.current = 0
    result = doubled(tiny_module(device=1).function("saxpy"), cupy.ndarray(ones(), 1))
    assert result.device.id == seen[-1].device == 1


@on_fake_driver()
def test_jax():
    saxpy, _, stream, jax_stream = start()
    jax = stand_ins.install_jax(jax_stream)
    x = jax.Array(ones())
    scope = arrays.scope_for(x, "x", stream)
    source, target = scope.view(x, "x"), scope.empty((4,), "float32")
    saxpy(4, 2.0, source.pointer, target.pointer, grid=1, block=32, stream=stream)
    result = scope.result(target)
    assert isinstance(result, jax.Array)
    assert (result.host.tolist(), x.streams, waits()) == ([2] * 4, [stream], [(stream, jax_stream)])
    assert not inside.calls("cuMemAllocFromPoolAsync"), "JAX has taken the GPU's memory for itself"

    with pytest.raises(ArgumentError, match="JAX arrays are immutable"):
        scope.view(x, "out", writable=True)
    with pytest.raises(ArgumentTypeError, match="outside jit"):
        arrays.scope_for(jax.core.Tracer(ones()), "x")
    with inside.capture(stream), pytest.raises(UnsupportedError, match="captured CUDA graph"):
        arrays.scope_for(x, "x", stream).view(x, "x")


@on_fake_driver()
def test_numba():
    saxpy, seen, stream, _ = start()
    cuda = stand_ins.install_numba()
    result = doubled(saxpy, cuda.DeviceNDArray(ones(), stream))
    assert isinstance(result, cuda.DeviceNDArray)
    assert (result.host.tolist(), result.stream, seen[-1].stream) == ([2] * 4, stream, stream)
    assert not inside.calls(*SYNCHRONIZING)
