"""The Vulkan benchmarks' own code. Nothing here judges a speed."""

import argparse

import numpy as np
import pytest

from benchmarks.vulkan import speed
from benchmarks.vulkan.cases import Case
from tests.support.on_vulkan import device_name


@pytest.mark.vulkan
@pytest.mark.parametrize(
    "case",
    [Case("", 1, 256, 4, 2, 64, kv_format="q4_0"), Case("", 20, 256, 1, 1, 64, window=100)],
    ids=["quantised", "masked"],
)
def test_the_check_passes_our_result_and_fails_one_that_lost_keys(case):
    ours = speed.Ours(device_name())
    ours.open()
    q, k, v = case.inputs()
    ours.prepare(case, q, k, v)
    ours.run()
    case.check(ours.result(), "ours")
    v[:, -32:] = 0
    ours.prepare(case, q, k, v)
    ours.run()
    with pytest.raises(RuntimeError, match="ours is wrong"):
        case.check(ours.result(), "ours")
    with pytest.raises(RuntimeError, match="nan"):
        case.check(np.full(q.shape, np.nan), "ours")


@pytest.mark.vulkan
def test_a_part_times_its_cases_in_other_processes(monkeypatch, capsys):
    monkeypatch.setattr(speed, "MASKED", (Case("small", 1, 512, 1, 1, 64, window=64),) * 2)
    (claim,) = speed.mask(argparse.Namespace(device=device_name(), ggml=None, rounds=1))
    assert "as fast as no mask" in claim and " ms, with no mask " in capsys.readouterr().out


@pytest.mark.parametrize("case", speed.MASKED, ids=str)
def test_the_window_hides_seven_eighths_of_the_tiles(case):
    tiles = case.visible().reshape(case.queries // 64, 64, case.keys // 64, 64).any((1, 3))
    assert tiles.mean() == 1 / 8
