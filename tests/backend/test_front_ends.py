"""pip, build and uv on a tiny project, with this environment's build tools."""

import sys

from tests.backend.commands import attempt, tool
from tests.backend.test_hooks import NESTED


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
