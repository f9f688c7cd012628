"""`install()` and `ptxwheel run`, each in a process of its own."""

import importlib.util
import json
import os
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
OURS = [[True] * 3, "ptxwheel.flash_attn", "2.8.3", "2.8.3", "3.0.0", ["flash_attn_3"], False]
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
@pytest.mark.parametrize(("library", "tolerance"), [("transformers", 1e-2), ("diffusers", 5e-4)])
def test_libraries_run_on_us_as_flash_attention(library, tolerance):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    done = run(*RUN, sys.executable, "-m", "tests.support.flash_attn_users", library, PTXWHEEL_DEVICE="cpu")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) >= 2
    for name, (launches, error) in results.items():
        assert launches > 0, name
        assert error < tolerance, name
