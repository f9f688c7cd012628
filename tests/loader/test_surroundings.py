"""Loading where the layout is not that of one site-packages folder, or cuda-bindings is absent."""

import json
import os
from importlib import metadata
from pathlib import Path

import pytest

import ptxwheel
from tests.support import toys
from tests.support.commands import attempt, fresh_python, run, tool
from tests.support.shared_core import share_core

LOAD = """
import logging, sys, ptxwheel
logging.getLogger("ptxwheel").setLevel(logging.INFO)
logging.getLogger("ptxwheel").addFilter(lambda record: print(getattr(record, "assembler", ""), end=" "))
print(ptxwheel.load_kernel("toy", arch="8.0").module("store").origin)
"""

ATTEND = """
import numpy as np, ptxwheel
v = np.arange(4, dtype=np.float16).reshape(1, 4, 1, 1).repeat(64, axis=3)
print(ptxwheel.load_kernel("fattn", device="cpu")(0 * v, v, v, causal=True)[0, :, 0, 0].tolist())
"""


def in_folders_of_their_own(folder, *prefixes):
    """Link the files of each such distribution under a folder of its own, as Bazel does."""
    for distribution in metadata.distributions():
        if distribution.name.replace("_", "-").startswith(prefixes):
            for file in distribution.files:
                link = folder / distribution.name / file
                if ".." not in file.parts and not link.is_symlink():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file.locate())
    (folder / "ptxwheel").mkdir()
    (folder / "ptxwheel/ptxwheel").symlink_to(Path(ptxwheel.__file__).parent)
    return os.pathsep.join(map(str, folder.iterdir()))


@pytest.mark.parametrize("assembler", ["nvjitlink", "ptxas"])
def test_assemblers_are_found_when_each_wheel_has_its_own_folder(tmp_path, site, assembler):
    wanted = "platformdirs", "cuda-bindings", "cuda-pathfinder", "nvidia-nvjitlink", "nvidia-cuda-nvcc"
    path = f"{in_folders_of_their_own(tmp_path / 'wheels', *wanted)}{os.pathsep}{site}"
    python = fresh_python(tmp_path / "empty")
    no_toolkit = {"PATH": "", "CUDA_HOME": "", "CUDA_PATH": "", "LD_LIBRARY_PATH": ""}
    printed = run(python, "-c", LOAD, PYTHONPATH=path, PTXWHEEL_ASSEMBLER=assembler, **no_toolkit)
    assert printed.split() == [assembler, "jit"]


def test_all_but_the_gpu_works_without_cuda_bindings(tmp_path, shared_core):
    path = in_folders_of_their_own(tmp_path / "wheels", "platformdirs", "numpy")
    python, variables = fresh_python(tmp_path / "empty"), {"PYTHONPATH": path, **shared_core}
    assert attempt(python, "-c", "import cuda", **variables).returncode
    assert run(python, "-c", ATTEND, **variables).strip() == "[0.0, 0.5, 1.0, 1.5]"
    assert "fattn" in run(python, "-m", "ptxwheel", "inspect", "fattn", **variables)
    report = json.loads(attempt(python, "-m", "ptxwheel", "doctor", "--json", **variables).stdout)
    assert report["packages"]["cuda-bindings"] is None
    assert any("PTXWHEEL_DEVICE=cpu" in problem["remedy"] for problem in report["problems"])


@pytest.mark.slow
def test_a_program_frozen_by_pyinstaller_loads(tmp_path, site, shared_core):
    pytest.importorskip("PyInstaller")
    toys.install(site, interface="toys.interface:Toy")
    (site / "toys/interface.py").write_text("import ptxwheel\nclass Toy(ptxwheel.Kernel): pass")
    (tmp_path / "program.py").write_text(LOAD + ATTEND)
    # It cannot follow an editable install's import hook.
    sources = f"--paths={Path(ptxwheel.__file__).parents[1]}"
    tool("PyInstaller", "--log-level=WARN", sources, "program.py", cwd=tmp_path, PYTHONPATH=site)
    site.rename(tmp_path / "gone")
    for assembler in ("nvjitlink", "ptxas"):
        variables = {"PTXWHEEL_ASSEMBLER": assembler, "PTXWHEEL_CACHE_DIR": tmp_path / assembler, "PATH": ""}
        printed = run(tmp_path / "dist/program/program", PTXWHEEL_ALLOW_STALE=0, **variables, **shared_core)
        assert printed.splitlines()[0].split() == [assembler, "jit"]
        assert printed.endswith("[0.0, 0.5, 1.0, 1.5]\n")
    assert list(tmp_path.glob("dist/program/*/nvidia/*/bin/ptxas"))  # or a toolkit could have served


def test_a_nearly_right_name_among_many_gets_the_nearest_few(site):
    for number in range(240):
        (site / f"toys/_ptx/kernel_{number}.ptxb").touch()
    with pytest.raises(ptxwheel.KernelNotFoundError, match=r"Found: kernel_177 .* and \d+ more") as caught:
        ptxwheel.load_kernel("kernal_177")
    assert len(str(caught.value)) < 400


@pytest.fixture
def shared_core():
    """The variable by which a child process with an empty cache finds the CPU device's core."""
    return {"PTXWHEEL_CACHE_PATH": share_core().name}
