"""ptxwheel's own wheel, built by pip with isolation, and used from a fresh environment outside the checkout.

These tests use the user's build cache, so that the whole matrix is compiled once for them and for the
editable install.
"""

import json
import re
import shutil
import sys

import pytest

from ptxwheel.bundle import read_wheel
from ptxwheel_build.config.project import DEFAULT_TARGETS
from tests.support.commands import fresh_python, run, tool
from tests.support.projects import CHECKOUT, call_hook, members

pytestmark = pytest.mark.slow

LOAD = """
import json, sys, ptxwheel
name, arch, module, constants = json.loads(sys.argv[1])
kernel = ptxwheel.load_kernel(name, arch=arch)
loaded = kernel.module(module, **constants)
assert loaded.cubin.startswith(b"\\x7fELF")
print(json.dumps([ptxwheel.__file__, type(kernel).__name__, kernel.target, loaded.origin]))
"""


def load(python, home, name, arch, module, constants=None, **variables):
    """The interface class, the target and the origin. ptxwheel must come from `home`."""
    request = json.dumps([name, arch, module, constants or {}])
    where, *facts = json.loads(run(python, "-c", LOAD, request, cwd=home, **variables).splitlines()[-1])
    assert where.startswith(str(home))
    return facts


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    tool("pip", "wheel", ".", "--no-deps", "-w", folder, cwd=CHECKOUT, PTXWHEEL_ARCHS="")
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("fresh")


@pytest.fixture(scope="module")
def python(wheel, home):
    python = fresh_python(home)
    tool("pip", "--python", python, "install", "--no-compile", f"{wheel}[cu12]")
    return python


def test_it_is_small_pure_and_free_of_machine_code(wheel):
    assert re.fullmatch(r"ptxwheel-[^-]+-py3-none-any\.whl", wheel.name)
    assert wheel.stat().st_size <= 2_000_000
    files = members(wheel)
    assert not [name for name, data in files.items() if data.startswith((b"\x7fELF", b"MZ"))]
    assert [name for name, data in files.items() if b"\0" in data] == ["ptxwheel/_ptx/fattn.ptxb"]
    headers = CHECKOUT.glob("build_backend/ptxwheel_build/include/**/*")
    assert {
        p.relative_to(CHECKOUT / "build_backend").as_posix() for p in headers if p.is_file()
    } <= files.keys()
    core = CHECKOUT.glob("src/ptxwheel/cpu/core/**/*.?pp")
    assert {path.relative_to(CHECKOUT / "src").as_posix() for path in core} <= files.keys()
    assert "PASSED" in tool("twine", "--no-color", "check", "--strict", wheel)


@pytest.mark.parametrize(("platform", "has_cuda"), [("macos", False), ("windows", True), ("linux", True)])
def test_it_resolves_on_each_system(wheel, tmp_path, platform, has_cuda):
    (tmp_path / "wanted.txt").write_text(f"ptxwheel[cpu] @ {wheel.as_uri()}")
    options = ["--python-platform", platform, "--only-binary", ":all:", "-p", sys.executable, "--no-header"]
    resolved = tool("uv", "pip", "compile", *options, tmp_path / "wanted.txt")
    assert "ziglang==" in resolved
    assert ("cuda-bindings==" in resolved) == has_cuda


def test_it_has_every_target_at_its_floor(wheel):
    (bundle,) = read_wheel(wheel)
    assert bundle.ptx_targets == DEFAULT_TARGETS
    for target in bundle.ptx_targets:
        assert bundle.oldest_cuda(target) <= ((12, 0) if target.major < 10 else (12, 8)), target


def test_it_loads_from_a_fresh_environment(python, home):
    assert load(python, home, "fattn", "9.0", "wgmma_bf16_128") == ["FlashAttention", "9.0a", "jit"]
    assert load(python, home, "fattn", "9.0", "wgmma_bf16_128") == ["FlashAttention", "9.0a", "cache"]
    assert load(python, home, "fattn", "8.7", "merge") == ["FlashAttention", "8.6", "jit"]
    assert "fattn" in run(python.with_name("ptxwheel"), "inspect", "fattn", cwd=home)


def test_the_example_builds_with_it_installs_and_loads(wheel, python, home, tmp_path, build_cache):
    # With no index, the name "ptxwheel" can only mean this wheel.
    tool("pip", "download", "-d", tmp_path / "wheels", f"{wheel}[build]")
    links = ["--no-index", "--find-links", tmp_path / "wheels"]
    tool("pip", "wheel", "--no-deps", *links, "-w", tmp_path / "out", CHECKOUT / "examples/rmsnorm")
    tool("pip", "--python", python, "install", "--no-index", tmp_path / "out/rmsnorm-1.0.0-py3-none-any.whl")
    assert load(python, home, "rmsnorm", "9.0", "bfloat16", {"ADD_ONE": True}) == ["RMSNorm", "8.0", "jit"]
    assert load(python, home, "rmsnorm", "6.1", "float32") == ["RMSNorm", "5.0", "jit"]


def as_sdist(folder):
    sdist = call_hook(CHECKOUT, "build_sdist", out=folder)
    assert "PASSED" in tool("twine", "--no-color", "check", "--strict", sdist)
    return sdist


def as_git_url(folder):
    folder.mkdir()
    for name in ("pyproject.toml", "arch_matrix.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    for name in ("build_backend", "kernels", "src"):
        shutil.copytree(CHECKOUT / name, folder / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [as_sdist, as_git_url])
def test_it_installs_from_source(source, wheel, python, tmp_path):
    site = tmp_path / "site"
    options = ["--no-build-isolation", "--no-deps", "--no-compile", "--no-cache-dir", "-C", "archs=5.0"]
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, source(tmp_path / "source"))
    assert load(python, site, "fattn", "9.0", "merge", PYTHONPATH=site) == ["FlashAttention", "5.0", "jit"]
    assert [name for name in members(wheel) if not (site / name).is_file()] == []
