"""Ranks that start together, die, stall and fork."""

import fcntl
import signal

import pytest

from ptxwheel.cache import names
from tests.support.loading import files_in, load
from tests.support.processes import Loader, load_afresh, load_at_once, run_python, wait_until


def test_sixteen_processes_on_an_empty_cache_assemble_once(cache, ptxas):
    results = load_at_once(16)
    assert sorted(result.origin for result in results) == ["cache"] * 15 + ["jit"]
    assert len({result.digest for result in results}) == 1
    assert not any(result.warnings for result in results)
    assert (ptxas.assemblies, len(files_in(cache))) == (1, 1)


@pytest.fixture
def holder(ptxas):
    """A process that holds the lock of "store", in the middle of assembling it."""
    ptxas.stall_until_more_than(1)
    loader = Loader().ready().go()
    wait_until(lambda: ptxas.assemblies == 1)
    yield loader
    with loader.process:
        loader.process.kill()


def test_others_go_on_when_the_holder_is_killed(cache, ptxas, holder):
    waiters = [Loader().ready().go() for _ in range(3)]
    holder.process.kill()
    results = [waiter.result() for waiter in waiters]
    assert sorted(result.origin for result in results) == ["cache", "cache", "jit"]
    assert not any(result.warnings for result in results)  # so no wait ran out
    assert (ptxas.assemblies, len(files_in(cache))) == (2, 1)


def test_the_wait_for_a_stopped_holder_is_bounded(cache, monkeypatch, holder):
    holder.process.send_signal(signal.SIGSTOP)
    monkeypatch.setenv("PTXWHEEL_LOCK_TIMEOUT", "0.2")
    impatient = load_afresh()
    (warning,) = impatient.warnings
    assert impatient.origin == "jit" and "assembling without it" in warning
    holder.process.send_signal(signal.SIGCONT)
    assert holder.result().digest == impatient.digest
    assert (load().origin, len(files_in(cache))) == ("cache", 1)


def test_another_module_does_not_wait(holder):
    result = load_afresh("other")
    assert (result.origin, result.warnings) == ("jit", [])


def test_a_hit_takes_no_lock(cache, monkeypatch):
    load()
    monkeypatch.setenv("PTXWHEEL_LOCK_TIMEOUT", "0")  # to ask for the lock would give a warning
    with open(names.lock_path(files_in(cache)[0]), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = load_afresh()
    assert (result.origin, result.warnings) == ("cache", [])


def test_a_kill_just_before_publishing_leaves_no_entry(cache, site):
    (site / "sitecustomize.py").write_text("import os; os.replace = lambda *_: os.kill(os.getpid(), 9)")
    with Loader().ready().go().process as doomed:
        assert doomed.wait() == -signal.SIGKILL
    assert sorted(path.suffix for path in files_in(cache)) == [".lock", ".tmp"]
    assert [load().origin, load().origin] == ["jit", "cache"]


@pytest.mark.parametrize("assembler", ["nvjitlink", "ptxas"])
def test_workers_forked_during_a_background_warm_can_load(monkeypatch, assembler):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", assembler)
    printed = run_python("""
import os, signal, time
from ptxwheel import load_kernel

kernel = load_kernel("toy", arch="8.0")
warming = kernel.assemble([("store", {"VALUE": value}) for value in range(12)], background=True)
workers = []
for _ in range(4):
    if (worker := os.fork()) == 0:
        signal.alarm(30)
        os._exit(len({module.cubin for module in warming.wait()}))
    workers.append(worker)
    time.sleep(0.01)
print([os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) for worker in workers], len(warming.wait()))
""")
    assert printed == "[12, 12, 12, 12] 12"
