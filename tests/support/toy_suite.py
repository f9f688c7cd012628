"""A benchmark suite with no GPU or torch, whose contenders fail as each case tells them to."""

import os
import signal
import time
from typing import NamedTuple

from benchmarks.gpu.results import OURS, Row, Table
from benchmarks.gpu.supervisor import EVERY_PEER, Accountable


class Rig(Accountable):
    poisoned = False

    def synchronize(self):
        if self.poisoned:
            raise RuntimeError("an illegal memory access")


class Case(NamedTuple):
    name: str
    culprit: str = ""


CASES = [Case("first"), Case("poisons", "rival"), Case("crashes", OURS), Case("last")]
QUICK = CASES[-1:]


def measure(rig, case):
    row = Row(case.name)
    for name in (OURS, "rival", "other"):
        if rig.allows(row, name):
            with rig.running(name):
                if name == case.culprit:
                    _fail(rig, case.name)
            row.values[name] = 1.0
    with rig.running(EVERY_PEER):
        if case.culprit == EVERY_PEER and len(row.values) > 1:
            _fail(rig, case.name)
    row.compare("ratio", OURS, "other")
    return row


def _fail(rig, how):
    if how == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hangs":
        os.utime(rig.blame_file, (0, 0))  # as if the time limit had all but passed
        rig.step_seconds = 0.01
        rig.restart_timer()
        time.sleep(600)
    if how == "sleeps":
        time.sleep(600)
    rig.poisoned = True


def tabulate(rows):
    table = Table("Toys", "s", list(rows.values()))
    table.require("ratio", most=1)
    return [table]
