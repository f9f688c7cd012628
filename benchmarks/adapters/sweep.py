"""Runs a tiny model of every family in transformers on the CPU device, against eager attention.

Every family that can be built must agree, or be refused with a remedy. The exit status is 1 otherwise.
"""

import argparse
import collections
import os
import signal
import sys

SECONDS_PER_FAMILY = 30  # of processor time


class _OutOfTime(BaseException):
    """Not an Exception, which the search for a configuration that runs would take for one more failure."""


def _stop(*_):
    raise _OutOfTime


def main():
    # Some default configurations would download a backbone's. The first setting is read on import.
    os.environ.update(HF_HUB_OFFLINE="1", PTXWHEEL_DEVICE="cpu")
    import transformers

    from benchmarks.adapters import comparison, tiny_models

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama; all by default")
    chosen, classes = parser.parse_args().families, tiny_models.model_classes()
    if unknown := [family for family in chosen if family not in classes]:
        parser.error(f"transformers {transformers.__version__} has no family {unknown[0]}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGVTALRM, _stop)

    totals = collections.Counter()
    for family in chosen or classes:
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_PER_FAMILY)
        try:
            outcome = comparison.compare_family(family, classes[family])
        except _OutOfTime:
            outcome = comparison.Outcome("not finished in time", "")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        totals[outcome.verdict] += 1
        print(f"{family}: {outcome.verdict} ({outcome.detail})", flush=True)

    print(f"\ntransformers {transformers.__version__}, {totals.total()} families")
    for verdict, count in totals.most_common():
        print(f"{count:5} {verdict}")
    return int(any(totals[verdict] for verdict in comparison.FAILURES))


if __name__ == "__main__":
    sys.exit(main())
