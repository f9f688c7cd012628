"""The record of a run of the GPU tests. Each line is written at once, so nothing is lost if the run dies."""

import json
import time
from contextlib import suppress


class Journal:
    def __init__(self, path):
        self.path = path

    def begin(self, keep):
        """Keep the outcomes so far, or else move an earlier run's journal aside."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if keep and (running := self.running()):
            self.add(running["test"], "interrupted", smoke=running["smoke"])
        elif not keep and self.path.exists():
            self.path.replace(self.path.with_suffix(f".previous{self.path.suffix}"))

    def add(self, test, outcome, **details):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"test": test, "outcome": outcome, **details}) + "\n")

    def outcomes(self):
        """The last row of each test that has ended."""
        return {row["test"]: row for row in self._rows() if row["outcome"] not in ("started", "interrupted")}

    def running(self):
        """The row of the test that has started and not ended, if there is one."""
        return next((row for row in self._rows()[-1:] if row["outcome"] == "started"), None)

    def idle_seconds(self):
        return time.time() - self.path.stat().st_mtime

    def _rows(self):
        rows = []
        for line in self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # a line that was cut short
                rows.append(json.loads(line))
        return rows
