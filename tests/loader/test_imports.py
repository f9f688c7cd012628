"""What importing costs, and living beside torch."""

import importlib.util
import json
import os
import sys
import tomllib
from pathlib import Path

import platformdirs
import pytest
from packaging.requirements import Requirement

import ptxwheel
from ptxwheel.cache import Settings
from tests.support.loading import load
from tests.support.processes import load_afresh, run_python


def test_importing_imports_nothing_else_and_writes_nothing(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PTXWHEEL_CACHE_DIR"}
    printed = run_python(
        """
import json, sys
before = set(sys.modules)
import ptxwheel
added = sorted(set(sys.modules) - before)
from ptxwheel import load_kernel
load_kernel("toy", arch="9.0").ptx("store")
cuda = [name for name in set(sys.modules) - before if name.startswith(("cuda", "torch", "numpy"))]
libraries = [line for line in open("/proc/self/maps") if "libcuda" in line or "libnv" in line]
print(json.dumps([added, cuda, libraries]))
""",
        env=environment | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(home)},
    )
    assert json.loads(printed) == [["ptxwheel"], [], []]
    assert list(home.iterdir()) == []


def test_a_hit_imports_no_compiler_and_unpacks_no_ptx():
    load()
    result = load_afresh()
    assert result.origin == "cache"
    assert not {"cuda.bindings.nvjitlink", "ptxwheel.assemblers", "ptxwheel.bundle.packing"} & set(
        result.imported
    )


START = """
import json, sys
before = set(sys.modules)
import ptxwheel
origin = ptxwheel.load_kernel("fattn", arch="8.0").module("merge").origin
print(json.dumps([origin, sorted(set(sys.modules) - before)]))
"""
# Each takes a millisecond or more. Their users import them where they are needed.
SLOW_MODULES = {
    "argparse", "ast", "concurrent", "copy", "ctypes", "cuda", "dataclasses", "difflib", "importlib.metadata",
    "inspect", "logging", "lzma", "numpy", "platformdirs", "shutil", "subprocess", "tempfile", "textwrap",
}  # fmt: skip
if sys.version_info >= (3, 14):
    SLOW_MODULES.remove("ast")  # NamedTuple imports it
UNNEEDED_PARTS = (
    "assemblers", "bundle.packing", "cache.upkeep", "cpu", "devices.cpu", "devices.vulkan", "driver.api",
    "fattn.launch", "fattn.planning", "host", "launch.function", "ptx.module", "vulkan",
)  # fmt: skip
MOST_OWN_MODULES = 52


def test_a_cached_start_imports_only_what_it_needs(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PTXWHEEL_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    _, (origin, imported) = (json.loads(run_python(START, env=environment)) for _ in range(2))
    own = [name for name in imported if name.startswith("ptxwheel.")]
    assert origin == "cache"
    assert not SLOW_MODULES & set(imported)
    assert not {f"ptxwheel.{part}" for part in UNNEEDED_PARTS} & set(own)
    assert len(own) <= MOST_OWN_MODULES, own


@pytest.mark.parametrize("variables", [{}, {"XDG_CACHE_HOME": "/some/where/"}, {"XDG_CACHE_HOME": " "}])
def test_the_usual_cache_is_where_platformdirs_puts_it(monkeypatch, tmp_path, variables):
    for name in ("PTXWHEEL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in ({"HOME": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    assert Settings.from_environment().root == platformdirs.user_cache_path("ptxwheel")


def test_a_warning_is_shown_by_a_program_that_never_imported_logging():
    program = """
import sys
from ptxwheel.logs import log
sys.stderr = sys.stdout
log.info("hidden")
print("logging" in sys.modules)
log.warning("%s", "shown")
"""
    assert run_python(program).split() == ["False", "shown"]


def test_every_public_name_exists():
    assert all(getattr(ptxwheel, name).__name__ == name for name in ptxwheel.__all__)
    assert {"load_kernel", "__version__"} <= set(dir(ptxwheel))
    assert ptxwheel.__version__[0].isdigit()
    with pytest.raises(AttributeError, match="load_kernal"):
        _ = ptxwheel.load_kernal


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize("torch_first", [True, False])
def test_beside_torch_in_either_order(torch_first):
    steps = [
        "import torch; assert torch.ones(3).sum() == 3",
        "import ptxwheel; kernel = ptxwheel.load_kernel('toy', arch='9.0'); kernel.warm()",
    ]
    last = "print(kernel.module('store', VALUE=1).origin)"
    assert run_python("\n".join([*(steps if torch_first else reversed(steps)), last])) == "jit"


@pytest.mark.parametrize(
    ("extra", "pins"),
    [
        ("cu12", {"cuda-bindings": "12.9.4", "nvidia-nvjitlink-cu12": "12.8.93"}),
        ("cu13", {"cuda-bindings": "13.0.3", "nvidia-nvjitlink": "13.0.88"}),
    ],
)
def test_installing_changes_nothing_that_torch_pins(extra, pins):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = list(map(Requirement, project["dependencies"] + project["optional-dependencies"][extra]))
    assert not {"cuda-python", "cuda-toolkit", "torch"} & {each.name for each in requirements}
    pinned = [each for each in requirements if each.name in pins]
    assert len(pinned) == 3
    assert all(pins[each.name] in each.specifier for each in pinned)
