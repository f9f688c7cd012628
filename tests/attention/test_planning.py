"""The planner's pure functions, on the real modules' sizes. Nothing is launched."""

import itertools
import math

import pytest

from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.formats import Format, Row
from ptxwheel.fattn.check.layout import ArrayLayout, contiguous_view
from ptxwheel.fattn.check.options import CallOptions
from ptxwheel.fattn.check.queries import check_queries
from ptxwheel.fattn.planning.architectures import Architecture
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.planning.splits import Room, Work, choose_splits
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import available_tiles
from ptxwheel.hardware import nominal_device
from ptxwheel.targets import parse_target
from tests.support.attention_inputs import qkv
from tests.support.machines import MATRIX
from tests.support.reference import check
from tests.support.shipped import exports, planner

H100 = nominal_device(parse_target("9.0"))
SHARED_KIB = {
    "5.0": 48, "6.0": 48, "6.1": 48, "7.0": 96, "7.5": 64, "8.0": 163, "8.6": 99, "8.7": 163, "8.9": 99,
    "9.0": 227, "10.0": 227, "12.0": 99, "12.1": 99,
}  # fmt: skip


def plan(
    batch, queries, keys, heads, kv_heads, size, v_size=None, *,
    target="9.0a", extra=(), choice=None, v_in_k=False, shared_mask=False, **options,
):  # fmt: skip
    shapes = {
        "q": (batch, queries, heads, size),
        "k": (batch, keys, kv_heads, size),
        "v": (batch, keys, kv_heads, v_size or size),
    }
    layouts = [*(ArrayLayout.contiguous(name, shape, "bfloat16") for name, shape in shapes.items()), *extra]
    call = Call({each.name: each for each in layouts}, CallOptions(**options), v_in_k)
    summary = KeySummary(keys, keys, v_in_k=v_in_k, raw_mask_is_shared=shared_mask)
    return planner(target).plan(call, QuerySummary(queries, queries, queries), summary, choice)


def gpus_for(target):
    return [arch for arch in SHARED_KIB if parse_target(target).runs_on(parse_target(arch))]


@pytest.mark.parametrize("target", MATRIX)
def test_every_target_has_a_tile_that_fits_every_gpu_that_can_run_it(target):
    sizes = [(n, n) for n in range(8, 513, 8)] + [(192, 128), (576, 512), (8, 512), (576, 8)]
    modules = exports(target)
    for arch, dtype, (size, v_size) in itertools.product(gpus_for(target), ("float16", "bfloat16"), sizes):
        tiles = available_tiles(modules, nominal_device(parse_target(arch)), Features(dtype), size, v_size)
        tensor_cores = parse_target(target).capability >= ((7, 5) if dtype == "float16" else (8, 0))
        assert ("decode" if tensor_cores else "simt") in {tile.family for tile in tiles if tile.takes_mask}
        assert all(tile.shared_bytes <= SHARED_KIB[arch] << 10 for tile in tiles)


@pytest.mark.parametrize("target", MATRIX)
def test_so_has_every_pair_of_cache_formats_and_dropout(target):
    sizes = [(32, 32), (96, 96), (192, 128), (256, 256), (32, 512), (512, 512), (576, 512), (576, 32)]
    for arch, dtype, (size, v_size) in itertools.product(gpus_for(target), ("float16", "bfloat16"), sizes):
        pairs = list(itertools.product(Format, Format))[1:]
        cases = [Features(dtype, quantised=(Row(k, size), Row(v, v_size))) for k, v in pairs]
        for features in cases + [Features(dtype, dropout=True)] * (max(size, v_size) <= 256):
            tiles = planner(target, arch).reachable_tiles(features._replace(mask=Element.bool), size, v_size)
            assert tiles and all(tile.shared_bytes <= SHARED_KIB[arch] << 10 for tile in tiles)


@pytest.mark.parametrize("target", [each for each in MATRIX if parse_target(each).capability >= (8, 0)])
def test_prefill_keeps_eight_warps_on_a_multiprocessor(target):
    cases = itertools.product(gpus_for(target), ("float16", "bfloat16"), Element, range(8, 257, 8))
    planners = {arch: planner(target, arch) for arch in gpus_for(target)}
    for arch, dtype, mask, size in cases:
        tiles = planners[arch].reachable_tiles(Features(dtype, mask=mask), size, size)
        warps = [tile.resident_warps for tile in tiles if tile.family in ("prefill", "wgmma")]
        assert min(warps) >= 8, (arch, size, mask)


def test_a_gpu_too_small_for_every_tile_is_named():
    with pytest.raises(UnsupportedError, match="49,152 bytes of shared memory of nominal sm_61"):
        available_tiles(exports("8.0"), nominal_device(parse_target("6.1")), Features("float16"), 512, 512)


@pytest.mark.parametrize(
    ("shape", "module"),
    [
        ((1, 1, 4096, 32, 8, 128), "decode_bf16_128"),
        ((1, 4, 4096, 32, 4, 512), "decode_bf16_512"),
        ((1, 1, 4096, 128, 1, 576, 512), "prefill_bf16_576"),
        ((1, 32, 4096, 32, 8, 128), "wgmma_bf16_128"),
        ((4, 4096, 4096, 16, 16, 80), "wgmma_bf16_128"),
        ((4, 4096, 4096, 16, 16, 192, 128), "wgmma_bf16_192"),
        ((4, 4096, 4096, 4, 4, 512), "wgmma_bf16_512"),
    ],
)
def test_module_choice_on_hopper(shape, module):
    assert plan(*shape).tile.module == module


