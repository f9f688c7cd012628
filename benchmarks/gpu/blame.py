"""Which contender is running, kept in a file so that the answer outlives the process."""

from contextlib import contextmanager

from benchmarks.gpu.results import OURS

EVERY_PEER = "every peer"  # takes the blame while the contenders' work is interleaved


def summary(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


class Accountable:
    """The supervisor sets both fields."""

    def __init__(self):
        self.blame_file = None
        self.left_out = {}  # why each of these peers must not run

    def synchronize(self):
        """Wait for the device, and raise if its work has failed."""

    def release_memory(self):
        """Give back what the last row held."""

    def blame(self, contender):
        """Tell the supervisor who is running. Each call also starts its time limit anew."""
        if self.blame_file:
            self.blame_file.write_text(contender, encoding="utf-8")

    @contextmanager
    def running(self, contender):
        """If the block raises, hangs or leaves a fault on the GPU, the blame stays with this contender."""
        self.synchronize()
        self.blame(contender)
        yield
        self.synchronize()
        self.blame("")

    def allows(self, row, contender):
        """Whether the contender may run. If not, the row says why."""
        reason = self.left_out.get(contender) or self.left_out.get(EVERY_PEER)
        if reason and not contender.startswith(OURS):
            row.absent[contender] = reason
            return False
        return True
