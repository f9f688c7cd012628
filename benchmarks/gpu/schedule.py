"""The order of a run: the smoke test, the quick cases, then the rest. Each row is saved as it arrives.

A suite is a module with `CASES`, the `QUICK` ones among them, `measure(rig, case)`, which returns a row, and
`tabulate(rows)`, which takes the rows so far by their cases and returns tables.
"""

import itertools
import json
import time
from contextlib import suppress

from benchmarks.gpu import report
from benchmarks.gpu.supervisor import OutOfTimeError
from ptxwheel import load_kernel
from ptxwheel.selftest import FAMILIES
from ptxwheel.selftest.supervisor import GOOD_OUTCOMES, check_family


def smoke_test(folder, step_seconds, deadline):
    """Whether `ptxwheel selftest --quick` passes for the families that the suites time."""
    kernel, reports = load_kernel("fattn"), []
    unused = {"append", "simt"} if kernel.arch.major >= 8 else {"append"}
    for family in (each for each in FAMILIES if each not in unused):
        if (seconds := min(step_seconds, deadline - time.monotonic())) <= 0:
            print("The time ran out during the smoke test. Nothing was timed.")
            return False
        reports.append(check_family(family, kernel.device, str(kernel.arch), quick=True, seconds=seconds))
        (folder / "smoke.json").write_text(json.dumps(reports, indent=1), encoding="utf-8")
        print(f"smoke test of {family}: {reports[-1]['outcome']}", flush=True)
    if all(each["outcome"] in GOOD_OUTCOMES for each in reports):
        return True
    print(f"Nothing was timed. See {folder / 'smoke.json'}, or time the suites that work with --no-smoke.")
    return False


def in_order(suites, quick):
    """Pairs of a suite and a case. The suites take turns at first, so that a short run has some of each."""
    turns = itertools.zip_longest(*([(suite, case) for case in suite.QUICK] for suite in suites))
    first = [pair for turn in turns for pair in turn if pair]
    rest = [] if quick else [(suite, case) for suite in suites for case in suite.CASES]
    return list(dict.fromkeys(first + rest))


def run(supervisor, pairs, setup, folder):
    """Returns the exit status."""
    rows, tables, done = {suite: {} for suite, _ in pairs}, [], 0
    (folder / "results.png").unlink(missing_ok=True)  # it would show an earlier run
    report.write(folder, setup | {"rows": f"0 of {len(pairs)}"}, tables)
    with suppress(OutOfTimeError):
        for suite, case in pairs:
            rows[suite][case] = supervisor.measure(suite.__name__, case)
            done, tables = done + 1, _tabulate(rows)
            report.write(folder, setup | {"rows": f"{done} of {len(pairs)}"}, tables)
            label = suite.__name__.rpartition(".")[2]
            print(f"[{done}/{len(pairs)}] {label}, {report.one_line(rows[suite][case])}", flush=True)
    print("", *map(report.markdown, tables), sep="\n")
    late = "" if done == len(pairs) else f" The time ran out after {done} of {len(pairs)} rows."
    print(f"Results are in {folder}.{late}", flush=True)
    report.plot(folder, setup["GPU"], tables)
    failed = any(row.failure for table in tables for row in table.rows)
    return int(bool(late) or failed or not all(target.met for table in tables for target in table.targets))


def _tabulate(rows):
    return [
        table
        for suite, own in rows.items()
        for table in suite.tabulate({case: own[case] for case in suite.CASES if case in own})
        if table.rows
    ]
