"""`Kernel.warm`."""

import threading

import pytest

import ptxwheel
from ptxwheel import load_kernel
from ptxwheel.loader import warming
from tests.support import toys
from tests.support.loading import files_in, load, warnings_in
from tests.support.processes import run_python, wait_until


@pytest.fixture
def kernel():
    return load_kernel("toy", arch="9.0")


def test_after_warming_nothing_is_assembled(kernel, ptxas):
    modules = kernel.warm(VALUE=3).wait()
    assert [module.info.name for module in modules] == ["store", "other", "hopper"]
    assert kernel.module("store", VALUE=3) is modules[0]
    assert load("hopper", "9.0").origin == "cache"
    assert ptxas.assemblies == 3


def test_only_chosen_modules_are_warmed(kernel):
    kernel.warm("other")
    assert [kernel.is_cached(name) for name in kernel.modules] == [False, True, False]


def test_modules_assemble_in_parallel(kernel, ptxas, monkeypatch):
    monkeypatch.setattr(warming, "usable_cores", lambda: 3)
    ptxas.stall_until_more_than(2)
    assert len(kernel.warm(background=True).wait(60)) == 3


def test_expected_modules_assemble_beside_those_that_a_call_waits_for(kernel, ptxas, monkeypatch):
    monkeypatch.setattr("ptxwheel.loader.kernel.usable_cores", lambda: 2)
    ptxas.stall_until_more_than(1)
    (module,) = kernel.assemble([("store", {})], expected=[("store", {}), ("other", {})]).wait()
    assert module.info.name == "store"
    assert (kernel.module("other").origin, ptxas.assemblies) == ("jit", 2)

    load_kernel("toy", arch="9.0").assemble([("store", {})], expected=[("hopper", {})])
    wait_until(lambda: not any(thread.name == "ptxwheel-warm" for thread in threading.enumerate()))
    assert ptxas.assemblies == 2, "a call that finds its modules in the cache starts no assembler"


def test_a_call_during_a_background_warm_joins_it(kernel, ptxas):
    ptxas.stall_until_more_than(1)
    work = kernel.warm("store", background=True)
    wait_until(lambda: ptxas.assemblies == 1)
    with pytest.raises(TimeoutError, match="0 of 1"):
        work.wait(0.01)
    threading.Timer(0.05, ptxas.resume).start()
    assert kernel.module("store") is work.wait()[0]
    assert (work.finished, work.total, ptxas.assemblies) == (1, 1, 1)


@pytest.mark.parametrize(
    ("names", "options"), [(["stor"], {}), ([], {"VALVE": 1}), (["other"], {"VALUE": 1})]
)
def test_a_wrong_request_raises_at_once_even_in_the_background(kernel, cache, names, options):
    with pytest.raises(ptxwheel.ArgumentError):
        kernel.warm(*names, background=True, **options)
    assert not cache.exists()


def test_one_failure_is_reported_and_stops_no_other(site, caplog):
    toys.install(site, [toys.module("bad", toys.storing("nonsense")), *toys.MODULES])
    kernel = load_kernel("toy", arch="8.0")
    with pytest.raises(ptxwheel.AssemblyError, match="toy/bad"):
        kernel.warm()
    assert kernel.is_cached("store") and warnings_in(caplog) == []
    with pytest.raises(ptxwheel.AssemblyError, match="toy/bad"):
        kernel.warm(background=True).wait()
    assert "toy/bad" in warnings_in(caplog)[0]


def test_warming_works_where_no_thread_can_start(kernel, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert len(kernel.warm().wait()) == 3
    assert kernel.warm(VALUE=1, background=True).finished == 3


def test_modules_that_are_in_memory_start_no_thread(kernel, monkeypatch):
    modules, started = kernel.warm().wait(), []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread))
    assert kernel.warm().wait() == modules and not started


def test_a_program_may_end_during_a_background_warm(cache):
    run_python("""
from ptxwheel import load_kernel
load_kernel("toy", arch="8.0").assemble([("store", {"VALUE": n}) for n in range(2000)], background=True)
""")
    assert len(files_in(cache)) < 2000
    assert {path.suffix for path in files_in(cache)} <= {".ptxcubin"}


@pytest.mark.parametrize("asks", ["before", "after"])
def test_a_thread_that_outlives_the_main_one_can_warm(cache, asks):
    run_python(f"""
import threading, time
from ptxwheel import load_kernel
kernel = load_kernel("toy", arch="8.0")
def work():
    if {asks == "after"}:
        threading.main_thread().join()
    warming = kernel.assemble([("store", dict(VALUE=n)) for n in range(8)], background=True)
    while {asks == "before"} and warming.finished < 8:
        time.sleep(0.01)
threading.Thread(target=work).start()
""")
    assert len(files_in(cache)) == 8
