"""What the build checks in the author's package, and what it must leave alone there."""

import tarfile

import pytest

from ptxwheel import BundleError, load_kernel
from tests.support.frozen_bundle import frozen
from tests.support.projects import PYPROJECT, members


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


def test_a_misspelt_interface_is_named_at_the_first_load(sample, monkeypatch):
    sample.kernel(toml='interface = "json:Gem"').hook("build_editable")
    monkeypatch.syspath_prepend(sample.root / "src")
    with pytest.raises(BundleError, match=r"'json:Gem'.*correct `interface` in kernel\.toml"):
        load_kernel("k", package="mypkg", arch="8.0")
