"""Compiling the CPU device's core, with a stand-in for the compiler."""

import shutil
import subprocess
import sys

import pytest

from ptxwheel import NoDeviceError
from ptxwheel.cpu import library, toolchain


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "SOURCES", shutil.copytree(toolchain.SOURCES, tmp_path / "core"))
    monkeypatch.setattr(toolchain, "identity", toolchain.identity.__wrapped__)
    return toolchain.SOURCES


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Its library is the text of the translation units."""
    (script := tmp_path / "c++").write_text(
        '#!/bin/sh\ncase "$*" in *-shared*) cat part*.cpp > core.so; esac\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


def test_an_edit_to_any_file_changes_the_cache_key(sources):
    files, entries = [path for path in sources.rglob("*") if path.is_file()], {library.core_slot().path}
    assert any(path.parent.parent.parent == sources for path in files)
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        entries.add(library.core_slot().path)
    assert len(entries) == len(files) + 1


def test_each_source_is_compiled_once_whatever_its_folder(sources, compiler):
    (sources / "new").mkdir()
    (sources / "new/file.cpp").touch()
    expected = [f'#include "{path.relative_to(sources)}"' for path in sources.rglob("*.cpp")]
    assert sorted(toolchain.compile_core().decode().splitlines()) == sorted(expected)


@pytest.mark.parametrize("order", [1, -1])
def test_any_sources_can_share_a_translation_unit(order):
    """Which do depends on the user's number of cores, so no private name may clash."""
    text = "".join(f'#include "{path}"\n' for path in sorted(toolchain.SOURCES.rglob("*.cpp"))[::order])
    command = [
        "g++",
        "-std=c++17",
        "-nostdinc++",
        "-w",
        "-fsyntax-only",
        f"-I{toolchain.SOURCES}",
        "-xc++",
        "-",
    ]
    assert subprocess.run(command, input=text, text=True, capture_output=True).stderr == ""


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(compiler, capsys, monkeypatch, terminal):
    monkeypatch.setenv("PTXWHEEL_CPU_THREADS", "2")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    toolchain.compile_core()
    assert ("5/5 compiling the CPU device" in capsys.readouterr().err) == terminal


def test_with_no_compiler_the_error_names_the_extra(monkeypatch):
    monkeypatch.setenv("CXX", "/absent/c++")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(NoDeviceError, match=r"(?s)`cpu` extra.*/absent/c\+\+"):
        toolchain.compile_core()
