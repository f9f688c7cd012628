"""arch_matrix.toml, [tool.ptxwheel] and -C settings."""

import tomllib

import pytest

from ptxwheel.cache.settings import Settings
from ptxwheel.targets import VULKAN, parse_targets
from ptxwheel_build.config.project import DEFAULT_TARGETS, read_matrix, read_project
from tests.support.projects import CHECKOUT, PYPROJECT, SAXPY, assert_mentions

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
    assert read_project(sample.root).targets == DEFAULT_TARGETS
    assert read_matrix(CHECKOUT / "arch_matrix.toml") == (VULKAN, *DEFAULT_TARGETS)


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
        ("targets = [9.0a]", ["arch_matrix.toml is not valid TOML", "line 1", "quotes"]),
        ("targets = [\u201c8.0\u201d]", ["straight quotes"]),
        ('```toml\ntargets = ["8.0"]\n```', ["not valid TOML", "line 1"]),
        ('targets\xa0= ["8.0"]', ["line 1, column 8", "plain spaces"]),
        ('targets = ["8.0"', ["not valid TOML", "Unclosed array"]),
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
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "cr"],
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
        ({"archs:8.0": ""}, ["Did you mean 'archs'?"]),
        ({"build_jobs": "2"}, ["Did you mean 'jobs'?"]),
        ({"build-cache": "off"}, ["-C build-cache:", "not a folder"]),
        ({"max-size": "2.5"}, ["-C max-size:", "whole bytes"]),
        ({"spill-report": "maybe"}, ["-C spill-report:", "on, 1"]),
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
    ("text", "size"),
    [(1500, 1500), ("500MB", 500_000_000), ("1.5kb", 1500), ("2 MiB", 2 << 20), ("2G", 2 << 30)],
)
def test_a_size_means_the_same_for_the_wheel_and_the_cache(sample, monkeypatch, text, size):
    monkeypatch.setenv("PTXWHEEL_CACHE_SIZE", str(text))
    sample.write({"pyproject.toml": f"{PYPROJECT}max-size = {text!r}"})
    assert read_project(sample.root).max_size == Settings.from_environment().size_limit == size


@pytest.mark.parametrize(
    ("name", "right"),
    [
        *(
            (f"kernels/k/{n}", "kernels/k/kernel.toml")
            for n in ("Kernel.toml", "kernel.toml.txt", "kernels.toml")
        ),
        ("kernels/only_ptx/kernel.TOML", "kernels/only_ptx/kernel.toml"),
        *((n, "kernels/saxpy/kernel.toml") for n in ("kernel.toml", "kernels/kernel.toml")),
        *(
            (n, "to arch_matrix.toml")
            for n in ("arch-matrix.toml", "ArchMatrix.toml", "kernels/arch_matrix.toml")
        ),
    ],
)
def test_a_file_with_nearly_the_right_name_or_place(sample, name, right):
    assert_mentions(sample.write({"arch_matrix.toml": None, name: ""}).error(), name, right)


def test_other_files_and_spare_copies_are_left_alone(sample):
    others = ["arch-matrix.toml", "kernels.toml", "kernels/k/build.toml", "kernels/k/kernel.toml.bak"]
    assert read_project(sample.write(dict.fromkeys(others, "?")).root).targets == parse_targets("8.0")


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (PYPROJECT.replace("\n", "\r").encode(), "CRLF"),
        (PYPROJECT.replace(" = ", "\xa0= ").encode(), "plain spaces"),
        (PYPROJECT.encode("utf-8-sig"), "byte-order mark"),
        (PYPROJECT.encode("utf-16"), "UTF-8"),
        (f"# café\n{PYPROJECT}".encode("cp1252"), "UTF-8"),
        (f"{PYPROJECT}[tool.ptxwheel-build]\nmax-size = 1".encode(), "[tool.ptxwheel]"),
        (f"{PYPROJECT}[ptxwheel]\nmax-size = 1".encode(), "[tool.ptxwheel]"),
    ],
    ids=["cr", "no-break space", "bom", "utf-16", "cp1252", "misspelt table", "no tool"],
)
def test_a_pyproject_that_is_nearly_right_gets_a_message(sample, data, remedy):
    with pytest.raises(SystemExit) as caught:
        sample.write({"pyproject.toml": data}).hook("build_wheel")
    assert_mentions(str(caught.value), "pyproject.toml", remedy)


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("ARCH", "ARCHS"),
        ("TARGETS", "ARCHS"),
        ("BUILD_ARCHS", "ARCHS"),
        ("JOBS", "BUILD_JOBS"),
        ("MAXSIZE", "MAX_SIZE"),
    ],
)
def test_a_misspelt_variable(sample, monkeypatch, name, right):
    monkeypatch.setenv(f"PTXWHEEL_{name}", "90")
    assert_mentions(sample.error(), f"PTXWHEEL_{name}: unknown", f"Set PTXWHEEL_{right}")


def test_the_loaders_variables_are_no_mistakes(sample, monkeypatch):
    monkeypatch.delenv("PTXWHEEL_BUILD_CACHE")
    for name in (
        "TARGET",
        "CPU_ARCH",
        "CPU_THREADS",
        "CACHE_DIR",
        "CACHE_PATH",
        "CACHE_SIZE",
        "PTXAS",
        "TUNING",
    ):
        monkeypatch.setenv(f"PTXWHEEL_{name}", "90")
    assert read_project(sample.root).targets == parse_targets("8.0")


def test_two_spellings_of_archs_add_up(sample):
    assert read_project(sample.root, {"archs": "8.0", "tool.ptxwheel.archs": "9.0a 12.0"}).targets == MATRIX


@pytest.mark.parametrize(
    ("ours", "parts"),
    [
        ("", ["pyproject.toml: tool.ptxwheel.package: missing"]),
        ('package = "my-pkg"', ["'my-pkg' cannot be imported"]),
        ('pakage = "mypkg"', ["tool.ptxwheel.pakage: unknown key", "Did you mean 'package'?"]),
        ('package = "mypkg"\nmax_size = true', ["tool.ptxwheel.max-size", "not a size"]),
        ('package = "mypkg"\nspill-report = "no"', ["tool.ptxwheel.spill-report", "true or false"]),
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
