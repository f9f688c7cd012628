"""A progress bar on a terminal; in a log, a line for each step."""

import sys
import time

_WIDTH = 30


class Progress:
    def __init__(self, total: int, *, quiet: bool = False, in_logs: bool = True) -> None:
        self._total = total
        self._redraws = bool(sys.stderr) and sys.stderr.isatty()  # a windowed program has no stderr
        self._quiet = quiet or not total or not (self._redraws or in_logs)
        self._started = time.monotonic()
        self._shown: int | None = None

    def show(self, done: int, label: str) -> None:
        if self._quiet or (done == self._shown and not self._redraws):
            return
        self._shown = done
        bar = ("#" * (_WIDTH * done // self._total)).ljust(_WIDTH, "-")
        line = f"[{bar}] {done}/{self._total} {label} {time.monotonic() - self._started:.0f} s"
        sys.stderr.write(f"\r{line}  " if self._redraws else f"{line}\n")
        sys.stderr.flush()

    def close(self) -> None:
        if self._redraws and self._shown is not None:
            print(file=sys.stderr)
