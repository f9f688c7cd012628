"""Builds a throwaway kernel project, as the peer or the subject of a load benchmark."""

import os
import subprocess
import sys
from pathlib import Path


def build_in_place(folder, package, targets):
    """Build the kernels in `folder`/kernels. Return an environment in which `package` carries them."""
    source = Path(folder, "src")
    (source / package).mkdir(parents=True)
    (source / package / "__init__.py").touch()
    Path(folder, "pyproject.toml").write_text(
        f'[project]\nname = "{package}"\nversion = "1"\n[tool.ptxwheel]\npackage = "{package}"\n'
    )
    command = [sys.executable, "-m", "ptxwheel_build", folder, "--archs", " ".join(targets)]
    if (build := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(build.stderr)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))
    }
