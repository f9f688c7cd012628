"""`install()` and `ptxwheel run`, each in a process of its own."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RUN = [sys.executable, "-m", "ptxwheel", "run"]
CHECKOUT = Path(__file__).parents[2]

LOOK = """
import importlib.metadata as metadata, importlib.util, json, sys
names = ("flash_attn", "flash_attn_interface", "flash_attn_3")
found = [importlib.util.find_spec(name) is not None for name in names]
import flash_attn
print(json.dumps([
    found, flash_attn.__name__, flash_attn.__version__, metadata.version("Flash-Attn"),
    metadata.version("flash_attn_3"), metadata.packages_distributions()["flash_attn_interface"],
    "torch" in sys.modules,
]))
"""
OURS = [[True] * 3, "flash_attn", "2.8.3", "2.8.3", "3.0.0", ["flash_attn_3"], False]
INSTALL = "import ptxwheel.flash_attn; ptxwheel.flash_attn.install(); ptxwheel.flash_attn.install()\n"


def run(*command, path=None, **variables):
    folders = os.pathsep.join(filter(None, [path and str(path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": folders} | variables
    return subprocess.run(command, env=environment, cwd=CHECKOUT, capture_output=True, text=True, timeout=300)


def python(code, *launcher, **options):
    done = run(*launcher, sys.executable, "-c", code, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def real(tmp_path):
    """A folder in which another flash-attn is installed."""
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("__version__ = '1.0'")
    (tmp_path / "flash_attn-1.0.dist-info").mkdir()
    (tmp_path / "flash_attn-1.0.dist-info/METADATA").write_text("Name: flash_attn\nVersion: 1.0\n")
    return tmp_path


def test_nothing_changes_until_it_is_asked_for(real):
    assert (
        python("import ptxwheel.flash_attn, flash_attn; print(flash_attn.__version__)", path=real).stdout
        == "1.0\n"
    )


def test_install_answers_imports_and_metadata_without_torch():
    assert json.loads(python(INSTALL + LOOK).stdout) == OURS


@pytest.mark.parametrize("imported", [False, True])
def test_install_says_what_it_hides(real, imported):
    done = python("import flash_attn\n" * imported + INSTALL + LOOK, path=real)
    assert json.loads(done.stdout) == OURS
    assert done.stderr.count(f"hides the flash-attn that is installed in {real}") == 1
    assert ("call install() earlier" in done.stderr) == imported


def test_run_reaches_child_processes_and_keeps_the_systems_startup(real):
    (real / "sitecustomize.py").write_text("import sys; sys.customized = True")
    child = f"import sys; assert sys.customized\n{LOOK}"
    done = python(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])", *RUN, path=real
    )
    assert json.loads(done.stdout) == OURS
    assert "hides the flash-attn" in done.stderr


def test_run_passes_on_arguments_and_the_exit_status():
    done = run(
        *RUN, "--", sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(7)", "--json", "-v"
    )
    assert (done.returncode, done.stdout) == (7, "['--json', '-v']\n")
    missing, none = run(*RUN, "absent.py"), run(*RUN)
    assert (missing.returncode, none.returncode) == (127, 2)
    assert "ptxwheel run python absent.py" in missing.stderr
    assert "Name a command" in none.stderr


# transformers is compared with fp32, and diffusers with its own attention in fp16.
@pytest.mark.parametrize(
    ("library", "tolerance"),
    [("transformers", 1e-2), ("diffusers", 5e-4), ("kernels", 1e-2), ("torch", 2e-3)],
)
def test_libraries_run_on_us_as_flash_attention(library, tolerance):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    if library == "kernels":
        pytest.importorskip(
            "transformers", minversion="5", reason="kernels needs the hub client of version 5"
        )
    program = sys.executable, "-m", "tests.support.flash_attn_users", library
    done = run(*RUN, "--sdpa", *program, PTXWHEEL_DEVICE="cpu", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) >= 2
    for name, (launches, error) in results.items():
        assert launches > 0, name
        assert error < tolerance, name


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


# As flash-attn-4 is laid out, with its habit of importing itself while it is being imported.
FLASH_ATTN_4 = {
    "flash_attn/cute/__init__.py": "from .interface import origin",
    "flash_attn/cute/interface.py": "import flash_attn.cute.utils as utils\norigin = utils.origin",
    "flash_attn/cute/utils.py": "origin = 'theirs'",
    "flash_attn_4-4.0.0b9.dist-info/METADATA": "Name: flash-attn-4\nVersion: 4.0.0b9\n",
}
BESIDE_VERSION_4 = """
import importlib.metadata as metadata, flash_attn.cute.interface, ptxwheel.flash_attn.cute
from flash_attn import flash_attn_func
print(flash_attn.cute.origin, metadata.version("flash-attn-4"), flash_attn_func.__module__)
"""
THEIRS_AND_OURS = "theirs 4.0.0b9 ptxwheel.flash_attn.flash_attn_interface\n"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="the adapters need torch")


@needs_torch
def test_flash_attn_4_stays_its_own(tmp_path):
    done = python(BESIDE_VERSION_4, *RUN, path=write(tmp_path, FLASH_ATTN_4))
    assert (done.stdout, done.stderr) == (THEIRS_AND_OURS, "")


def test_modules_that_we_lack_come_from_a_real_flash_attn(real):
    names = "modules/mha", "ops/triton/layer_norm", "utils/distributed"
    write(real, {f"flash_attn/{name}.py": f"print({name!r})" for name in names})
    code = "".join(f"import flash_attn.{name.replace('/', '.')}\n" for name in names)
    assert tuple(python(code, *RUN, path=real).stdout.split()) == names


@pytest.mark.parametrize(
    ("newest", "offered"), [("2", [False, False]), ("3", [True, False]), ("4", [True, True])]
)
def test_later_versions_can_be_left_out(newest, offered):
    code = """
