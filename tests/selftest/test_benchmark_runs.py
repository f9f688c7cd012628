"""`python -m benchmarks.gpu` keeps its rows and goes on, whatever a contender does."""

import json
import multiprocessing
import time
from types import SimpleNamespace

import pytest

from benchmarks.gpu import schedule
from benchmarks.gpu.results import OURS
from benchmarks.gpu.supervisor import EVERY_PEER, OutOfTimeError, Supervisor
from tests.support import toy_suite
from tests.support.toy_suite import Case


@pytest.fixture
def supervisor():
    with Supervisor(toy_suite.Rig(), step_seconds=60) as supervisor:
        yield supervisor
    assert not multiprocessing.active_children()


@pytest.fixture
def measure(supervisor):
    return lambda *case: supervisor.measure(toy_suite.__name__, Case(*case))


def saved(folder):
    data = json.loads((folder / "results.json").read_text())
    return data["setup"]["rows"], [row["case"] for table in data["tables"] for row in table["rows"]]


@pytest.mark.parametrize(
    ("fault", "reason", "returns"),
    [("poisons", "illegal memory access", True), ("crashes", "crashed", True), ("hangs", "hung", False)],
)
def test_a_row_is_measured_again_without_a_failing_peer(measure, fault, reason, returns):
    row = measure(fault, "rival")
    assert (list(row.values), list(row.absent), row.failure) == ([OURS, "other"], ["rival"], None)
    assert reason in row.absent["rival"]
    assert ("rival" in measure("next").values) == returns


def test_a_fault_of_unknown_origin_leaves_out_every_peer(measure):
    row = measure("poisons", EVERY_PEER)
    assert list(row.values) == [OURS]
    assert "took turns" in row.absent["other"]


def test_our_own_hang_ends_the_suite(measure):
    assert measure("hangs", OURS).failure == "in ptxwheel: hung for 60 s"
    assert measure("next").failure == "not tried, since hangs hung"


def test_each_row_is_saved_before_the_next_begins(supervisor, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule.report, "plot", lambda *_: None)
    before = []

    def measure(*arguments):
        before.append(saved(tmp_path))
        return supervisor.measure(*arguments)

    pairs = schedule.in_order([toy_suite], quick=False)
    assert schedule.run(SimpleNamespace(measure=measure), pairs, {"GPU": "none"}, tmp_path) == 1
    assert before[:3] == [("0 of 4", []), ("1 of 4", ["last"]), ("2 of 4", ["first", "last"])]
    assert saved(tmp_path) == ("4 of 4", ["first", "poisons", "crashes", "last"])
    assert "crashes: FAILED in ptxwheel: crashed" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert schedule.run(supervisor, schedule.in_order([toy_suite], quick=True), {"GPU": ""}, tmp_path) == 0


def test_the_deadline_stops_a_row_that_is_under_way(tmp_path, capsys):
    with Supervisor(toy_suite.Rig(), float("inf"), deadline=time.monotonic() + 0.5) as supervisor:
        with pytest.raises(OutOfTimeError):
            supervisor.measure(toy_suite.__name__, Case("sleeps", "rival"))
        assert schedule.run(supervisor, [(toy_suite, Case("first"))], {"GPU": ""}, tmp_path) == 1
    assert "The time ran out after 0 of 1 rows" in capsys.readouterr().out


@pytest.mark.parametrize("outcome", ["passed", "hung"])
def test_nothing_is_timed_after_a_failed_smoke_test(tmp_path, monkeypatch, outcome):
    def check_family(family, *_, **__):
        return {"family": family, "outcome": outcome if family == "decode" else "passed"}

    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setattr(schedule, "check_family", check_family)
    assert schedule.smoke_test(tmp_path, 60, float("inf")) == (outcome == "passed")
    assert {"family": "decode", "outcome": outcome} in json.loads((tmp_path / "smoke.json").read_text())
