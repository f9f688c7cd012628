"""Clocks, verdicts and throwaway projects, for the benchmarks that need no GPU."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path


def processor_time():
    """This process's and that of the programs that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def processor_seconds(work, *arguments, **keywords):
    started = processor_time()
    work(*arguments, **keywords)
    return processor_time() - started


def verdict(met):
    return "met" if met else "MISSED"


def report(targets):
    """Print whether each target is met, and return an exit status."""
    for claim, met in targets.items():
        print(f"{claim}: {verdict(met)}")
    return not all(targets.values())


def run_parts(parser, parts):
    """Run the functions that the command line names, or all. Each returns its targets."""
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(parts)}")
    return max([report(parts[name](options)) for name in options.parts or parts])


def build_in_place(folder, package, targets):
    """Build the kernels in `folder`/kernels. Return an environment in which `package` carries them."""
    source = Path(folder, "src")
    (source / package).mkdir(parents=True)
    (source / package / "__init__.py").touch()
    Path(folder, "pyproject.toml").write_text(
        f'[project]\nname = "{package}"\nversion = "1"\n[tool.ptxwheel]\npackage = "{package}"\n'
    )
    command = [sys.executable, "-m", "ptxwheel_build", folder, "--archs", " ".join(targets)]
    quick = os.environ | {"PTXWHEEL_SPILL_REPORT": "off"}
    if (build := subprocess.run(command, capture_output=True, text=True, env=quick)).returncode:
        sys.exit(build.stderr)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))
    }
