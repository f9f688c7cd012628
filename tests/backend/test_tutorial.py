"""The tutorial's files build as it shows them, and its own tests pass."""

import os
import re
import subprocess
import sys

from ptxwheel import load_kernel
from ptxwheel.bundle import read_wheel
from tests.support.projects import CHECKOUT


def files_shown(text):
    """Each code block whose first line is a comment that names a file."""
    return dict(re.findall(r"(?s)```\w+\n(?:#|//) (\S+)\n(.*?)```", text))


def test_both_stages_of_the_tutorial_build(sample, monkeypatch):
    first, second = (CHECKOUT / "docs/tutorial.md").read_text().split("## 4.")
    (bundle,) = read_wheel(sample.write(files_shown(first)).hook("build_wheel"))
    assert [p.size for p in bundle.info("8.0", "saxpy").function("saxpy").parameters] == [4, 4, 8, 8]

    sample.write(files_shown(second)).hook("build_editable")
    monkeypatch.syspath_prepend(sample.root / "src")
    kernel = load_kernel("saxpy", package="mypkg", arch="9.0")
    assert kernel.modules == ("saxpy_float", "saxpy_double")
    assert kernel.module("saxpy_float", RELU=True).cubin != kernel.module("saxpy_float").cubin

    command = [sys.executable, "-m", "pytest", "-q", "test_saxpy.py"]
    environment = os.environ | {"PYTHONPATH": str(sample.root / "src")}
    done = subprocess.run(command, cwd=sample.root, env=environment, capture_output=True, text=True)
    assert (done.returncode, "4 passed" in done.stdout) == (0, True), done.stdout
