"""Ordinary bugs in CUDA are reported at their lines, and correct kernels run with no fault."""

import time
from pathlib import PurePath

import numpy as np
import pytest

from ptxwheel import KernelFault, cpu
from ptxwheel.cpu import launching
from tests.support.projects import CHECKOUT
from tests.support.seeded import BUGS, SEEDS, SUSPICIOUS

# To the device, these are threads that return early.
ONLY_IF_STRICT = ["counting_barrier_in_a_branch"]
FOUND = [name for name in BUGS if name not in ONLY_IF_STRICT]


def assert_reported(seed):
    with pytest.raises(KernelFault) as caught:
        seed.run()
    assert caught.value.kind in seed.kinds, caught.value
    assert PurePath(caught.value.source).name in seed.marked, caught.value


def slow_if_it_spins(name):
    return pytest.param(name, marks=[pytest.mark.slow] * (SEEDS[name].kinds == ["deadlock"]))


@pytest.mark.parametrize("name", [slow_if_it_spins(name) for name in FOUND])
def test_a_bug_is_reported_at_its_line(name):
    assert_reported(SEEDS[name])


@pytest.mark.parametrize("name", ONLY_IF_STRICT)
def test_strict_mode_reports_more(name):
    SEEDS[name].run()
    with cpu.strict(), pytest.raises(KernelFault, match=r"exit|skipped"):
        SEEDS[name].run()


def test_a_launch_never_sees_an_earlier_ones_registers():
    seed = SEEDS["set_on_one_path"]
    with cpu.suppress(*seed.marked):
        first = seed.run()
        seed.run(n=156 + 256)  # which sets the value in every thread
        assert np.array_equal(seed.run(), first)


def test_the_manual_has_these_counts():
    manual = (CHECKOUT / "docs/finding-bugs.md").read_text("utf-8")
    subjects = {
        "addresses.cuh": "Addresses, assertions and traps",
        "races.cuh": "Races",
        "undefined.cuh": "Undefined values",
        "synchronisation.cuh": "Barriers and deadlocks",
        "": "All",
    }
    for file, subject in subjects.items():
        groups = BUGS, FOUND, FOUND + ONLY_IF_STRICT
        counts = [sum(file in ("", SEEDS[name].file) for name in group) for group in groups]
        assert f"| {subject} | {' | '.join(map(str, counts))} |" in manual
    assert f"{len(BUGS)} twins" in manual and f"{len(SUSPICIOUS)} correct kernels" in manual


@pytest.mark.parametrize("name", BUGS)
def test_its_mended_twin_is_right(name):
    assert np.array_equal(SEEDS[name].run(mended=True), SEEDS[name].result)


@pytest.mark.parametrize("name", SUSPICIOUS)
def test_suspicious_but_correct_code_is_right(name):
    assert np.array_equal(SEEDS[name].run(), SEEDS[name].result)


@pytest.mark.parametrize("name", [name for name, seed in SEEDS.items() if seed.launch["grid"] > 1])
def test_blocks_on_several_host_threads(name, monkeypatch):
    """The threads start at once, and take short turns."""
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", "3")
    monkeypatch.setattr(launching, "_ALONE_MICROSECONDS", 0)
    monkeypatch.setattr(launching, "_SLICE_MICROSECONDS", 1)
    seed = SEEDS[name]
    for _ in range(10):
        assert np.array_equal(seed.run(mended=name in BUGS), seed.result)
        if seed.kinds == ["race"]:
            assert_reported(seed)


@pytest.mark.slow
def test_a_loop_that_polls_for_five_seconds_is_no_deadlock():
    seed, n, seconds = SEEDS["polls_a_bounded_number_of_times"], 256, 0
    seed.run(n=1)
    while seconds < 5:
        start = time.monotonic()
        assert seed.run(n=n) == [2000 * n]
        seconds = time.monotonic() - start
        n = int(n * 6 / seconds)
