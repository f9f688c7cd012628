"""The released commit, as the peer that a benchmark runs in a child process.

    with released.checkout("8.0", "9.0a") as environment:
        subprocess.run([sys.executable, "worker.py"], env=environment)

In that child, `import ptxwheel` gives the release. Run a worker by its path, and import from it only names
that the release has. To skip the build on repeated runs, set PTXWHEEL_RELEASED to a checkout of the release
whose kernels are built.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

COMMIT = "1bb6659"
_REPOSITORY = Path(__file__).parents[1]


def _environment(folder):
    paths = [str(Path(folder, "src")), str(Path(folder, "build_backend"))]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@contextmanager
def checkout(*targets):
    """Yield the environment for a child that uses the release, with its kernels built for `targets`."""
    if ready := os.environ.get("PTXWHEEL_RELEASED"):
        yield _environment(os.path.abspath(ready))
        return
    archive = subprocess.run(["git", "archive", COMMIT], cwd=_REPOSITORY, capture_output=True)
    if archive.returncode:
        sys.exit(f"This benchmark needs a clone that has commit {COMMIT}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory(prefix="ptxwheel-released-") as folder:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        environment = _environment(folder)
        if targets:
            build = [sys.executable, "-m", "ptxwheel_build", folder, "--archs", " ".join(targets)]
            subprocess.run(build, env=environment, check=True, stdout=sys.stderr)
        yield environment
