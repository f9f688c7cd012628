"""Real front ends and fresh environments."""

import os
import subprocess
import sys
import venv


def attempt(*command, cwd=None, **variables):
    """Run with nothing of the checkout on the path, and with the output in `.stdout`."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def tool(name, *arguments, **options):
    return run(sys.executable, "-m", name, *arguments, **options)


def fresh_python(folder):
    venv.create(folder, symlinks=os.name != "nt")
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
