"""A clean build of ptxwheel's own wheel for the whole matrix, then an unchanged rebuild."""

import argparse
import sys
import tempfile

from benchmarks.build.worker import CHECKOUT, measure, report

MOST_SECONDS, MOST_MEGABYTES, MOST_REBUILD_SHARE = 300, 2000, 0.05


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as cache:
        clean = measure(CHECKOUT, cache, jobs)
        _, again, _ = sorted(measure(CHECKOUT, cache, jobs) for _ in range(3))
    share = again.seconds / clean.seconds
    print(f"clean, {jobs} jobs: {clean}")
    print(f"unchanged, median of 3: {again}; {share:.1%} of the clean build's time")
    return report(
        {
            f"clean build within {MOST_SECONDS} s": clean.seconds <= MOST_SECONDS,
            f"clean build within {MOST_MEGABYTES} MB": clean.megabytes <= MOST_MEGABYTES,
            f"unchanged rebuild within {MOST_REBUILD_SHARE:.0%}": share <= MOST_REBUILD_SHARE,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
