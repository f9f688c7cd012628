"""The parameter blocks that Python packs are the structs that the compiler lays out."""

import random
import shutil

import pytest

from ptxwheel.fattn.launch import parameters
from ptxwheel.fattn.launch.parameters import ParameterBlock
from ptxwheel.ptx.signatures import block_size
from tests.support.machines import MATRIX
from tests.support.projects import Sample
from tests.support.shipped import KERNELS, bundle

BLOCKS = {
    "merge.cu": [parameters.PROBLEM],
    "prepare_mask.cu": [parameters.MASK_SOURCE],
    "append.cu": [parameters.APPEND],
    "merge_results.cu": [parameters.RESULT, ParameterBlock("Results", parameters.RESULTS_HEADER)],
    "common/dropout.cuh": [parameters.DROPOUT],
    "quantised/formats.cuh": [parameters.CACHE_SCALES, ParameterBlock("HeadScale", parameters.HEAD_SCALE)],
}
CASES = {block.struct_name: (source, block) for source, blocks in BLOCKS.items() for block in blocks}
TENSOR_MAP_BYTES = 4 * 128


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    """The real sources, compiled to PTX with each field's offset, size and kind exported."""
    sample = Sample(tmp_path_factory.mktemp("probes"))
    folder = shutil.copytree(KERNELS, sample.root / "kernels" / "k")
    toml = "[constants]\nBFLOAT = false\nMASK = [0, 1]\n"
    for module, (source, block) in CASES.items():
        toml += f'[[module]]\nname = "{module}"\nsource = "{module}.cu"\n'
        lines = ["template <class T> constexpr bool is_float = false;"]
        lines += ["template <> constexpr bool is_float<float> = true;"]
        for name, _, _ in block.fields():
            field = f"{block.struct_name}::{name}"
            lines += [
                f"PTXWHEEL_EXPORT(offset_{name}, offsetof({block.struct_name}, {name}));",
                f"PTXWHEEL_EXPORT(size_{name}, sizeof({field}));",
                f"PTXWHEEL_EXPORT(float_{name}, is_float<decltype({field})>);",
            ]
        lines += ["__global__ void probe() {}"]
        (folder / f"{module}.cu").write_text(
            "\n".join(["#include <stddef.h>", f'#include "{source}"', *lines])
        )
    (folder / "kernel.toml").write_text(toml)
    return sample.bundle()


@pytest.mark.parametrize("module", CASES)
def test_each_field_is_where_the_compiler_put_it(probes, module):
    exports, block = probes.info("8.0", module).exports, CASES[module][1]
    compiled = [(name, exports[f"offset_{name}"], exports[f"size_{name}"]) for name, _, _ in block.fields()]
    assert compiled == list(block.fields())
    for section in block.sections:
        for name, kind in section.types.items():
            assert exports[f"float_{name}"] == (kind == parameters.FLOAT32), name


@pytest.mark.parametrize("target", MATRIX)
def test_each_shipped_kernel_takes_a_block_of_the_size_that_is_packed(target):
    results = 1 + bundle().info(target, "merge_results").exports["most_parts"]
    own = {
        "prepare_mask": parameters.MASK_SOURCE.size,
        "append": parameters.APPEND.size,
        "merge_results": parameters.RESULTS_HEADER.size + results * parameters.RESULT.size,
    }
    more = {
        "wgmma": TENSOR_MAP_BYTES + parameters.DROPOUT.size,
        "dropout": parameters.DROPOUT.size,
        "quantised": parameters.CACHE_SCALES.size,
    }
    for name, info in bundle().modules(target).items():
        if not name.startswith("backward"):  # which have their own test
            expected = own.get(name.removeprefix("quantised_"), parameters.PROBLEM.size)
            sizes = {block_size(function.parameters) for function in info.functions.values()}
            assert sizes == {expected + more.get(name.split("_")[0], 0)}, name


def test_a_misspelt_field_is_not_packed():
    with pytest.raises(TypeError, match=r"\['class_stride', 'class_strides'\]"):
        parameters.MASK.pack(mask_strides=(0,) * 4, class_stride=(0,) * 4)


def test_division_by_multiplication_is_exact():
    numbers = random.Random(0)
    for value in [*range(1, 300), 65535, 2**30 - 1, *(numbers.randrange(1, 2**30) for _ in range(300))]:
        _, multiplier, shift = parameters.divisor(value)
        last = (2**31 - 1) // value * value
        for dividend in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert dividend * multiplier >> shift == dividend // value
