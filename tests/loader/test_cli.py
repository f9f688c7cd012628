"""`ptxwheel inspect`, `warm` and `cache`, and what all subcommands share."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

import ptxwheel
from ptxwheel.bundle.manifest import SourceParameter
from tests.support import toys
from tests.support.fake_driver import FakeDriver
from tests.support.loading import command, files_in, load

PTXWHEEL = [sys.executable, "-m", "ptxwheel"]


@pytest.mark.parametrize(
    "words", ["", "doctor", "inspect", "warm", "cache", "cache info", "cache prune", "cache clear"]
)
def test_help_mentions_json(capsys, words):
    result = command(capsys, *words.split(), "--help")
    assert result.status == 0 and "--json" in result.output


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("inspect tyo", 1, "No installed package has a kernel 'tyo'"),
        ("inspect absent.whl", 1, "Cannot read the wheel absent.whl"),
        ("inspect toy --target 8.6", 1, "7.5, 8.0, 9.0a, 10.0"),
        ("inspect toy --target fast", 2, "--target: 'fast'"),
        ("inspect toy --ptx stor", 2, "Choose from: 'store', 'other'"),
        ("inspect toy --set VALUE=1", 2, "--set goes with --ptx"),
        ("warm toy --arch 7.0", 1, "No shipped target runs on"),
        ("warm toy --arch H100", 2, "--arch: 'H100'"),
        ("warm toy stor --arch 8.0", 2, "Choose from: 'store', 'other'"),
        ("warm toy --arch 8.0 --set VALUE", 2, "NAME=VALUE"),
        ("warm toy --arch 8.0 --set VALUE=big", 2, "takes an int"),
        ("warm toy --arch 8.0 --set VALVE=1", 2, "Their constants: VALUE"),
        ("warm toy --arch 8.0 --device 0", 2, "not both"),
        ("cache prune --max-size lots", 2, "not a size"),
        ("cache prune --unused-days -1", 2, "0 or more"),
    ],
)
def test_a_mistake_gets_a_message_and_a_status(capsys, cache, words, status, message):
    result = command(capsys, *words.split())
    assert (result.status, result.output) == (status, "")
    assert message in result.errors
    assert not cache.exists()


@pytest.mark.parametrize("words", ["--json inspect tyo", "inspect tyo --json"])
def test_an_error_is_json_too(capsys, words):
    assert command(capsys, *words.split()).data["error"]["type"] == "KernelNotFoundError"


def test_a_reader_that_leaves_early_gets_no_traceback():
    read, write = os.pipe()
    os.close(read)
    child = subprocess.run([*PTXWHEEL, "inspect", "toy"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert child.stderr == b""


def test_inspect_gives_targets_modules_and_the_oldest_driver(capsys):
    (kernel,) = command(capsys, "inspect", "toy", "--json").data["kernels"]
    drivers = {each["target"]: each["oldest_driver"]["branch"] for each in kernel["targets"]}
    assert drivers == {"7.5": 525, "8.0": 525, "9.0a": 525, "10.0": 570}
    hopper = kernel["targets"][2]["modules"][2]
    assert (hopper["name"], hopper["whole_program"], hopper["ptx_version"]) == ("hopper", True, "8.0")
    assert hopper["ptx_bytes"] == len(ptxwheel.load_kernel("toy", arch="9.0").ptx("hopper"))
    figures = {"name": "put", "registers": 8, "spill_bytes": 0, "shared_bytes": 0}
    assert figures.items() <= hopper["functions"][0].items()


def test_inspect_shows_source_signatures(capsys, site):
    info, *rest = toys.MODULES[1]
    declared = info.functions["put"]._replace(source_parameters=(SourceParameter("out", "int*", "int32"),))
    toys.install(site, [(info._replace(functions={"put": declared}), *rest)], "8.0")
    assert "put(int* out)" in command(capsys, "inspect", "toy").output
    (target,) = command(capsys, "inspect", "toy", "--json").data["kernels"][0]["targets"]
    assert target["modules"][0]["functions"][0]["parameters"] == [
        {"name": "out", "type": "int*", "element": "int32", "fields": []}
    ]


def test_inspect_for_people(capsys):
    assert "570 (CUDA 12.8)" in command(capsys, "inspect", "--package", "toys").output
    listing = command(capsys, "inspect", "toy", "--target", "9.0a").output
    assert "whole-program" in listing and "VALUE=7" in listing and "spill bytes" in listing


def test_inspect_invents_no_figure_that_the_build_did_not_measure(capsys, site):
    info, *rest = toys.MODULES[1]
    unmeasured = info.functions["put"]._replace(registers=None, spill_bytes=None, shared_bytes=None)
    toys.install(site, [(info._replace(functions={"put": unmeasured}), *rest)], "8.0")
    assert command(capsys, "inspect", "toy").output.count("not measured") == 3
    (target,) = command(capsys, "inspect", "toy", "--json").data["kernels"][0]["targets"]
    assert target["modules"][0]["functions"][0]["spill_bytes"] is None


def test_inspect_dumps_ptx(capsys):
    dumped = command(
        capsys, "inspect", "toy", "--ptx", "store", "--target", "8.0", "--set", "VALUE=-3"
    ).output
    assert dumped == ptxwheel.load_kernel("toy", arch="8.0").ptx("store", VALUE=-3)
    assert command(capsys, "inspect", "toy", "--ptx", "hopper", "--json").data["target"] == "9.0a"


def test_inspect_reads_a_wheel_that_is_not_installed(capsys, tmp_path):
    wheel = tmp_path / "toys-2.0-py3-none-any.whl"
    zipfile.ZipFile(wheel, "w").close()
    assert "has no kernel" in command(capsys, "inspect", wheel).errors
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("toys/_ptx/toy.ptxb", toys.bundle_bytes(release="2.0", targets="8.6"))
    (kernel,) = command(capsys, "inspect", wheel, "--json").data["kernels"]
    assert (kernel["release"], [each["target"] for each in kernel["targets"]]) == ("2.0", ["8.6"])


def test_warm_fills_the_cache_with_no_gpu(capsys):
    first = command(capsys, "warm", "toy", "--arch", "8.6", "9.0")
    assert first.status == 0 and "5 modules assembled, 0 already cached" in first.output
    assert f"[{'#' * 30}] 5/5" in first.errors
    assert load("hopper", "9.0").origin == load("store", "8.6").origin == "cache"
    second = command(capsys, "warm", "toy", "--arch", "8.6;9.0", "--quiet", "--json")
    assert ([each["origin"] for each in second.data["modules"]], second.errors) == (["cache"] * 5, "")


def test_warm_takes_each_value_of_a_setting_for_all_targets(capsys, site):
    toys.install(site, targets="8.0 9.0 9.0a")
    words = "warm toy store --arch all --set VALUE=1 --set VALUE=2 --json"
    warmed = [(each["target"], each["constants"]) for each in command(capsys, *words.split()).data["modules"]]
    assert warmed == [(target, {"VALUE": value}) for target in ("8.0", "9.0a") for value in (1, 2)]


def test_warm_fails_if_nothing_stays_in_the_cache(capsys, cache):
    cache.touch()
    result = command(capsys, "warm", "toy", "--arch", "8.0")
    assert result.status == 1 and "2 modules did not stay in the cache" in result.output


def test_warm_goes_on_past_a_module_that_fails(capsys, no_ptxas):
    result = command(capsys, "warm", "toy", "--arch", "9.0", "--json")
    assert (result.status, [each["cached"] for each in result.data["modules"]]) == (1, [True, True, False])
    assert "PTXWHEEL_PTXAS" in result.data["modules"][2]["error"]


def test_warm_takes_each_kind_of_gpu_once(tmp_path):
    fake = FakeDriver(tmp_path, devices=["8.6", "8.6", "9.0"])
    child = subprocess.run(
        [*PTXWHEEL, "warm", "toy", "other", "--json"], env=fake.environ(), capture_output=True
    )
    assert [each["arch"] for each in json.loads(child.stdout)["modules"]] == ["8.6", "9.0"]
    fake.devices = []
    child = subprocess.run([*PTXWHEEL, "warm", "toy"], env=fake.environ(), capture_output=True, text=True)
    assert child.returncode == 1 and "ptxwheel warm toy --arch 9.0" in child.stderr


def test_cache_info_counts_and_creates_nothing(capsys, cache):
    assert command(capsys, "cache", "info", "--json").data["entries"] == 0
    assert not cache.exists()
    load(), load("other")
    data = command(capsys, "cache", "--json").data
    assert (data["root"], data["entries"]) == (str(cache), 2)
    assert data["bytes"] == sum(path.stat().st_size for path in files_in(cache))
    assert "2 entries" in command(capsys, "cache", "info").output


def test_cache_prune_by_age_and_size(capsys, cache):
    load(), load("other")
    old, recent = files_in(cache)
    os.utime(old, (0, 0))
    assert command(capsys, "cache", "prune", "--json").data["removed_files"] == 0
    assert command(capsys, "cache", "prune", "--unused-days", "30").status == 0
    assert files_in(cache) == [recent]
    assert "Removed 1 file" in command(capsys, "cache", "prune", "--max-size", "1K").output


def test_cache_prune_removes_nothing_under_a_misspelt_limit(capsys, cache, monkeypatch):
    load()
    monkeypatch.setenv("PTXWHEEL_CACHE_SIZE", "20 gigs")
    result = command(capsys, "cache", "prune", "--max-size", "0")
    assert result.status == 1 and "PTXWHEEL_CACHE_SIZE" in result.errors and files_in(cache)


def test_cache_clear_leaves_layers_alone(capsys, tmp_path, cache, monkeypatch):
    load()
    monkeypatch.setenv("PTXWHEEL_CACHE_PATH", str(cache.rename(tmp_path / "layer")))
    load("other")
    assert command(capsys, "cache", "clear", "--json").data["removed_files"] == 1
    assert (list(cache.iterdir()), load().origin) == ([], "cache")


@pytest.mark.parametrize("action", ["info", "prune", "clear"])
@pytest.mark.parametrize("depth", [0, 1], ids=["root", "release"])
def test_cache_commands_report_what_they_cannot_read(capsys, cache, monkeypatch, action, depth):
    load()
    locked, scandir = [cache, *cache.iterdir()][depth], os.scandir

    def refuse(path):
        if path == locked:
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        result = command(capsys, "cache", action)
    assert result.status == 1 and f"Permission denied: '{locked}'" in result.output


@pytest.mark.parametrize(
    "words",
    [
        "toy other --arch 8.0 sm_86",
        "--arch 8.0 sm_86 toy other",
        "toy --arch 8.0 sm_86 other",
        "--arch 8.0 toy --arch 86 other",
    ],
)
def test_warm_takes_its_kernel_before_or_after_the_architectures(capsys, words):
    modules = command(capsys, "--json", "warm", *words.split()).data["modules"]
    assert [(each["arch"], each["module"]) for each in modules] == [("8.0", "other"), ("8.6", "other")]


@pytest.mark.parametrize(
    ("words", "message"), [("--arch 8.0", "needs the name"), ("--arch 8.0 9.x toy", "--arch")]
)
def test_warm_tells_a_misspelt_architecture_from_a_kernel(capsys, words, message):
    result = command(capsys, "warm", *words.split())
    assert result.status == 2 and message in result.errors
