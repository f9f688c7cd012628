"""The end of a call: what it lets go of and when, captures that it joins, and Ctrl-C at any moment."""

import itertools
import random
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest

from ptxwheel import ArgumentError, arrays, driver
from tests.support import stand_ins
from tests.support.fake_driver import SYNCHRONIZING, inside, on_fake_driver
from tests.support.fake_driver.inside import DLPackArray, InterfaceArray
from tests.support.tiny_kernels import doubled, doubled_as_released, run_saxpy, tiny_module


def ones():
    return np.ones(4, np.float32)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@on_fake_driver()
def test_the_last_call_lets_go_of_its_arrays_with_no_further_call():
    saxpy = tiny_module().function("saxpy")
    for call, kind in itertools.product((doubled, doubled_as_released), (InterfaceArray, DLPackArray)):
        host = ones()
        alive = weakref.ref(host)
        inside.set_busy(True)
        call(saxpy, kind(host))
        del host
        time.sleep(0.05)
        assert alive() is not None, "the GPU is still reading it"
        inside.set_busy(False)
        assert eventually(lambda alive=alive: alive() is None)
    assert eventually(lambda: threading.active_count() == 1)
    assert not inside.calls(*SYNCHRONIZING)


@on_fake_driver()
def test_a_closed_scope_holds_nothing_and_refuses_more_work():
    host = ones()
    alive = weakref.ref(host)
    with arrays.scope_for(x := DLPackArray(host), "x") as scope:
        scope.view(x, "x")
        workspace = scope.workspace(1000)
        assert workspace % 256 == 0 and not inside.calls("cuMemFreeAsync")
    del host, x
    assert alive() is None
    assert [call["pointer"] for call in inside.calls("cuMemFreeAsync")] == [workspace]
    scope.close()
    for use in (lambda: scope.view(DLPackArray(ones()), "x"), lambda: scope.empty((1,), "int8")):
        with pytest.raises(ArgumentError, match="scope is closed"):
            use()


@on_fake_driver()
def test_a_jax_array_can_be_donated_as_soon_as_the_call_returns():
    inside.set_device(0)
    saxpy, stream = tiny_module().function("saxpy"), inside.new_stream()
    jax = stand_ins.install_jax(jax_stream := inside.new_stream())
    inside.set_busy(True)
    for call in (doubled, doubled_as_released, lambda f, x, s: f(4, 1.0, x, 0, grid=1, block=4, stream=s)):
        x = jax.Array(ones())
        references = sys.getrefcount(x.host)  # each export holds one
        inside.forget_calls()
        call(saxpy, x, stream)
        left = sys.getrefcount(x.host)
        assert left == references
        _, used = jax.computations[-1]
        assert used() is x, "JAX must know that the array is still in use"
        *_, record, wait = inside.calls("cuLaunchKernel", "cuEventRecord", "cuStreamWaitEvent")
        assert (record["stream"], wait["stream"], wait["event"]) == (stream, jax_stream, record["event"])
        assert not inside.calls(*SYNCHRONIZING)


@on_fake_driver()
def test_a_side_stream_joins_a_capture_and_leaves_it_whole():
    inside.set_device(0)
    saxpy, main, side = tiny_module().function("saxpy"), inside.new_stream(), inside.new_stream()
    inside.watch_launches(run_saxpy)
    cupy = stand_ins.install_cupy()
    cupy.current = main
    for call in (doubled, doubled_as_released):
        for x in (InterfaceArray(ones(), stream=main), cupy.ndarray(ones())):
            with inside.capture(main) as replay:
                results = [call(saxpy, x, side) for _ in range(2)]
            x.host[:] = 3
            replay()
            for result in results:
                pointer = result.data.ptr if isinstance(result, cupy.ndarray) else result.view.pointer
                assert inside.memory(pointer, 4, "float32").tolist() == [6] * 4
    driver.release_unused()
    assert not [call for call in inside.calls() if call["status"]]


@on_fake_driver()
def test_memory_of_a_thread_s_own_stream_is_freed_after_that_thread_s_work():
    made = []
    thread = threading.Thread(target=lambda: made.append(driver.Allocation(8, 0, 2)))
    thread.start()
    thread.join()
    made.clear()
    driver.Allocation(8, 0, 2)
    assert [call["stream"] for call in inside.calls("cuMemFreeAsync")] == [1, 2]


def interrupted_loops(raise_interrupt, trials):
    """Yield what stops a loop of calls on GPU 1, from a thread that is on GPU 0."""
    inside.set_device(0)
    context, saxpy = inside.current_context(), tiny_module(device=1).function("saxpy")
    arguments = DLPackArray(ones(), 1), InterfaceArray(ones(), 1)
    doubled(saxpy, arguments[0])
    fired = []

    def handler(*_):
        fired.append(True)
        raise_interrupt()

    signal.signal(signal.SIGALRM, handler)
    for trial in range(trials):
        call, x = (doubled, doubled_as_released)[trial % 2], arguments[trial // 2 % 2]
        fired.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
            while not fired:
                call(saxpy, x)
            call(saxpy, x)
            stopped_by = None
        except (KeyboardInterrupt, SystemExit) as interrupt:
            stopped_by = repr(interrupt)
        assert (inside.current_context(), inside.capture_mode()) == (context, 0)
        yield stopped_by


@on_fake_driver(devices=["8.0", "8.0"])
def test_ctrl_c_stops_a_loop_of_calls_and_leaves_the_thread_as_it_was():
    assert set(interrupted_loops(lambda: signal.default_int_handler(2, None), 1000)) == {
        "KeyboardInterrupt()"
    }
    assert set(interrupted_loops(lambda: sys.exit(15), 200)) == {"SystemExit(15)"}
    assert not [call for call in inside.calls("cuMemFreeAsync", "cuEventDestroy") if call["status"]]
