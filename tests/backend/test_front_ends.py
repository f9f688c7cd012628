"""pip, build and uv on a tiny project, with this environment's build tools."""

import re
import sys

import pytest

from ptxwheel.bundle import read_bundle
from tests.support.commands import attempt, tool
from tests.support.projects import PYPROJECT, stored, storing
from tests.support.samples import NESTED

pytestmark = pytest.mark.slow


def test_all_front_ends_give_the_same_archives_and_twine_accepts_them(sample, tmp_path):
    settings = {"archs": "7.5;8.0"}
    expected = [sample.write(NESTED).hook(hook, settings) for hook in ("build_wheel", "build_sdist")]
    ours = ["-C", "archs=7.5", "-C", "archs=8.0", sample.root]
    tool("pip", "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path / "pip", *ours)
    tool("build", "--no-isolation", "--skip-dependency-check", "-o", tmp_path / "build", *ours)
    tool(
        "uv",
        "build",
        "--no-build-isolation",
        "--offline",
        "--no-cache",
        "-p",
        sys.executable,
        "-o",
        tmp_path / "uv",
        *ours,
    )
    for front_end, archives in {"pip": expected[:1], "build": expected, "uv": expected}.items():
        for archive in archives:
            assert (tmp_path / front_end / archive.name).read_bytes() == archive.read_bytes(), front_end
    assert tool("twine", "--no-color", "check", "--strict", *expected).count("PASSED") == 2


def test_pip_shows_a_compile_error_with_no_traceback(sample, tmp_path):
    sample.kernel("\n\n__global__ void k() { oops(); }")
    options = ["--no-build-isolation", "--no-deps", "-w", tmp_path / "out"]
    done = attempt(sys.executable, "-m", "pip", "wheel", *options, sample.root)
    assert done.returncode != 0
    assert 'kernels/k/k.cu(3): error: identifier "oops" is undefined' in done.stdout
    assert "Traceback" not in done.stdout
    assert not list(tmp_path.glob("out/*"))


def test_uv_is_asked_for_cache_keys_and_then_installs_each_edit(sample, tmp_path):
    """The sample is installed as another project's dependency, which uv takes from its cache."""
    (tmp_path / "requirements.txt").write_text(f"my.project @ {sample.root.as_uri()}")
    options = ["--no-build-isolation", "--no-deps", "--offline", "--cache-dir", tmp_path / "uv"]
    options += ["-p", sys.executable, "--target", tmp_path / "site", "-r", tmp_path / "requirements.txt"]
    sample.kernel('#include "n.h"\n' + storing("N"), 'include = ["../../headers"]')
    sample.write({"headers/n.h": "#define N 1"})

    def install():
        return attempt(sys.executable, "-m", "uv", "pip", "install", *options, UV_NO_WRAP=1)

    keys = re.search(r"cache-keys = \[.*\]", install().stdout)[0]
    partial = '[tool.uv]\ncache-keys = ["*.toml", { file = "kernels/**" }]'
    sample.write({"pyproject.toml": PYPROJECT + partial})
    assert 'pyproject.toml: { file = "headers/**/*" }' in install().stdout

    sample.write({"pyproject.toml": f"{PYPROJECT}[tool.uv]\n{keys}"})
    for value in (2, 3):
        sample.write({"headers/n.h": f"#define N {value}"})
        assert install().returncode == 0
        assert stored(read_bundle(tmp_path / "site/mypkg/_ptx/k.ptxb")) == value
