"""PEP 517's hooks, called in this process."""

import base64
import contextlib
import csv
import hashlib
import os
import shutil
import tarfile
import zipfile

import pytest

import ptxwheel_build
from ptxwheel.bundle import read_wheel
from ptxwheel_build.compile import toolchain
from tests.support.projects import PYPROJECT, Sample, assert_mentions, call_hook, members, stored, storing
from tests.support.samples import NESTED


def unpacked(sdist, folder):
    shutil.unpack_archive(sdist, folder)
    return folder / "my_project-1.0"


def test_what_a_wheel_holds(sample, capsys):
    wheel = sample.kernel().hook("build_wheel", {"archs": "8.0;9.0a"})
    assert wheel.name == "my_project-1.0-py3-none-any.whl"
    files = members(wheel)
    assert [name for name in files if "dist-info" not in name] == [
        "my_project.ptxwheel.json",
        "mypkg/__init__.py",
        "mypkg/_ptx/k.ptxb",
    ]
    rows = list(csv.reader(files.pop("my_project-1.0.dist-info/RECORD").decode().splitlines()))
    assert {name: (digest, int(size)) for name, digest, size in rows[:-1]} == {
        name: ("sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()[:-1], len(data))
        for name, data in files.items()
    }
    (bundle,) = read_wheel(wheel)
    assert (bundle.package, bundle.distribution, bundle.release, bundle.sources) == (
        "mypkg",
        "My.Project",
        "1.0",
        None,
    )
    report = capsys.readouterr().err
    assert_mentions(
        report,
        "[1/1] compiled k/k",
        "8.0     1        CUDA 12.0 (525)",
        "spill",
        f"whl takes {wheel.stat().st_size / 1000:.1f} kB",
    )
    assert "ptxwheel: warning" not in report


def test_a_build_leaves_nothing_in_the_project(sample):
    before = sorted(sample.kernel().root.rglob("*"))
    sample.hook("build_wheel")
    sample.hook("build_sdist")
    assert sorted(sample.root.rglob("*")) == before


def test_what_was_deleted_or_built_in_place_does_not_ship(sample):
    sample.kernel(storing(1)).write(
        {
            "pyproject.toml": PYPROJECT + '[tool.setuptools.package-data]\nmypkg = ["**/*"]',
            "src/mypkg/gone.py": "",
            "kernels/gone/gone.cu": storing(1),
        }
    )
    sample.hook("build_wheel")
    sample.hook("build_editable")
    sample.kernel(storing(2)).write({"src/mypkg/gone.py": None, "kernels/gone/gone.cu": None})
    wheel = sample.hook("build_wheel")
    assert [name for name in members(wheel) if name.startswith("mypkg")] == [
        "mypkg/__init__.py",
        "mypkg/_ptx/k.ptxb",
    ]
    assert stored(read_wheel(wheel)[0]) == 2
    with tarfile.open(sample.hook("build_sdist")) as sdist:
        assert not [name for name in sdist.getnames() if "_ptx" in name]


def test_metadata_and_sdist_hooks_compile_nothing(sample, compiles):
    sample.kernel("this would not compile")
    with contextlib.chdir(sample.root):
        for kind in ("wheel", "sdist", "editable"):
            assert getattr(ptxwheel_build, f"get_requires_for_build_{kind}")() == []
    for kind in ("wheel", "editable"):
        folder = sample.hook(f"prepare_metadata_for_build_{kind}")
        assert "Name: My.Project" in (folder / "METADATA").read_text()
    assert sample.hook("build_sdist").name == "my_project-1.0.tar.gz"
    assert not compiles


def test_a_mistake_in_the_configuration_stops_the_first_hook(sample):
    with contextlib.chdir(sample.kernel().root), pytest.raises(SystemExit, match="Did you mean 'archs'"):
        ptxwheel_build.get_requires_for_build_wheel({"arhcs": "8.0"})


SETUP_PY = "import setuptools\nsetuptools.setup(packages=['mypkg'], package_dir={'': 'python'})"
LAYOUTS = {
    "flat": ("mypkg", "", {"wheels/ptxwheel.whl": "", "kernels/k/generate.py": ""}),
    "flat, named otherwise": (
        "lib",
        '[tool.setuptools]\npackages = ["mypkg"]\npackage-dir = { mypkg = "lib" }',
        {},
    ),
    "find": ("python/mypkg", '[tool.setuptools.packages.find]\nwhere = ["python"]', {}),
    "setup.py": ("python/mypkg", "", {"setup.py": SETUP_PY}),
}


@pytest.mark.filterwarnings("ignore:Editable installation")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(sample, layout):
    folder, settings, files = LAYOUTS[layout]
    sample.kernel().write({"src/mypkg/__init__.py": None, f"{folder}/__init__.py": "", **files})
    (sample.root / "src/mypkg").rmdir()
    (sample.root / "src").rmdir()
    sample.write({"pyproject.toml": PYPROJECT + settings})
    shipped = [name for name in members(sample.hook("build_wheel")) if "my_project" not in name]
    assert shipped == ["mypkg/__init__.py", "mypkg/_ptx/k.ptxb"]
    sample.hook("build_editable")
    assert (sample.root / folder / "_ptx/k.ptxb").is_file()


def test_the_projects_own_setuptools_settings(sample):
    pyproject = PYPROJECT.replace('version = "1.0"', 'dynamic = ["version"]').replace(
        '"mypkg"', '"mypkg.gpu"'
    )
    pyproject += """
[project.scripts]
tool = "mypkg:main"
[tool.setuptools]
dynamic = { version = { attr = "mypkg.VERSION" } }
package-data = { mypkg = ["*.json"] }
"""
    sample.kernel().write(
        {
            "pyproject.toml": pyproject,
            "MANIFEST.in": "include src/mypkg/listed.txt",
            "src/mypkg/__init__.py": 'VERSION = "1!2.0+cu12"',
            **dict.fromkeys(
                ["src/mypkg/gpu/__init__.py", "src/mypkg/table.json", "src/mypkg/listed.txt"], ""
            ),
        }
    )
    wheel = sample.hook("build_wheel")
    assert {"mypkg/gpu/_ptx/k.ptxb", "mypkg/table.json", "mypkg/listed.txt"} <= members(wheel).keys()
    assert any(b"tool = mypkg:main" in data for data in members(wheel).values())
    assert read_wheel(wheel)[0].release == "1!2.0+cu12"


def test_the_wheel_from_the_sdist_equals_the_one_built_directly(sample, tmp_path, monkeypatch):
    direct = sample.write(NESTED).hook("build_wheel")
    root = unpacked(sample.hook("build_sdist"), tmp_path)
    assert all((root / name).is_file() for name in [*NESTED, "arch_matrix.toml"])
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(tmp_path / "empty"))
    assert call_hook(root, "build_wheel").read_bytes() == direct.read_bytes()
    assert call_hook(root, "build_sdist").read_bytes() == sample.hook("build_sdist").read_bytes()


