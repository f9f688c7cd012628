"""Loading, the CPU device and the command on Windows."""

import os
import subprocess
import sys
import venv

import numpy as np
import pytest

from ptxwheel import NoDeviceError, load_kernel
from ptxwheel.cache import upkeep
from ptxwheel.cpu import toolchain
from tests.support.commands import attempt, tool
from tests.support.processes import load_afresh, load_at_once


@pytest.mark.parametrize("assembler", ["nvjitlink", "ptxas"])
def test_one_of_many_racing_processes_assembles(home, site, monkeypatch, assembler):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", assembler)
    results = load_at_once(6)
    assert [(result.error, result.warnings) for result in results] == [(None, [])] * 6
    assert sorted(result.origin for result in results) == ["cache"] * 5 + ["jit"]
    assert len({result.digest for result in results}) == 1
    assert [path.suffix for path in home.glob("cubins/*/*")] == [".ptxcubin"]
    assert list((home / "Temp").iterdir()) == []


def test_attention_loads_by_jit_and_then_from_the_cache():
    first, second = (load_afresh("prefill_bf16_128", kernel="fattn") for _ in range(2))
    assert (first.origin, second.origin) == ("jit", "cache")
    assert first.digest == second.digest


@pytest.mark.parametrize("arch", ["6.1", "8.0", "9.0"])
def test_attention_on_the_cpu_device(arch):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 150, 2, 64)).astype(np.float16)
    scores = np.einsum("bqhd,bkhd->bhqk", q.astype(float), k.astype(float)) / 8
    weights = np.tril(np.exp(scores))
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v.astype(float))
    out = load_kernel("fattn", device="cpu", arch=arch)(q, k, v, causal=True)
    np.testing.assert_allclose(out, expected, atol=3e-3)


def test_processes_share_one_copy_of_the_core_which_clearing_the_cache_removes(home):
    command = [sys.executable, "-c", "from ptxwheel.cpu import library; library.core()"]
    processes = [subprocess.Popen(command) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert list((home / "Temp").iterdir()) == []
    assert [path.suffix for path in home.glob("cubins/*/*")] == [".dll"]
    assert upkeep.clear(home / "cubins").files == 1


@pytest.mark.parametrize("spelling", ["{}", '"{}" /D'])
def test_cxx_names_a_program_by_a_windows_path(home, monkeypatch, spelling):
    (home / "g++.bat").write_text("@echo the named compiler ran 1>&2\n@exit /b 1")
    monkeypatch.setenv("CXX", spelling.format(home / "g++.bat"))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(NoDeviceError, match="the named compiler ran"):
        toolchain.compile_core()


def test_run_starts_the_python_of_the_active_environment(tmp_path):
    venv.create(tmp_path / "venv", system_site_packages=True)
    scripts = tmp_path / "venv/Scripts"
    program = "import sys, flash_attn; sys.exit(7 if sys.prefix != sys.base_prefix else 1)"
    command = [scripts / "python.exe", "-m", "ptxwheel", "run", "python", "-c", program]
    done = attempt(*command, PATH=f"{scripts}{os.pathsep}{os.environ['PATH']}")
    assert done.returncode == 7, done.stdout


def test_doctor_finds_the_assemblers_and_a_sound_cache(home):
    assert "No problems." in tool("ptxwheel", "doctor", "--arch", "9.0")
