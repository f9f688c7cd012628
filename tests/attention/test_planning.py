"""The planner's pure functions, on the real modules' sizes. Nothing is launched."""

import itertools
import random

import pytest

from ptxwheel.devices.properties import nominal_device
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.call import Call, Settings
from ptxwheel.fattn.layout import Layout
from ptxwheel.fattn.parameters import Divisor
from ptxwheel.fattn.plan import plan_call
from ptxwheel.fattn.splits import choose_splits
from ptxwheel.fattn.tiles import available_tiles
from ptxwheel.targets import parse_target
from tests.attention.conftest import MATRIX
from tests.harness.attention import programs

H100 = nominal_device(parse_target("9.0"))
SHARED_KIB = {
    "5.0": 48, "6.0": 48, "6.1": 48, "7.0": 96, "7.5": 64, "8.0": 163, "8.6": 99, "8.7": 163, "8.9": 99,
    "9.0": 227, "10.0": 227, "12.0": 99, "12.1": 99,
}  # fmt: skip


def exports(target):
    return {name: info.exports for name, (info, _) in programs(parse_target(target)).items()}


def plan(batch, queries, keys, heads, kv_heads, size, v_size=None, target="9.0a", extra=(), **settings):
    shapes = {
        "q": (batch, queries, heads, size),
        "k": (batch, keys, kv_heads, size),
        "v": (batch, keys, kv_heads, v_size or size),
    }
    layouts = [*(Layout.contiguous(name, shape, "bfloat16") for name, shape in shapes.items()), *extra]
    return plan_call(Call({each.name: each for each in layouts}, Settings(**settings)), exports(target), H100)


@pytest.mark.parametrize("target", MATRIX)
def test_every_target_has_a_tile_that_fits_every_gpu_that_can_run_it(target):
    gpus = [arch for arch in SHARED_KIB if parse_target(target).runs_on(parse_target(arch))]
    sizes = [(n, n) for n in range(8, 513, 8)] + [(192, 128), (576, 512), (8, 512), (576, 8)]
    modules = exports(target)
    for arch, dtype, (size, v_size) in itertools.product(gpus, ("float16", "bfloat16"), sizes):
        families = available_tiles(modules, nominal_device(parse_target(arch)), dtype, size, v_size)
        tensor_cores = parse_target(target).capability >= ((7, 5) if dtype == "float16" else (8, 0))
        assert ("decode" if tensor_cores else "simt") in families
        assert all(tile.shared_bytes <= SHARED_KIB[arch] << 10 for each in families.values() for tile in each)


def test_a_gpu_too_small_for_every_tile_is_named():
    with pytest.raises(UnsupportedError, match="49,152 bytes of shared memory of nominal sm_61"):
        available_tiles(exports("8.0"), nominal_device(parse_target("6.1")), "float16", 512, 512)


@pytest.mark.parametrize(
    ("shape", "module"),
    [
        ((1, 1, 4096, 32, 8, 128), "decode_bf16_128"),
        ((1, 4, 4096, 32, 4, 512), "decode_bf16_512"),
        ((1, 1, 4096, 128, 1, 576, 512), "prefill_bf16_576"),
        ((1, 32, 4096, 32, 8, 128), "prefill_bf16_128"),
        ((4, 4096, 4096, 16, 16, 80), "wgmma_bf16_128"),
        ((4, 4096, 4096, 16, 16, 192, 128), "wgmma_bf16_192"),
        ((4, 4096, 4096, 4, 4, 512), "wgmma_bf16_512"),
    ],
)
def test_module_choice_on_hopper(shape, module):
    assert plan(*shape).tile.module == module


@pytest.mark.parametrize(("page_size", "family"), [(8, "prefill"), (24, "prefill"), (16, "wgmma")])
def test_small_pages_go_to_mma(page_size, family):
    table = Layout.contiguous("block_table", (4, 100), "int32")
    assert plan(4, 512, page_size, 8, 8, 128, extra=[table]).tile.family == family


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 4096, 32, 8, 128),
        (1, 1, 32768, 64, 8, 64),
        (1, 4, 32768, 32, 4, 512),
        (1, 1, 32768, 16, 1, 576, 512),
    ],
)
def test_a_small_decode_reads_its_keys_once_and_fills_the_gpu_in_one_wave(shape):
    planned = plan(*shape)
    assert planned.problem.row_tiles == 1 and planned.problem.packed_heads.value == shape[3] // shape[4]
    assert 0.9 * H100.multiprocessors <= planned.grid[0] <= H100.multiprocessors * planned.tile.residents


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("target", ["8.0", "9.0a"])
@pytest.mark.parametrize(
    ("length", "size"), list(itertools.product([1024, 4096, 16384], [64, 128, 256, 512]))
)
def test_a_large_prefill_needs_no_workspace(length, size, target, causal):
    heads = 2048 // size
    assert not plan(
        16384 // length, length, length, heads, heads, size, target=target, causal=causal
    ).partial_floats


def test_a_block_that_is_alone_on_its_multiprocessor_takes_the_deepest_pipeline():
    tile = plan(1, 4, 32768, 32, 4, 512).tile
    assert (tile.residents, tile.slots) == (1, 4)


@pytest.mark.parametrize(("longest", "family"), [(4096, "wgmma"), (17, "decode")])
def test_a_packed_batch_is_planned_for_a_sequence_that_is_most_of_it(longest, family):
    layouts = [Layout.contiguous(name, (4351, 32, 128), "bfloat16") for name in "qkv"]
    layouts += [Layout.contiguous(f"cu_seqlens_{name}", (257,), "int32") for name in "qk"]
    call = Call({each.name: each for each in layouts}, Settings(max_seqlen_q=longest))
    assert plan_call(call, exports("9.0a"), H100).tile.family == family


def test_a_window_is_split_by_its_own_width():
    assert plan(1, 1, 131072, 64, 8, 64, window=(127, 0)).problem.splits <= 3


def test_a_raw_mask_is_classified_only_where_it_is_read_again():
    def classifies(queries, mask_heads):
        mask = Layout.contiguous("mask", (1, mask_heads, queries, 4096), "float16")
        return plan(1, queries, 4096, 8, 8, 128, extra=[mask]).classifies_mask

    assert classifies(4096, 1) and not classifies(4096, 8) and not classifies(1, 1)


def test_no_split_is_left_without_a_tile():
    for works, tiles, fill in itertools.product([1, 3, 8, 100, 133, 5000], [1, 2, 17, 512, 4099], [0.5, 1]):
        splits = choose_splits(
            works=works,
            key_tiles=tiles,
            fill=fill,
            partial_tiles=works / 16,
            multiprocessors=132,
            residents=2,
        )
        assert 1 <= splits <= tiles and (splits == 1 or works * splits <= 8 * 132)


def test_division_by_multiplication_is_exact():
    numbers = random.Random(0)
    for value in [*range(1, 300), 65535, 2**30 - 1, *(numbers.randrange(1, 2**30) for _ in range(300))]:
        divisor = Divisor.of(value)
        last = (2**31 - 1) // value * value
        for dividend in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert dividend * divisor.multiplier >> divisor.shift == dividend // value