def test_archives_do_not_depend_on_place_time_umask_jobs_or_toolkit_path(sample, tmp_path, monkeypatch):
    asserting = "#include <cuda/std/span>\n__global__ void k(cuda::std::span<int> a, int i) { a[i] = 1; }"
    files = NESTED | {"kernels/checked/k.cu": "#define CCCL_ENABLE_ASSERTIONS\n" + asserting}
    first = [sample.write(files).hook(hook).read_bytes() for hook in ("build_wheel", "build_sdist")]

    assert "__assertfail" in read_wheel(sample.hook("build_wheel"))[0].ptx("8.0", "k")

    real = toolchain.find_toolchain()
    (tmp_path / "site é").symlink_to(real.include[1].parents[2])
    moved = [
        real.include[0],
        *(tmp_path / "site é" / path.relative_to(path.parents[2]) for path in real.include[1:]),
    ]
    monkeypatch.setitem(vars(real), "include", tuple(moved))
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(tmp_path / "empty"))
    umask = os.umask(0o077)
    try:
        other = Sample(tmp_path / "ailleurs é").write(dict(reversed(files.items())))
        for path in other.root.rglob("*"):
            os.utime(path, (10**9, 10**9))
        second = [other.hook(hook, {"jobs": "1"}).read_bytes() for hook in ("build_wheel", "build_sdist")]
    finally:
        os.umask(umask)
    assert first == second


def test_data_that_only_version_control_lists_survives_the_sdist(sample, tmp_path, monkeypatch):
    sample.kernel().write({"src/mypkg/table.json": "{}"})
    with monkeypatch.context() as patch:
        patch.setattr(
            "setuptools.command.egg_info.walk_revctrl", lambda: [os.path.normpath("src/mypkg/table.json")]
        )
        direct, sdist = sample.hook("build_wheel"), sample.hook("build_sdist")
    assert "mypkg/table.json" in members(direct)
    assert call_hook(unpacked(sdist, tmp_path), "build_wheel").read_bytes() == direct.read_bytes()


def test_source_date_epoch(sample, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    with zipfile.ZipFile(sample.kernel().hook("build_wheel")) as wheel:
        assert {info.date_time for info in wheel.infolist()} == {(2023, 11, 14, 22, 13, 20)}
    with tarfile.open(sample.hook("build_sdist")) as sdist:
        assert {(info.mtime, info.uid, info.uname) for info in sdist} == {(1700000000, 0, "")}


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"kernels/k/k.cu": "\nnonsense"}, ["kernels/k/k.cu(2)", "k/k", "target 8.0"]),
        (
            {"pyproject.toml": PYPROJECT + 'max-size = "1 kB"'},
            ["past the max-size of 1,000", "fewer targets"],
        ),
        ({"pyproject.toml": PYPROJECT.replace('"mypkg"', '"mypackage"')}, ["finds no package 'mypackage'"]),
    ],
)
def test_a_failed_build_writes_no_wheel(sample, tmp_path, change, parts):
    with pytest.raises(SystemExit) as caught:
        sample.kernel().write(change).hook("build_wheel", out=tmp_path / "out")
    assert_mentions(str(caught.value), "ptxwheel: error: ", *parts)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(
    "dependencies", ['dependencies = ["ptxwheel-other"]', "optional-dependencies.x = ['ptxwheel']"]
)
def test_a_project_that_does_not_depend_on_ptxwheel_is_warned(sample, capsys, dependencies):
    sample.kernel().write({"pyproject.toml": PYPROJECT.replace('dependencies = ["ptxwheel"]', dependencies)})
    sample.hook("build_wheel")
    assert "My.Project does not depend on ptxwheel" in capsys.readouterr().err


def test_a_missing_build_tool_is_named(sample, monkeypatch):
    monkeypatch.setitem(toolchain._NVRTC_WHEELS, "nvidia-absent-cu12", "")
    toolchain.find_toolchain.cache_clear()
    assert_mentions(sample.kernel().error(), "nvidia-absent-cu12 is not installed", "ptxwheel[build]")
