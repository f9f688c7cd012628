"""The planner's idea of each shader, against the shipped SPIR-V. No driver is needed."""

import functools

import pytest

from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.launch.modules import attention_request
from ptxwheel.fattn.vulkan.tiles import Matrices, available_tiles
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.spirv import SpirvModule
from ptxwheel.targets import VULKAN
from ptxwheel.vulkan import features
from ptxwheel.vulkan.adapters import Adapter

MATRICES = [((16, 16, 16), 32), ((16, 16, 16), 64), ((8, 16, 16), 16), ((8, 8, 16), 8), ((8, 8, 8), 8)]
HEADS = [(size, min(size, 512)) for size in range(8, 577, 8)] + [(192, 128), (64, 512), (576, 8)]


@functools.cache
def shader(name):
    return SpirvModule(find_bundle("fattn").spirv(VULKAN, name))


@pytest.mark.parametrize("kib", [16, 32, 48, 64])
@pytest.mark.parametrize(("kind", "vendor"), [("discrete", "AMD"), ("discrete", "Intel"), ("software", "")])
def test_every_head_size_has_a_tile_and_each_fits(kib, kind, vendor):
    adapter = Adapter(0, 0, "", kind, vendor, (1, 2), shared_bytes=kib << 10)
    for number, heads in enumerate(HEADS):
        tiles = available_tiles(adapter, Matrices(*MATRICES[number % len(MATRICES)]), *heads)
        assert tiles
        for tile in tiles:
            name, constants = attention_request(tile, Features("float16"))
            assert shader(name).workgroup_bytes(constants) <= tile.shared_bytes <= kib << 10


def test_the_baseline_needs_no_subgroups_and_no_small_types():
    for name, info in find_bundle("fattn").modules(VULKAN).items():
        if not name.startswith(("matrix", "probe", "decode_for_cpu", "prefill_for_cpu")):
            assert set(features.needed_for(info.capabilities)) == {"shaderInt64", "bufferDeviceAddress"}


@pytest.mark.parametrize("name", ["append", "decode", "matrix_16x16x16"])
def test_the_arithmetic_that_must_round_as_written_is_marked_so(name):
    words = memoryview(find_bundle("fattn").spirv(VULKAN, name)).cast("I")
    decorate, no_contraction = 3 << 16 | 71, 42
    assert any((words[i], words[i + 2]) == (decorate, no_contraction) for i in range(len(words) - 2))
