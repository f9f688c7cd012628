"""One wheel build in a fresh process, measured. The other build benchmarks call `measure`."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """An upper bound: the backend's peak, plus the largest assembler's for each job."""

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, at most {self.megabytes:.0f} MB"


def measure(project, cache, jobs):
    """From the start of the interpreter to the finished wheel. Installing the build tools is left out."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, __file__, cache, str(jobs)], cwd=project, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return Cost(time.perf_counter() - started, *json.loads(done.stdout.splitlines()[-1]))


def report(targets):
    """Print each verdict, and return an exit status."""
    for claim, met in targets.items():
        print(f"{claim}: {'met' if met else 'MISSED'}")
    return not all(targets.values())


def main(cache, jobs):
    import ptxwheel_build

    with tempfile.TemporaryDirectory() as folder:
        ptxwheel_build.build_wheel(folder, {"build-cache": cache, "jobs": jobs})
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu_seconds = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    print(json.dumps([cpu_seconds, (own.ru_maxrss + int(jobs) * children.ru_maxrss) * 1024 / 1e6]))


if __name__ == "__main__":
    main(*sys.argv[1:])
