"""Every backward module that ships runs, the assembler finds it sound, and Python packs its parameters."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from ptxwheel import cpu, load_kernel
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.launch import parameters
from ptxwheel.fattn.launch.backward import BackwardPass, backward_requests
from ptxwheel.fattn.launch.backward_parameters import GRADIENTS
from ptxwheel.fattn.planning.backward import ROWS_MODULE
from ptxwheel.ptx.signatures import block_size
from tests.support.attention_inputs import normal, qkv
from tests.support.fake_driver import find_ptxas
from tests.support.gradient_reference import assert_right_gradients
from tests.support.machines import MATRIX
from tests.support.on_cpu import cpu_attention, record_modules
from tests.support.projects import Sample
from tests.support.reference import BFLOAT16, FLOAT16, reference
from tests.support.shipped import KERNELS, bundle, exports

pytestmark = pytest.mark.slow


def main_modules(target):
    return {name: sizes for name, sizes in exports(target).items() if "item_keys" in sizes}


@pytest.mark.parametrize("target", MATRIX)
def test_every_module_is_right_and_has_no_bank_conflict(monkeypatch, target):
    fattn = cpu_attention(monkeypatch, target, multiprocessors=1)
    loaded = record_modules(monkeypatch, fattn)
    for name, sizes in main_modules(target).items():
        alone = BackwardPass(fattn, {name: sizes, ROWS_MODULE: exports(target)[ROWS_MODULE]})
        heads = sizes.get("qk_size", 136), sizes.get("v_size", 64)
        dtype = FLOAT16 if "_f16_" in name else BFLOAT16
        q, k, v = qkv(1, 2 * sizes["tile_rows"] + 3, sizes["item_keys"] - 3, 1, 1, *heads, dtype)
        out, lse = reference(q, k, v)
        d_out = normal(*out.shape, dtype=dtype)
        given = {"d_out": d_out, "q": q, "k": k, "v": v, "out": out.astype(dtype), "lse": np.float32(lse)}
        with cpu.counting() as counts, fattn.scope_for(q, "q") as scope:
            gradients = alone.run(scope, given, options={}, deterministic=False, return_d_sinks=False)
        assert_right_gradients(gradients, d_out, q, k, v)
        assert not counts.bank_conflicts, counts.bank_conflicts_by_line
    assert {name for name, *_ in loaded} == {name for name in fattn.modules if "backward" in name}


@pytest.mark.parametrize("target", MATRIX)
def test_each_target_has_tiles_for_the_least_shared_memory_that_it_may_meet(target):
    capability = tuple(map(int, re.findall(r"\d+", target)))
    least = 1024 * (99 if capability >= (8, 0) else 64 if capability >= (7, 5) else 48)
    fitting = [
        sizes.get("qk_size", 256)
        for sizes in main_modules(target).values()
        if sizes["fixed_bytes"] + sizes.get("min_stages", 0) * sizes.get("stage_bytes", 0) <= least
        and sizes.get("takes_mask", True)
    ]
    assert set(fitting) >= ({64, 128, 256} if capability >= (7, 5) else {256})
    assert 512 in fitting or "backward_simt" in main_modules(target)


@pytest.mark.parametrize("target", MATRIX)
def test_the_usual_calls_spill_nothing(tmp_path, monkeypatch, target):
    monkeypatch.setenv("PTXWHEEL_TARGET", target)
    fattn, source = load_kernel("fattn", arch=target), tmp_path / "module.ptx"
    described = exports(target), fattn.properties, Features("float16" if target == "7.5" else "bfloat16")
    for name, constants in dict(next(backward_requests(*described, n, n)) for n in (64, 128)).items():
        source.write_text(fattn.ptx(name, **constants))
        machine = "sm_" + target.replace(".", "")
        command = [find_ptxas(), "-v", f"-arch={machine}", source, "-o", tmp_path / "module.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert re.findall(r"(\d+) bytes spill stores", report) == ["0"], name
        assert "serialized" not in report, name


@pytest.mark.parametrize("target", ["7.5", "8.6"])
def test_calls_load_only_what_was_requested(monkeypatch, target):
    fattn = cpu_attention(monkeypatch, target)
    loaded = record_modules(monkeypatch, fattn)
    features = Features("float16", mask=Element.bool, dropout=True)
    fattn.assemble(backward_requests(exports(target), fattn.properties, features, 48, 48)).wait()
    requested = set(loaded)
    for queries, keys, deterministic in [(1, 1, True), (64, 512, False)]:
        q, k, v = qkv(1, queries, keys, 1, 1, 48)
        options = {"mask": np.ones(keys, bool), "dropout": 0.5, "seed": 0, "deterministic": deterministic}
        fattn.backward(q[..., ::-1], q, k, v, q, np.zeros((1, 1, queries), np.float32), **options)
    assert loaded == requested


def test_each_field_is_where_the_compiler_put_it(tmp_path):
    sample = Sample(tmp_path)
    folder = shutil.copytree(KERNELS, sample.root / "kernels" / "k")
    lines = [
        "#include <stddef.h>",
        '#include "backward/gradients.cuh"',
        "__global__ void probe(Gradients) {}",
    ]
    for name, _, _ in GRADIENTS.fields():
        lines += [
            f"PTXWHEEL_EXPORT(offset_{name}, offsetof(Gradients, {name}));",
            f"PTXWHEEL_EXPORT(size_{name}, sizeof(Gradients::{name}));",
        ]
    (folder / "probe.cu").write_text("\n".join(lines))
    (folder / "kernel.toml").write_text('[[module]]\nname = "probe"\n')
    found = sample.bundle().info("8.0", "probe").exports
    compiled = [(name, found[f"offset_{name}"], found[f"size_{name}"]) for name, _, _ in GRADIENTS.fields()]
    assert compiled == list(GRADIENTS.fields())


@pytest.mark.parametrize("target", MATRIX)
def test_each_kernel_takes_blocks_of_the_size_that_is_packed(target):
    for name in (ROWS_MODULE, *main_modules(target)):
        for function, info in bundle().info(target, name).functions.items():
            dropout = 0 if function == "finish" else parameters.DROPOUT.size
            maps = 4 * 128 if "wgmma" in name else 0
            assert block_size(info.parameters) == maps + parameters.PROBLEM.size + GRADIENTS.size + dropout