import importlib.metadata as metadata, importlib.util, json
print(json.dumps([
    [importlib.util.find_spec(name) is not None for name in ("flash_attn_interface", "flash_attn.cute")],
    [any(metadata.distributions(name=name)) for name in ("flash-attn-3", "flash-attn-4")],
]))
"""
    assert json.loads(python(code, *RUN, "--flash-attn", newest).stdout) == [offered, offered]


@needs_torch
def test_what_libraries_import_is_there_and_the_rest_names_ptxwheel():
    code = """
import importlib.util, pytest
import flash_attn, flash_attn_2_cuda
from flash_attn.cute.interface import _validate_head_dims
from flash_attn.flash_attn_interface import flash_attn_gpu
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.utils.distributed import all_gather
from flash_attn_2_cuda import varlen_bwd

assert flash_attn_gpu is flash_attn_2_cuda and not hasattr(flash_attn.flash_attn_interface, "flash_attn_cuda")
assert importlib.util.find_spec("flash_attn_3._C") is importlib.util.find_spec("flash_attn.modules") is None
assert not hasattr(flash_attn, "absent")
for statement in (
    "import flash_attn.modules.mha", "from flash_attn.ops.triton.layer_norm import RMSNorm",
    "from flash_attn import absent", "from flash_attn.ops import absent", "import flash_attn_3._C",
    "from flash_attn.bert_padding import absent", "from flash_attn.layers.rotary import absent",
    "import flash_attn.cute.block_sparsity", "from flash_attn.cute import absent",
):
    with pytest.raises(ImportError, match="ptxwheel stands in for flash-attn.*(Turn off|Install)"):
        exec(statement)
"""
    python(code, *RUN)


@needs_torch
@pytest.mark.slow
def test_the_distribution_needs_no_wrapper_and_lives_beside_flash_attn_4(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source, site = shutil.copytree(CHECKOUT / "packages/flash-attn", tmp_path / "source"), tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"
    done = run(*pip, "--no-build-isolation", "--target", site, source)
    assert done.returncode == 0, done.stderr
    assert run(*pip, "--dry-run", "flash-attn>=2.7,==2.8.3", path=site).returncode == 0
    code = f"""
import flash_attn_2_cuda, importlib.util
{BESIDE_VERSION_4}
assert flash_attn_2_cuda.fwd and importlib.util.find_spec("flash_attn_interface") is None
assert (metadata.version("flash-attn"), flash_attn.__version__) == ("2.8.3+ptxwheel", "2.8.3")
"""
    assert python(code, path=write(site, FLASH_ATTN_4)).stdout == THEIRS_AND_OURS
    done = python("import flash_attn\n" + INSTALL + LOOK, path=site)
    assert (json.loads(done.stdout), done.stderr) == (OURS, "")


@needs_torch
@pytest.mark.parametrize("first", ["torch", "ptxwheel.torch"])
def test_sdpa_is_served_only_when_asked_for(first):
    code = f"""
import {first}, torch, ptxwheel.cpu
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention
with ptxwheel.cpu.counting() as counts:
    out = scaled_dot_product_attention(*torch.ones(3, 1, 2, 4, 32).half(), is_causal=True)
assert (out == 1).all() and "ptxwheel" in attention.list_flash_attention_impls()
print(counts.launches, attention.current_flash_attention_impl())
"""
    assert python(code, *RUN, "--sdpa", PTXWHEEL_DEVICE="cpu").stdout == "1 ptxwheel\n"
    if first == "torch":
        assert python(code, *RUN, PTXWHEEL_DEVICE="cpu").stdout == "0 None\n"
