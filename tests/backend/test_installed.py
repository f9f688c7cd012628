"""Finding installed kernels, and noticing stale ones."""

import subprocess
import sys
import zipfile

import pytest

from ptxwheel import BundleError, KernelNotFoundError, load_kernel
from tests.support.projects import PYPROJECT, Sample, assert_mentions, stored, storing


@pytest.fixture
def install(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def unpack(wheel):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        return site

    return unpack


def loaded_value(**options):
    return stored(load_kernel("k", arch="8.6", **options).bundle)


def test_a_kernel_is_found_without_importing_its_package(sample, install):
    install(
        sample.kernel(storing(1)).write({"src/mypkg/__init__.py": "raise SystemExit"}).hook("build_wheel")
    )
    assert loaded_value() == 1
    with pytest.raises(KernelNotFoundError, match=r"no kernel 'kk'|Found: .*k \(in mypkg\)"):
        load_kernel("kk", arch="8.0")


def test_a_clash_asks_for_the_package(sample, install, tmp_path):
    rival = Sample(tmp_path / "rival").kernel(storing(2))
    pyproject = PYPROJECT.replace("My.Project", "rival-dist").replace("mypkg", "rival")
    rival.write({"pyproject.toml": pyproject, "src/mypkg/__init__.py": None, "src/rival/__init__.py": ""})
    install(sample.kernel(storing(1)).hook("build_wheel"))
    site = install(rival.hook("build_wheel"))
    with pytest.raises(KernelNotFoundError, match="Pass package='mypkg' or package='rival'"):
        loaded_value()
    assert [loaded_value(package=name) for name in ("mypkg", "my-project", "rival", "Rival_Dist")] == [
        1,
        1,
        2,
        2,
    ]

    (site / "my_project.ptxwheel.json").write_text("{")
    assert loaded_value() == 2
    with pytest.raises(KernelNotFoundError, match=r"Cannot read .*my_project\.ptxwheel\.json"):
        load_kernel("absent", arch="8.0")


@pytest.fixture
def editable(sample, install):
    sample.kernel('#include "a.cuh"\n' + storing("N"), 'include = ["../common"]')
    install(sample.write({"kernels/common/a.cuh": "#define N 1"}).hook("build_editable"))
    assert loaded_value() == 1
    return sample


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kernels/common/a.cuh", "#define N 2"),
        ("kernels/common/a.cuh", None),
        ("kernels/k/a.cuh", "#define N 1"),
        ("kernels/k/kernel.toml", ""),
        ("kernels/k/new.cu", ""),
        ("arch_matrix.toml", 'targets = ["7.5"]'),
    ],
)
def test_an_editable_install_says_that_it_is_stale_and_compiles_nothing(editable, compiles, name, text):
    editable.write({name: text})
    with pytest.raises(BundleError) as caught:
        loaded_value()
    assert_mentions(
        str(caught.value), "stale", name.removesuffix("/new.cu"), f'ptxwheel_build "{editable.root}"'
    )
    assert not compiles


def test_edits_that_cannot_change_the_ptx_leave_it_fresh(editable):
    editable.write({"kernels/common/a.cuh": "#define N 1", "kernels/k/notes.cuh": "", "src/mypkg/x.py": ""})
    assert loaded_value() == 1


def test_stale_ptx_can_be_asked_for_and_is_still_noticed(editable, monkeypatch):
    editable.write({"kernels/common/a.cuh": "#define N 2"})
    monkeypatch.setenv("PTXWHEEL_ALLOW_STALE", "1")
    with pytest.warns(UserWarning, match="stale"):
        assert loaded_value() == 1


def test_the_suggested_command_refreshes_it(editable, tmp_path):
    def refresh():
        command = [sys.executable, "-m", "ptxwheel_build", editable.root]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    editable.write({"kernels/common/a.cuh": "#define N oops"})
    failed = refresh()
    assert (failed.returncode, "oops" in failed.stderr, "Traceback" in failed.stderr) == (1, True, False)
    with pytest.raises(BundleError, match="stale"):
        loaded_value()

    editable.write({"kernels/common/a.cuh": "#define N 2"})
    assert refresh().returncode == 0
    assert loaded_value() == 2


def test_a_removed_kernel_leaves_an_editable_install(editable):
    editable.write({"kernels/k/k.cu": None, "kernels/k/kernel.toml": None, "kernels/new/new.cu": storing(1)})
    editable.hook("build_editable")
    with pytest.raises(KernelNotFoundError, match=r"new \(in mypkg\)"):
        loaded_value()


def test_a_source_that_cannot_be_read_is_not_called_stale(editable):
    header = editable.root / "kernels/common/a.cuh"
    header.unlink()
    header.symlink_to(header)
    with pytest.raises(BundleError, match=r"Cannot read .*a\.cuh.*symbolic links"):
        loaded_value()
