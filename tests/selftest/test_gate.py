"""The tcgen05 kernel reaches a GPU only through `ptxwheel tune`. Here that is the fake driver's."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ptxwheel import load_kernel
from ptxwheel.cache import Settings
from ptxwheel.cli import tune as tune_command
from ptxwheel.fattn import table_files
from ptxwheel.selftest.trial import Trial, causal_bias
from tests.support import sabotage
from tests.support.fake_driver import FakeDriver

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL = {"dtype": "float16", "head_size": 64, "heads": 2, "kv_heads": 1, "causal": True, "batch": 0}
MODULE = "tcgen05_f16_64"


def call(*, override=None, shipped=None, other_ptx=False):
    """On the fake driver: the module that a right call ran on, and the warnings."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("ptxwheel").addHandler(handler)
    table_files.DEFAULTS = shipped or table_files.DEFAULTS
    fattn = load_kernel("fattn")
    if other_ptx:
        fattn.bundle.modules("10.0f").records[MODULE]["digest"] = "0" * 32
    fattn.override(**override or {})
    trial = Trial(fattn, "float16")
    trial.attend(*trial.tensors(150, 150, 64), causal_bias(150, 150), causal=True)
    return fattn.plans[-1].tile.module, " ".join(warnings)


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.tables = folder / "cache" / table_files.FOLDER
        for name in ("DEVICE", "CPU_ARCH", "TARGET", "TUNING", "ASSEMBLER"):
            monkeypatch.delenv(f"PTXWHEEL_{name}", raising=False)
        usual = Settings.from_environment()  # as a layer, for the CPU device's compiled core
        monkeypatch.setenv("PTXWHEEL_CACHE_PATH", os.pathsep.join(map(str, (usual.root, *usual.layers))))
        monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(folder / "cache"))
        monkeypatch.setenv(
            "PYTHONPATH", os.pathsep.join(map(str, (sabotage.install_for_tuning(folder), ROOT)))
        )

    def driver(self, arch="10.0", **settings):
        return FakeDriver(self.folder, devices=[arch], **settings)

    def tune(self, *words, fault="", prefill="128", **settings):
        """The exit status, each shape's verdict, and the text."""
        sets = [f"--set={name}={value}" for name, value in (MODEL | {"prefill": prefill}).items()]
        command = [sys.executable, "-m", "ptxwheel", "tune", "--json", "-q", *sets, *words]
        environment = self.driver(**settings).environ() | {"TCGEN05_FAULT": fault}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.stdout, done.stderr
        data = json.loads(done.stdout)
        verdicts = [" ".join(each["outcome"] for each in shape["addons"]) or None for shape in data["shapes"]]
        return done.returncode, verdicts, tune_command._render(data, 0)

    def assert_shut(self, reason="has not passed it", driver=None, **options):
        module, warnings = (driver or self.driver()).run(call, **options)
        assert module.startswith("prefill") and (reason in warnings if reason else not warnings)


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    """A cache in which the kernel has passed and won."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        machine = Machine(tmp_path_factory.mktemp("passed"), monkeypatch)
        status, verdicts, text = machine.tune(prefill="32,64,128")
    assert (status, verdicts) == (0, [None, "faster", "faster"]) and f"2.00x  {MODULE}" in text
    return machine.folder / "cache"


@pytest.fixture
def tuned(passed, tmp_path, monkeypatch):
    shutil.copytree(passed, tmp_path / "cache")
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def untuned(tuned):
    shutil.rmtree(tuned.tables)
    return tuned


def test_once_it_has_passed_and_won_later_processes_use_it(tuned):
    assert tuned.driver().run(call) == (MODULE, "")


def test_before_that_not_even_an_override_uses_it(untuned):
    untuned.assert_shut(None)
    untuned.assert_shut(override={"family": "tcgen05"})


@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        ("hang", "hung", "The process was stopped after 10 s."),
        ("crash", "crashed", "While checking causal, head size 64: The process ended with signal 9"),
        ("illegal access", "error", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("wrong polynomial", "wrong", "In the check of causal, head size 64: "),
        ("idle once warm", "wrong", "Its result differs from that of the usual kernels."),
    ],
)
def test_a_failure_is_reported_and_shuts_it_out_at_every_shape(tuned, fault, verdict, words):
    timeout = ["--timeout", "10"] * (fault == "hang")
    status, verdicts, text = tuned.tune(
        *timeout, "--set=scale=0.1", "--set=scale=0.2", fault=fault, prefill="64"
    )  # two models
    assert (status, verdicts) == (1, [verdict, None])
    assert words in text and "The usual kernels stay in use." in text
    tuned.assert_shut(override={"module": MODULE})


def test_a_slower_time_is_no_failure(untuned):
    status, verdicts, text = untuned.tune(fault="slow")
    assert (status, verdicts) == (0, ["slower"]) and f"no faster: {MODULE}, with 30.0 µs against 20.0" in text
    untuned.assert_shut(None)


def test_a_driver_that_is_too_old_for_it_changes_nothing_else(tuned, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "driver")
    tuned.assert_shut("cannot be loaded", tuned.driver(version="12.8"))
    status, verdicts, text = tuned.tune(version="12.8")
    assert (status, verdicts) == (0, ["unavailable"]) and "needs CUDA 12.9" in text


def test_a_table_copied_to_another_model_does_not_switch_it_on(tuned):
    (table,) = tuned.tables.glob("*.json")
    copy = table.with_name(table.name.replace("sm_100", "sm_103"))
    copy.touch(0o600)
    copy.write_text(table.read_text().replace("sm_100", "sm_103"))
    tuned.assert_shut(driver=tuned.driver("10.3"))


def test_nor_does_a_stale_one(tuned, monkeypatch):
    tuned.assert_shut(driver=tuned.driver(version="13.1"))
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "driver")  # other machine code, from the same PTX
    tuned.assert_shut()


def test_nor_does_one_for_other_ptx(tuned):
    tuned.assert_shut("is not used", other_ptx=True)


def test_nor_does_a_shipped_one(tuned):
    tuned.assert_shut(shipped=tuned.tables.rename(tuned.folder / "shipped"))


def test_nor_does_an_entry_written_by_hand(tuned):
    (table,) = tuned.tables.glob("*.json")
    table.write_text(table.read_text().replace('"seal"', '"note"'))
    tuned.assert_shut()
