"""The shipped PTX assembles with the oldest ptxas that the docs promise.

    pip install --no-deps --target old/12.0 "nvidia-cuda-nvcc-cu12==12.0.*"
    export PTXWHEEL_TEST_PTXAS_12_0=$PWD/old/12.0/nvidia/cuda_nvcc/bin/ptxas

and the same for 12.8.
"""

import os
import subprocess

import pytest

from ptxwheel import load_kernel
from ptxwheel.assemblers.ptxas import Ptxas
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.targets import parse_target
from tests.support.cubins import architecture

PROMISED = {
    **dict.fromkeys(["5.0", "6.0", "6.1", "7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "9.0a"], (12, 0)),
    **dict.fromkeys(["10.0", "12.0"], (12, 8)),
}


def oldest_ptxas(target):
    variable = "PTXWHEEL_TEST_PTXAS_{}_{}".format(*PROMISED[target])
    if not (path := os.environ.get(variable)):
        pytest.skip(f"{variable} names no ptxas")
    assert Ptxas(path).cuda() == PROMISED[target]
    return path


def test_the_bundle_claims_no_more_than_is_promised():
    bundle = find_bundle("fattn")
    assert list(map(str, bundle.ptx_targets)) == list(PROMISED)
    assert [target for target, cuda in PROMISED.items() if bundle.oldest_cuda(target) > cuda] == []


@pytest.mark.parametrize("target", PROMISED)
def test_every_module_passes_the_quick_check(tmp_path, target):
    command = [oldest_ptxas(target), f"-arch={parse_target(target).compute}", "module.ptx"]
    bundle = find_bundle("fattn")
    for name in bundle.modules(target):
        (tmp_path / "module.ptx").write_text(bundle.ptx(target, name))
        check = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert check.returncode == 0, f"{name}: {check.stderr}"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("5.0", "simt_64"),
        ("7.5", "decode_f16_64"),
        ("8.0", "prefill_bf16_64"),
        ("9.0a", "wgmma_bf16_128"),
        ("10.0", "decode_bf16_64"),
        ("12.0", "decode_f16_64"),
    ],
)
def test_one_module_of_each_family_loads(monkeypatch, target, name):
    monkeypatch.setenv("PTXWHEEL_PTXAS", oldest_ptxas(target))
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "ptxas")
    kernel = load_kernel("fattn", arch=target)
    assert kernel.target == target
    assert architecture(kernel.module(name).cubin) == 10 * kernel.arch.major + kernel.arch.minor
