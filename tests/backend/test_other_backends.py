"""The hatchling hook, and the command whose output any backend can pack."""

import contextlib
import tarfile
import zipfile

import pytest

from ptxwheel import BundleError, load_kernel
from ptxwheel.bundle import read_bundle, read_wheel
from ptxwheel_build.__main__ import main
from ptxwheel_build.compile import slang
from ptxwheel_build.compile.toolchain import NVCC_REQUIREMENTS
from tests.support.projects import PYPROJECT, assert_mentions, members, stored, storing
from tests.support.shaders import needs_slang, shader

HATCHLING = PYPROJECT.replace('"ptxwheel_build"', '"hatchling.build"') + (
    '[tool.hatch.build.hooks.ptxwheel]\n[tool.hatch.build.targets.wheel]\npackages = ["src/mypkg"]\n'
)


def loaded_value(**options):
    return stored(load_kernel("k", arch="8.0", **options).bundle)


@pytest.fixture
def hatch(sample, tmp_path):
    backend = pytest.importorskip("hatchling.build")
    sample.kernel(storing(1)).write({"pyproject.toml": HATCHLING})

    def call(hook):
        with contextlib.chdir(sample.root):
            return tmp_path / "out" / getattr(backend, hook)(str(tmp_path / "out"))

    return call


def install(wheel, site, monkeypatch):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    monkeypatch.syspath_prepend(site)


def test_hatchling_ships_the_bundle_that_our_backend_does(sample, hatch, tmp_path, monkeypatch):
    wheel = hatch("build_wheel")
    theirs, ours = members(wheel), members(sample.hook("build_wheel"))
    for name in ("mypkg/_ptx/k.ptxb", "my_project.ptxwheel.json"):
        assert theirs[name] == ours[name]
    install(wheel, tmp_path / "site", monkeypatch)
    assert loaded_value() == 1


def test_an_editable_install_by_hatchling_goes_stale_and_is_refreshed(sample, hatch, tmp_path, monkeypatch):
    pytest.importorskip("editables")
    sample.write({"kernels/gone/gone.cu": storing(1)})
    install(hatch("build_editable"), tmp_path / "site", monkeypatch)
    assert loaded_value() == 1
    sample.kernel(storing(2)).write({"kernels/gone/gone.cu": None})
    with pytest.raises(BundleError, match="stale"):
        loaded_value()

    wheel = hatch("build_wheel")
    assert [name for name in members(wheel) if "_ptx" in name] == ["mypkg/_ptx/k.ptxb"]
    assert stored(read_wheel(wheel)[0]) == 2
    main([str(sample.root)])
    assert loaded_value() == 2


def test_hatchlings_sdist_has_the_kernels_even_if_it_lists_only_the_package(sample, hatch):
    sample.write({"pyproject.toml": HATCHLING + '[tool.hatch.build.targets.sdist]\ninclude = ["src"]'})
    main([str(sample.root)])
    with tarfile.open(hatch("build_sdist")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names == {
        "PKG-INFO",
        "pyproject.toml",
        "arch_matrix.toml",
        "kernels/k/k.cu",
        "src/mypkg/__init__.py",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernels/k/k.cu": "nonsense"}, "does not compile"),
        ({"pyproject.toml": HATCHLING.replace('= "mypkg"', '= "other"')}, "packs no package 'other'"),
        ({"pyproject.toml": HATCHLING.replace('= "mypkg"', '= "mypkg"\nmax-size = 9')}, "past the max-size"),
    ],
)
def test_a_failure_under_hatchling_leaves_no_wheel(sample, hatch, tmp_path, change, message):
    sample.write(change)
    with pytest.raises(SystemExit, match=message):
        hatch("build_wheel")
    assert not list(tmp_path.glob("out/*"))


def test_the_commands_output_is_what_our_backend_adds_to_a_wheel(sample, tmp_path, monkeypatch):
    out = tmp_path / "out"
    sample.kernel(storing(3)).write({"kernels/gone/gone.cu": storing(1)})
    main([str(sample.root), "--output", str(out)])
    main([str(sample.write({"kernels/gone/gone.cu": None}).root), "--output", str(out)])
    written = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.*")}
    assert len(written) == 2
    assert written.items() <= members(sample.hook("build_wheel")).items()
    monkeypatch.syspath_prepend(out)
    assert loaded_value() == 3


def test_a_dynamic_version_is_given_to_the_command(sample, tmp_path):
    sample.kernel().write({"pyproject.toml": PYPROJECT.replace('version = "1.0"', 'dynamic = ["version"]')})
    command = [str(sample.root), "--output", str(tmp_path / "out")]
    with pytest.raises(SystemExit) as caught:
        main(command)
    assert_mentions(str(caught.value), "no project.version", "--release")
    main([*command, "--release", "2.5"])
    assert read_bundle(tmp_path / "out/mypkg/_ptx/k.ptxb").release == "2.5"


@needs_slang
def test_hatchling_asks_for_slang_and_ships_a_shader(sample, hatch):
    from hatchling.build import get_requires_for_build_wheel

    sample.write({"kernels/k/k.slang": shader(), "arch_matrix.toml": 'targets = ["vulkan1.2"]'})
    with contextlib.chdir(sample.root):
        assert get_requires_for_build_wheel() == [slang.REQUIREMENT]
    assert list(read_wheel(hatch("build_wheel"))[0].modules("vulkan1.2")) == ["k"]


def test_hatchling_asks_for_nvcc_only_when_a_module_uses_it(sample, hatch):
    from hatchling.build import get_requires_for_build_wheel

    with contextlib.chdir(sample.root):
        assert get_requires_for_build_wheel() == []
        sample.kernel(toml='compiler = "nvcc"')
        assert get_requires_for_build_wheel() == NVCC_REQUIREMENTS
