"""Output of a shape that the build does not know is an error, and line ends make no difference."""

import subprocess

import pytest

from ptxwheel_build.compile import nvrtc
from ptxwheel_build.compile.compiler import read_output
from tests.support.projects import stored, storing


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "",
        lambda text: text[:-100],
        lambda text: text.replace("#line", "#"),
        lambda text: text.replace("builtin_header", "other_header"),
        lambda text: text.replace("kernels/k/k.cu", "default_program"),
    ],
)
def test_preprocessed_text_without_its_markers(sample, monkeypatch, change):
    monkeypatch.setattr(nvrtc, "read_output", lambda path: change(read_output(path)))
    assert "line marker" in sample.kernel(storing(1)).error()


def test_preprocessed_text_with_crlf(sample, monkeypatch):
    def with_crlf(path):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        return read_output(path)

    monkeypatch.setattr(nvrtc, "read_output", with_crlf)
    assert [stored(sample.kernel(storing(value)).bundle()) for value in (1, 2)] == [1, 2]


def test_a_source_that_names_the_built_in_header(sample):
    source = storing("__CUDA_ARCH__") + '__device__ char name[] = "__nv_nvrtc_builtin_header.h"\n;'
    bundle = sample.kernel(source).bundle(archs="8.0;9.0")
    assert [stored(bundle, target=target) for target in ("8.0", "9.0")] == [800, 900]


@pytest.mark.parametrize("word", [b"Compiling entry", b"registers", b"spill stores"])
def test_a_report_of_ptxas_in_other_words(sample, monkeypatch, word):
    real = subprocess.run

    def reworded(command, **options):
        done = real(command, **options)
        done.stdout = done.stdout.replace(word, b"something")
        return done

    monkeypatch.setattr(subprocess, "run", reworded)
    assert "did not report each kernel's registers" in sample.kernel().error()
