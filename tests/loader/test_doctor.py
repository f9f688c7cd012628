"""`ptxwheel doctor`, with no GPU and on the fake driver."""

import contextlib
import io
import json
import random
import re
import struct

import pytest

from ptxwheel.cli import main
from tests.support import toys
from tests.support.fake_driver import FakeDriver, inside
from tests.support.loading import command, load

VALUE = 0x12345678


def doctor_in_child(*words, kernels_run=True):
    def store_the_value(launch):
        """The fake runs no code, so do what the test kernel would."""
        assert struct.pack("<I", VALUE) in launch.image or b"%d" % VALUE in launch.image
        inside.memory(*launch.unpack("Q"), 1, "uint32")[0] = VALUE

    random.randrange = lambda *_: VALUE
    inside.watch_launches(store_the_value if kernels_run else None)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["doctor", *words]), output.getvalue()


def doctor(tmp_path, kernels_run=True, **settings):
    status, output = FakeDriver(tmp_path, **settings).run(doctor_in_child, "--json", kernels_run=kernels_run)
    return status, json.loads(output)


def problems(data):
    return "\n".join("{severity}: {message} {remedy}".format(**each) for each in data["problems"])


def toy_on(device):
    return next(each for each in device["kernels"] if each["kernel"] == "toy")


def test_with_no_gpu_it_says_so_and_still_tries_the_assemblers(tmp_path):
    status, data = doctor(tmp_path, devices=[])
    assert (status, data["ok"]) == (1, False)
    assert "No GPU can be used" in problems(data) and "--arch" in problems(data)
    first_of_each = {each["name"]: each["usable"] for each in reversed(data["devices"][0]["assemblers"])}
    assert first_of_each == {"culink": False, "nvjitlink": True, "ptxas": True, "driver": False}


def test_it_checks_a_named_architecture_and_leaves_nothing_behind(capsys, cache):
    result = command(capsys, "doctor", "--arch", "9.0", "--json")
    assert (result.status, problems(result.data)) == (0, "")
    toy = toy_on(result.data["devices"][-1])
    assert (toy["target"], toy["modules_by_assembler"]) == ("9.0a", {"nvjitlink": 2, "ptxas": 1})
    assert result.data["cache"]["writable"] and result.data["cache"]["lockable"]
    assert list(cache.iterdir()) == []


def test_each_gpu_gets_a_target_and_a_test_launch(tmp_path):
    status, data = doctor(tmp_path, devices=["8.6", "9.0"])
    assert (status, problems(data), data["driver"]) == (0, "", "13.0")
    assert [toy_on(device)["target"] for device in data["devices"]] == ["8.0", "9.0a"]
    launches = {(each["name"], each["launch"]) for each in data["devices"][1]["assemblers"]}
    assert launches >= {(name, "passed") for name in ("culink", "nvjitlink", "ptxas", "driver")}


def test_the_text_groups_equal_gpus(tmp_path):
    status, text = FakeDriver(tmp_path, devices=["9.0", "9.0"]).run(doctor_in_child)
    assert status == 0 and text.endswith("No problems.\n")
    assert (
        "GPU 1: Fake sm_90" in text and text.count("culink (CUDA 13.0): usable; the test launch passed") == 1
    )


def test_a_launch_that_gives_a_wrong_value_is_an_error(tmp_path):
    status, data = doctor(tmp_path, kernels_run=False)
    assert status == 1 and "error: The test launch on GPU 0 failed: the test kernel wrote 0" in problems(data)


def test_it_says_when_modules_go_to_the_driver(tmp_path, no_ptxas):
    status, data = doctor(tmp_path, devices=["9.0"])
    assert (status, toy_on(data["devices"][0])["modules_by_assembler"]) == (0, {"culink": 2, "driver": 1})
    assert re.search(r"warning: toy on sm_90: .*full speed.*nvidia-cuda-nvcc-cu12", problems(data))


def test_a_disabled_jit_with_nothing_else_is_an_error(tmp_path, no_ptxas, no_nvjitlink):
    status, data = doctor(tmp_path, jit_disabled=True)
    assert status == 1
    assert re.search(r"error: toy on sm_80: no assembler.*Unset CUDA_DISABLE_PTX_JIT", problems(data))


@pytest.mark.parametrize(
    ("name", "value", "status", "message"),
    [
        ("PTXWHEEL_ASSEMBLER", "gcc", 1, "error: PTXWHEEL_ASSEMBLER: 'gcc'"),
        ("PTXWHEEL_ASSEMBLER", "nvjitlink", 0, "warning: toy on sm_90: linking slows"),
        ("PTXWHEEL_TARGET", "10.0", 1, "error: toy on sm_90: PTXWHEEL_TARGET=10.0 does not run"),
        ("PTXWHEEL_TARGET", "fast", 1, "error: PTXWHEEL_TARGET"),
        ("PTXWHEEL_CACHE_SIZE", "big", 0, "warning: PTXWHEEL_CACHE_SIZE is ignored"),
        ("PTXWHEEL_CACHE_DIR", "/dev/null/cache", 0, "warning: The cache cannot be written"),
        ("PTXWHEEL_CACHE_PATH", "/dev/null/layer", 0, "warning: The cache at /dev/null/layer"),
    ],
)
def test_a_harmful_setting_is_named(capsys, monkeypatch, name, value, status, message):
    monkeypatch.setenv(name, value)
    result = command(capsys, "doctor", "--arch", "9.0", "--json")
    assert (result.status, result.data["environment"][name]) == (status, value)
    assert message in problems(result.data)


def test_a_cache_that_others_can_write_is_named(capsys, cache):
    load()
    next(cache.iterdir()).chmod(0o777)
    assert "other users can write" in command(capsys, "doctor", "--arch", "8.0").output


def test_a_damaged_bundle_is_named_and_the_rest_is_still_checked(capsys, site):
    toys.install(site).write_bytes(b"oops")
    result = command(capsys, "doctor", "--arch", "8.0")
    assert (
        result.status == 1 and "toy.ptxb is damaged" in result.output and "nvjitlink (CUDA" in result.output
    )


@pytest.mark.gpu
def test_the_test_launch_passes_on_a_gpu(capsys):
    trials = command(capsys, "doctor", "--json").data["devices"][0]["assemblers"]
    assert {each["launch"] for each in trials} - {None} == {"passed"}
