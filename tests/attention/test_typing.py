"""An editor or a type checker knows attention's methods and their keywords."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ptxwheel
from ptxwheel.fattn import FlashAttention
from ptxwheel.fattn.keywords import BackwardOptions, WarmOptions
from ptxwheel.fattn.warm import Workload

PROGRAM = """\
from ptxwheel import load_kernel
fattn = load_kernel("fattn")
reveal_type(fattn)
fattn.warm(dtype="bfloat16", head_size=[64, 128], causal=True, background=True).wait()
fattn.backward(0, 0, 0, 0, 0, 0, causal=True, mask=fattn.prepare_mask(0))
fattn.prepare_masks(0)
fattn(0, 0, 0, casual=True)
fattn.backward(0, 0, 0, 0, 0, 0, casual=True)
fattn.warm(head_dim=64)
"""


@pytest.mark.slow
def test_mypy_knows_the_class_and_rejects_misspellings(tmp_path, monkeypatch):
    pytest.importorskip("mypy")
    monkeypatch.setenv("MYPYPATH", str(Path(ptxwheel.__file__).parents[1]))
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'Revealed type is "ptxwheel.fattn.interface.FlashAttention"' in report
    errors = [line for line in report.splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["6", "7", "8", "9"], report
    assert 'has no attribute "prepare_masks"' in errors[0]


def test_the_declared_keywords_are_those_that_the_methods_take():
    assert set(WarmOptions.__annotations__) == set(Workload._fields)
    forward = set(inspect.signature(FlashAttention.__call__).parameters)
    own = set(inspect.signature(FlashAttention.backward).parameters)
    inference_only = {"block_table", "kv_batch_index", "kv_format", "k_scale", "v_scale"}
    assert set(BackwardOptions.__annotations__) == forward - own - inference_only
