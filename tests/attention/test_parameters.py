"""The parameter blocks that Python packs are the structs that the compiler lays out."""

import random
import shutil
from pathlib import Path

import pytest

from ptxwheel.bundle.signature import block_size
from ptxwheel.fattn.launch import parameters
from tests.attention.conftest import MATRIX
from tests.attention.shipped import bundle
from tests.backend.projects import Sample

KERNELS = Path(__file__).parents[2] / "kernels" / "fattn"
BLOCKS = {"merge": parameters.PROBLEM, "prepare_mask": parameters.MASK_SOURCE, "append": parameters.APPEND}
TENSOR_MAP_BYTES = 4 * 128


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    """The real sources, compiled to PTX with each field's offset, size and kind exported."""
    sample = Sample(tmp_path_factory.mktemp("probes"))
    folder = shutil.copytree(KERNELS, sample.root / "kernels" / "k")
    toml = "[constants]\nBFLOAT = false\nMASK = [0, 1]\n"
    for module, block in BLOCKS.items():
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
        source = folder / f"{module}.cu"
        source.write_text("\n".join(["#include <stddef.h>", source.read_text(), *lines]))
    (folder / "kernel.toml").write_text(toml)
    return sample.bundle()


@pytest.mark.parametrize("module", BLOCKS)
def test_each_field_is_where_the_compiler_put_it(probes, module):
    exports, block = probes.info("8.0", module).exports, BLOCKS[module]
    compiled = [(name, exports[f"offset_{name}"], exports[f"size_{name}"]) for name, _, _ in block.fields()]
    assert compiled == list(block.fields())
    for section in block.sections:
        for name, kind in section.types.items():
            assert exports[f"float_{name}"] == (kind == parameters.FLOAT32), name


@pytest.mark.parametrize("target", MATRIX)
def test_each_shipped_kernel_takes_a_block_of_the_size_that_is_packed(target):
    for name, info in bundle().modules(target).items():
        (function,) = info.functions.values()
        maps = TENSOR_MAP_BYTES if name.startswith("wgmma") else 0
        assert block_size(function.parameters) == maps + BLOCKS.get(name, parameters.PROBLEM).size, name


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