@pytest.mark.parametrize(("page_size", "family"), [(8, "prefill"), (24, "prefill"), (16, "wgmma")])
def test_small_pages_go_to_mma(page_size, family):
    table = ArrayLayout.contiguous("block_table", (4, 100), "int32")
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
    assert planned.schedule.row_tiles == 1 and planned.schedule.packed_heads == shape[3] // shape[4]
    assert (
        0.9 * H100.multiprocessors <= math.prod(planned.grid) <= H100.multiprocessors * planned.tile.residents
    )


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
    layouts = [ArrayLayout.contiguous(name, (4351, 32, 128), "bfloat16") for name in "qkv"]
    layouts += [ArrayLayout.contiguous(f"cu_seqlens_{name}", (257,), "int32") for name in "qk"]
    call = Call({each.name: each for each in layouts}, CallOptions(), False)
    queries = check_queries(call, contiguous_view((4351, 32, 128), "bfloat16"), None, longest)
    summary = QuerySummary(queries.rows, queries.mean, queries.usual)
    assert planner("9.0a").plan(call, summary, KeySummary(32, 4352)).tile.family == family


def test_a_window_is_split_by_its_own_width():
    assert plan(1, 1, 131072, 64, 8, 64, window=(127, 0)).splits.blocks <= 3


def test_a_raw_mask_is_classified_only_where_it_is_read_again():
    def classifies(queries, mask_heads):
        mask = ArrayLayout.contiguous("mask", (1, mask_heads, queries, 4096), "float16")
        return plan(1, queries, 4096, 8, 8, 128, extra=[mask], shared_mask=mask_heads == 1).classifies_mask

    assert classifies(4096, 1) and not classifies(4096, 8) and not classifies(1, 1)


def test_no_split_is_left_without_a_tile():
    for items, tiles, fill in itertools.product([1, 3, 8, 100, 133, 5000], [1, 2, 17, 512, 4099], [0.5, 1]):
        work = Work(items, tiles, fill, query_tiles=items / 32, partial_tiles=items / 16)
        splits, cluster = choose_splits(work, Room(132, residents=2, largest_cluster=8), Architecture())
        assert 1 <= splits <= tiles and (splits == 1 or items * splits <= 8 * 132) and splits % cluster == 0


@pytest.mark.parametrize("multiprocessors", [16, 48, 132, 170])
def test_clusters_fit_the_multiprocessors_that_they_can_reach(multiprocessors):
    room = Room(multiprocessors, residents=1, largest_cluster=8)
    for items, tiles in itertools.product([1, 2, 3, 8, 30], [2, 8, 33, 1024]):
        splits, cluster = choose_splits(Work(items, tiles, 1, items * 2, items * 3), room, Architecture())
        assert cluster <= max(2, multiprocessors // 8)
        assert cluster <= 2 or items * splits <= 0.91 * multiprocessors or splits == cluster


@pytest.mark.parametrize(
    "shape", [(16, 1, 4096, 32, 8, 128), (8, 1, 1024, 32, 8, 128), (1, 1, 256, 32, 8, 128)]
)
def test_a_decode_with_few_splits_takes_one_launch_and_no_workspace(shape):
    planned = plan(*shape)
    assert planned.splits.cluster > 1 and planned.merge_grid is None and not planned.partial_floats


def test_latent_attention_at_batch_one_writes_few_partial_results():
    planned = plan(1, 1, 32768, 16, 1, 576, 512, v_in_k=True)
    assert planned.splits.blocks <= 132 and 4 * planned.partial_floats < 32768 * 576 * 2 / 8


@pytest.mark.parametrize(
    ("length", "causal", "rows"), [(1024, True, 128), (1024, False, 192), (4096, True, 192)]
)
def test_hopper_takes_a_shorter_tile_where_a_tall_one_would_be_wasted(length, causal, rows):
    assert plan(4, length, length, 32, 32, 64, causal=causal).tile.rows == rows


def test_a_choice_replaces_the_planners_decisions():
    shape = 1, 1, 4096, 32, 8, 128
    planned = plan(*shape, choice=Choice(rows=32, slots=3, splits=5))
    assert (planned.tile.rows, planned.tile.slots, planned.splits.blocks) == (32, 3, 5)
    assert plan(*shape, choice=Choice(splits=5), num_splits=2).splits.blocks == 2
    assert plan(*shape, choice=Choice(module="decode_f16_64", splits=5)) == plan(*shape)


def test_override_holds_until_it_is_taken_back(host):
    tensors = qkv(1, 5, 300, size=128)
    host.override(module="prefill_f16_128_keys32", slots=3, splits=2)
    check(host, *tensors)
    ((tile, splits),) = [(each.tile, each.schedule.splits) for each in host.plans]
    assert (tile.module, tile.slots, splits) == ("prefill_f16_128_keys32", 3, 2)
    host.override()
    check(host, *tensors)
    assert [each.tile.family for each in host.plans] == ["decode"]
    with pytest.raises(ArgumentError, match="family must be one of simt, decode"):
        host.override(family="mma")
