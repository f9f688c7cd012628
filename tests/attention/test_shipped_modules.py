"""Every module that ships runs, and the assembler finds it sound."""

import numpy as np
import pytest

from ptxwheel import load_kernel
from tests.support.attention_inputs import ints, qkv
from tests.support.machines import MATRIX
from tests.support.on_cpu import cpu_attention, record_modules
from tests.support.quantised_caches import check_quantised, quantised
from tests.support.reference import BFLOAT16, FLOAT16, check
from tests.support.shipped import modules_that_begin_at

pytestmark = pytest.mark.slow


def shipped(monkeypatch, target):
    monkeypatch.setenv("PTXWHEEL_TARGET", target)
    return load_kernel("fattn", arch=target)


@pytest.mark.parametrize("target", MATRIX)
def test_every_module_gives_right_results(monkeypatch, target):
    fattn = cpu_attention(monkeypatch, target, multiprocessors=3)
    loaded = record_modules(monkeypatch, fattn)
    # Targets share most of their PTX, and the backward pass has a test of its own.
    names = [name for name in modules_that_begin_at(target) if not name.startswith("backward")]
    for name in names:
        sizes = fattn.info(name).exports
        if "tile_keys" in sizes:
            fattn.override(module=name)
            dtype = FLOAT16 if "_f16_" in name else BFLOAT16
            size = sizes.get("qk_size", sizes["v_size"])
            q, k, v = qkv(1, 5, 9, 1, 1, size, sizes["v_size"], dtype)
            if name.startswith("quantised"):
                *caches, options = quantised(k, v, ("q4_0", "fp8"))
                fattn.append(*caches, k, v, ints(0), **options)
                check_quantised(fattn, q, *caches, num_splits=1, **options)
            else:
                check(fattn, q, k, v, num_splits=1, dropout=0.25 * name.startswith("dropout"), seed=1)
    fattn.override()
    q, k, v = qkv(1, 1, 300)
    assert fattn.append(k, v, k[:, :1].copy(), v[:, :1].copy(), ints(299))[1] == 300
    assert np.array_equal(k[:, 0], k[:, 299])
    out, lse = check(fattn, q, k, v, mask=np.arange(300) % 3 > 0, prepared=True, num_splits=3)
    assert np.array_equal(fattn.merge([out, out], [lse, lse])[0], out)
    assert {name for name, *_ in loaded} >= set(names)


@pytest.mark.parametrize("target", MATRIX)
def test_no_module_spills(monkeypatch, target):
    fattn = shipped(monkeypatch, target)
    if not all(fattn.info(name).measured_on for name in fattn.modules):
        pytest.skip("the kernels were built without the spill report: ./run-tests --all")
    spills = {
        name: each.spill_bytes for name in fattn.modules for each in fattn.info(name).functions.values()
    }
    assert spills == dict.fromkeys(fattn.modules, 0)
