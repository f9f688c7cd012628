"""arch_matrix.toml, [tool.ptxwheel] and -C settings."""

import tomllib

import pytest

from ptxwheel.targets import parse_targets
from ptxwheel_build.config.project import DEFAULT_TARGETS, read_matrix, read_project
from ptxwheel_build.config.settings import parse_size
from tests.backend.projects import CHECKOUT, PYPROJECT, SAXPY, assert_mentions

MATRIX = parse_targets(["8.0", "9.0a", "12.0"])


@pytest.fixture
def sample(sample):
    return sample.kernel()


@pytest.mark.parametrize(
    "spelling", ["8.0 9.0a;12.0+PTX", "80-virtual;90a;120", "sm_80,compute_90a,120", ["8.0", "9.0a;12.0"]]
)
def test_one_matrix_however_it_is_spelt_or_passed(sample, spelling):
    assert read_project(sample.root, {"archs": spelling}).targets == MATRIX
    sample.write({"arch_matrix.toml": f"targets = {spelling!r}"})
    assert read_project(sample.root).targets == MATRIX


def test_toml_numbers_are_targets(sample):
    sample.write({"arch_matrix.toml": 'targets = [8.0, "9.0a", 120]'})
    assert sample.bundle().targets == MATRIX


def test_a_setting_beats_the_environment_which_beats_the_file(sample, monkeypatch):
    assert read_project(sample.root, None).targets == parse_targets("8.0")
    monkeypatch.setenv("PTXWHEEL_ARCHS", " ")
    assert read_project(sample.root, {}).targets == parse_targets("8.0")
    monkeypatch.setenv("PTXWHEEL_ARCHS", "7.5")
    assert read_project(sample.root).targets == parse_targets("7.5")
    for key in ("archs", "--archs", "ptxwheel.archs"):
        assert read_project(sample.root, {key: "8.6"}).targets == parse_targets("8.6")


def test_with_no_file_the_matrix_is_ours(sample):
    sample.write({"arch_matrix.toml": None})
    assert read_project(sample.root).targets == DEFAULT_TARGETS == read_matrix(CHECKOUT / "arch_matrix.toml")


def test_the_backend_builds_itself_with_what_it_asks_of_others():
    ours = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    extra = ours["project"]["optional-dependencies"]["build"]
    assert set(ours["build-system"]["requires"]) == {*extra, "platformdirs>=4"}


@pytest.mark.parametrize(
    ("toml", "parts"),
    [
        ('targets = ["8.0", "9.0b"]', ["arch_matrix.toml: targets:", "'9.0b' is not a target"]),
        ("targets = []", ["arch_matrix.toml: targets:", "empty"]),
        ('targets = ["8.0", "11.0", "3.5"]', ["cannot compile for 3.5, 11.0", "Choose from: 5.0"]),
        ('target = ["8.0"]', ["arch_matrix.toml: target: unknown key", "Did you mean 'targets'?"]),
        ("", ["arch_matrix.toml: targets: missing"]),
        ("targets = [9.0a]", ["arch_matrix.toml is not valid TOML", "line 1", "has quotes"]),
        ("targets = [\u201c8.0\u201d]", ["straight quotes"]),
        ('```toml\ntargets = ["8.0"]\n```', ["Markdown fences"]),
        ('targets = ["8.0"', ["not valid TOML", "closed"]),
    ],
)
def test_a_bad_matrix_fails_by_name(sample, compiles, toml, parts):
    assert_mentions(sample.write({"arch_matrix.toml": toml}).error(), *parts)
    assert not compiles


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(" ", "\xa0").encode(),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "cr", "no-break spaces"],
)
def test_toml_as_people_save_it(sample, save):
    sample.write({"arch_matrix.toml": save('# für Blackwell\ntargets = [\n  8.0, "9.0a", 120,\n]\n')})
    sample.kernel(toml=save("# café\n[defines]\nN = 4\n"))
    project = read_project(sample.root)
    assert project.targets == MATRIX
    assert project.kernels[0].modules[0].defines == {"N": "4"}


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({"arch": "8.0"}, ["-C arch: unknown setting", "Did you mean 'archs'?"]),
        ({"targets": "8.0"}, ["Did you mean 'archs'?"]),
        ({"job": "2"}, ["Did you mean 'jobs'?"]),
        ({"ptxwheel.colour": "red"}, ["Choose from: archs"]),
        ({"archs": ""}, ["-C archs:", "empty"]),
        ({"jobs": "0"}, ["-C jobs:", "whole number"]),
        ({"max-size": "big"}, ["-C max-size:", "3 MB"]),
    ],
)
def test_a_bad_setting(sample, settings, parts):
    assert_mentions(sample.error(**settings), *parts)


def test_a_bad_variable_is_named(sample, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_ARCHS", "8.0;hoper")
    assert_mentions(sample.error(), "PTXWHEEL_ARCHS: 'hoper'")


def test_settings_of_other_tools_pass_through(sample):
    others = {"--build-option": ["-q"], "editable_mode": "compat", "cmake.args": "-DX"}
    assert read_project(sample.root, {"jobs": ["1", "3"], **others}).settings.for_setuptools == others


@pytest.mark.parametrize(
    ("text", "size"), [(1500, 1500), ("3 MB", 3_000_000), ("1.5kb", 1500), ("2 MiB", 2 << 20)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("ours", "parts"),
    [
        ("", ["pyproject.toml: tool.ptxwheel.package: missing"]),
        ('package = "my-pkg"', ["'my-pkg' cannot be imported"]),
        ('pakage = "mypkg"', ["tool.ptxwheel.pakage: unknown key", "Did you mean 'package'?"]),
        ('package = "mypkg"\nmax_size = true', ["tool.ptxwheel.max-size", "not a size"]),
        ('package = "mypkg"\nkernels = "cuda"', ["no kernels in cuda/"]),
        ('package = "mypkg"\nkernels = "../cuda"', ["outside the project"]),
    ],
)
def test_a_bad_tool_table(sample, ours, parts):
    sample.write({"pyproject.toml": PYPROJECT.replace('package = "mypkg"', ours)})
    assert_mentions(sample.error(), *parts)


def test_a_source_outside_any_kernel_folder(sample):
    assert_mentions(sample.write({"kernels/lost.cu": SAXPY}).error(), "move it to kernels/lost/lost.cu")


def test_header_folders_and_hidden_files_are_no_kernels(sample):
    sample.write({"kernels/common/a.cuh": "", "kernels/.old/k.cu": "junk", "kernels/k/._k.cu": b"\0\5"})
    assert [(k.name, [m.name for m in k.modules]) for k in read_project(sample.root).kernels] == [
        ("k", ["k"])
    ]
