"""What the build checks in the author's package, and what it must leave alone there."""

import tarfile

import pytest

from ptxwheel_build.config.project import read_project
from ptxwheel_build.dist.interfaces import check_interfaces
from ptxwheel_build.errors import BuildError
from tests.backend.projects import PYPROJECT, assert_mentions, members
from tests.backend.test_bundle_format import frozen


def test_the_packages_own_files_in_the_bundle_folder_are_kept(sample):
    own = {"__init__.py": b"NAME = 1", ".gitignore": b"*.tmp\n", "vendored.ptxb": frozen()}
    sample.kernel().write({f"src/mypkg/_ptx/{name}": data for name, data in own.items()})
    sample.write({"pyproject.toml": PYPROJECT + '[tool.setuptools.package-data]\n"*" = ["*", ".gitignore"]'})
    sample.hook("build_editable")
    wheel = members(sample.hook("build_wheel"))
    with tarfile.open(sample.hook("build_sdist")) as sdist:
        packed = {
            info.name.rpartition("/")[2]: sdist.extractfile(info).read()
            for info in sdist
            if "_ptx" in info.name
        }
    assert packed == own
    for name, data in own.items():
        assert wheel[f"mypkg/_ptx/{name}"] == (sample.root / "src/mypkg/_ptx" / name).read_bytes() == data


def test_our_gitignore_hides_only_what_we_wrote(sample):
    sample.kernel().hook("build_editable")
    lines = (sample.root / "src/mypkg/_ptx/.gitignore").read_text().splitlines()
    assert lines[1:] == ["/*.ptxb", "/.gitignore"]


PACKAGE = {
    "mypkg/__init__.py": b"from .impl import Gemm as Fast, Gone\nfrom .more import *\nfrom . import impl",
    "mypkg/impl.py": b"import ptxwheel\nif ptxwheel:\n  class Gemm(ptxwheel.Kernel): pass\n"
    b"class Plain: pass\ndef make(): pass\nAlias = Gemm",
    "mypkg/more.py": b"class Extra(Base): pass",
    "mypkg/lazy.py": b"def __getattr__(name): pass",
    "mypkg/native.cpython-311-x86_64-linux-gnu.so": b"\0",
    "mypkg/loop.py": b"from .loop import Again",
}


def check(sample, interface):
    check_interfaces(read_project(sample.kernel(toml=f'interface = "{interface}"').root), PACKAGE)


@pytest.mark.parametrize(
    "interface",
    [
        *("mypkg:Fast", "mypkg:Extra", "mypkg:impl.Gemm", "mypkg.impl:Alias", "mypkg.impl:Plain.Inner"),
        *("mypkg.lazy:Any", "mypkg.native:Any", "mypkg.loop:Again", "ptxwheel.fattn:FlashAttention"),
    ],
)
def test_an_interface_that_may_be_right_passes(sample, capsys, interface):
    check(sample, interface)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("interface", "parts"),
    [
        ("mypkg.impl:Gem", ["mypkg/impl.py defines no Gem", "Did you mean 'Gemm'?"]),
        ("mypkg:Extr", ["mypkg/__init__.py defines no Extr"]),
        ("mypkg:Gone", ["mypkg/impl.py defines no Gone"]),
        ("mypkg.imp:Gemm", ["no module mypkg.imp", "Did you mean 'mypkg.impl'?"]),
        ("mypkg.impl:Plain", ["not a subclass of ptxwheel.Kernel"]),
        ("mypkg.impl:make", ["not a subclass of ptxwheel.Kernel"]),
    ],
)
def test_an_interface_that_cannot_be_right_fails(sample, interface, parts):
    with pytest.raises(BuildError) as caught:
        check(sample, interface)
    assert_mentions(str(caught.value), "kernels/k/kernel.toml: interface:", *parts)


def test_a_misspelt_package_is_warned_of(sample, capsys):
    check(sample, "mypgk:Fast")
    assert "Did you mean 'mypkg'?" in capsys.readouterr().err


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_a_misspelt_interface_fails_the_build_before_it_compiles(sample, compiles, hook):
    with pytest.raises(SystemExit, match="defines no Gem"):
        sample.kernel(toml='interface = "mypkg:Gem"').hook(hook)
    assert not compiles
