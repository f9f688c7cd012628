"""The machine code that the loader makes of the attention kernels."""

import numpy as np
import pytest

from ptxwheel import load_kernel
from tests.support.cubins import architecture, hopper_code
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.loading import BINDINGS_MAJOR, command, warnings_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("gpu", "target"),
    [
        *((each, each) for each in ("5.0", "6.0", "6.1", "7.0", "7.5", "8.0", "8.6", "8.9", "10.0", "12.0")),
        *{"5.2": "5.0", "8.7": "8.6", "9.0": "9.0a", "10.3": "10.0", "11.0": "10.0", "12.1": "12.0"}.items(),
    ],
)
def test_the_compatibility_table(gpu, target):
    kernel = load_kernel("fattn", arch=gpu)
    assert kernel.target == target
    if gpu == "11.0" if BINDINGS_MAJOR == 12 else kernel.arch.capability < (7, 5):
        pytest.skip(f"CUDA {BINDINGS_MAJOR} cannot assemble for {gpu}")
    assert architecture(kernel.module("merge").cubin) == int(gpu.replace(".", ""))


@pytest.mark.parametrize("head", [64, 128, 192, 256, 512])
def test_wgmma_modules_have_no_spills_and_no_serialised_products(caplog, head):
    code = hopper_code(load_kernel("fattn", arch="9.0").module(f"wgmma_bf16_{head}").cubin)
    assert code.setmaxnreg > 0
    assert code.local_accesses == 0
    assert not code.is_serialised
    assert warnings_in(caplog) == []  # ptxas reports serialisation too, and the loader passes that on


def test_a_linker_would_fail_those_checks(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "nvjitlink")
    code = hopper_code(load_kernel("fattn", arch="9.0").module("wgmma_bf16_256").cubin)
    assert code.setmaxnreg == 0
    assert code.local_accesses > 0
    assert code.is_serialised


def test_the_command_warms_attention_in_its_users_terms(capsys):
    words = (
        "warm fattn --arch 7.5 --set dtype=float16 --set head_size=64 --set window=128,0 --set softcap=30.0"
    )
    assert command(capsys, *words.split()).status == 0
    kernel = load_kernel("fattn", arch="7.5")
    modules = kernel.warm(dtype="float16", head_size=64, window=(128, 0), softcap=30.0).wait()
    assert {module.origin for module in modules} == {"cache"}
    assert kernel.is_cached("merge") and not kernel.is_cached("prefill_f16_64")  # that has no softcap


@on_fake_driver(devices=["9.0"])
def test_after_a_background_warm_attention_loads_nothing():
    fattn = load_kernel("fattn")
    fattn.warm(dtype="float16", head_size=64, causal=True, background=True).wait()
    inside.forget_calls()
    seen = inside.watch_launches()
    for queries, keys in [(1024, 1024), (1, 8192), (40, 300)]:
        q, k, v = (inside.InterfaceArray(np.zeros((1, n, 4, 64), np.float16)) for n in (queries, keys, keys))
        fattn(q, k, v, causal=True)
    assert len({launch.image for launch in seen}) >= 3  # prefill, decode and the merge of its splits
    assert inside.calls("cuLinkCreate", "cuModuleLoadDataEx") == []
