"""What the kernels cost, as the CPU device counts it. A count is not a time, but it shows a regression."""

import pytest

from benchmarks.attention import cache_bytes as benchmark
from ptxwheel import cpu, load_kernel
from ptxwheel.fattn.check.formats import Format
from tests.support.attention_inputs import ints, paged, qkv
from tests.support.quantised_caches import FORMATS, quantised
from tests.support.shipped import exports

ATTENTION_MODULES = [
    (arch, name)
    for arch, target, prefixes in [
        ("6.1", "6.1", "simt"),
        ("7.5", "7.5", ("prefill", "decode")),
        ("9.0", "9.0a", ("prefill_f16", "decode_f16", "wgmma_f16")),
    ]
    for name in exports(target)
    if name.startswith(prefixes)
]


@pytest.fixture(autouse=True)
def _typical_gpu(monkeypatch):
    for name in ("PTXWHEEL_TARGET", "PTXWHEEL_CPU_MULTIPROCESSORS"):
        monkeypatch.delenv(name, raising=False)


def counted(fattn, *tensors, **options):
    with cpu.counting() as counts:
        fattn(*tensors, **options)
    return counts


def running(arch, module):
    fattn = load_kernel("fattn", device="cpu", arch=arch)
    fattn.override(module=module)
    return fattn


@pytest.mark.parametrize(("arch", "module"), ATTENTION_MODULES)
@pytest.mark.slow
def test_no_bank_conflicts(arch, module):
    fattn = running(arch, module)
    sizes = fattn.info(module).exports
    tensors = qkv(1, 20, 2 * sizes["tile_keys"] + 9, 1, 1, sizes.get("qk_size", 64), sizes["v_size"])
    for splits in (1, 2):
        counts = counted(fattn, *tensors, num_splits=splits)
        assert not counts.bank_conflicts, counts.bank_conflicts_by_line
        assert counts.launches == (1 if (arch, module[:6]) == ("9.0", "decode") else splits)
    assert {plan.tile.module for plan in fattn.plans} == {module}


@pytest.mark.parametrize(
    ("arch", "queries", "keys", "heads", "kv_heads", "size", "page_size"),
    [
        ("9.0", 1, 4096, 32, 8, 128, None),
        ("8.6", 1, 4096, 32, 8, 128, 16),
        ("7.5", 1, 4096, 64, 8, 64, None),
        ("8.0", 1, 16384, 4, 2, 256, None),
    ],
)
def test_a_long_decode_reads_its_cache_once(arch, queries, keys, heads, kv_heads, size, page_size):
    q, k, v = qkv(1, queries, keys, heads, kv_heads, size)
    cache_bytes, options = k.nbytes + v.nbytes, {"causal": True}
    if page_size:
        k, v, options["block_table"] = paged(k, v, page_size)
    counts = counted(load_kernel("fattn", device="cpu", arch=arch), q, k, v, **options)
    assert counts.launches == 2 and cache_bytes <= counts.global_bytes_read <= 1.1 * cache_bytes


@pytest.mark.parametrize(
    ("arch", "kv_format", "size", "page_size"),
    [
        ("9.0", "q8_0", 128, None),
        ("9.0", "q4_0", 64, None),
        ("8.6", "q4_0", 96, 16),
        ("8.9", "fp8", 128, 16),
        ("7.5", "q8_0", 256, None),
        ("8.0", "q4_0", 512, None),
        ("6.1", "q4_0", 128, None),
    ],
)
def test_a_long_decode_reads_a_quantised_cache_once(monkeypatch, arch, kv_format, size, page_size):
    monkeypatch.setenv("PTXWHEEL_CPU_MULTIPROCESSORS", "2")
    q, k, v = qkv(1, 1, 4096, 2, 1, size)
    cache_bytes, paging = sum(each.nbytes for each in quantised(k, v, kv_format)[:2]), {}
    if page_size:
        k, v, paging["block_table"] = paged(k, v, page_size)
    k, v, options = quantised(k, v, kv_format)
    counts = counted(load_kernel("fattn", device="cpu", arch=arch), q, k, v, **options, **paging)
    assert cache_bytes <= counts.global_bytes_read <= (1.1 + 0.02 * bool(page_size)) * cache_bytes
    assert counts.global_bytes_written < 0.05 * cache_bytes, "no 16-bit copy of the cache may be made"


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize(("queries", "size"), [(1, 64), (1, 128), (1, 256), (40, 128), (1, 512)])
@pytest.mark.slow
def test_dequantising_has_few_bank_conflicts(kv_format, queries, size):
    q, k, v = qkv(1, queries, 300, 2, 1, size)
    k, v, options = quantised(k, v, kv_format)
    counts = counted(load_kernel("fattn", device="cpu", arch="9.0"), q, k, v, **options)
    # Some remain in copies of 4 or 8 bytes, where a decode reads K's block scales, and at a decode's end.
    assert counts.bank_conflicts <= (0.04 if queries == 1 and size <= 256 else 0.01) * counts.instructions


@pytest.mark.parametrize(
    ("like", "kind", "busy", "cluster"),
    [
        ("Qwen2.5", Format.plain, 106, 1),
        ("DeepSeek", Format.plain, 132, 2),
        ("DeepSeek", Format.q4_0, 120, 4),
        pytest.param("DeepSeek", Format.q8_0, 132, 2, marks=pytest.mark.slow),
        pytest.param("DeepSeek", Format.fp8, 132, 2, marks=pytest.mark.slow),
    ],
)
def test_a_small_cache_outweighs_what_its_splits_read(like, kind, busy, cluster):
    case = next(case for case in benchmark.CASES if case.like == like)
    read = benchmark.decode(case, kind)
    assert 1 < read.over_cache <= case.most_over_cache and read.busy >= busy and read.cluster == cluster


def test_latent_attention_reads_v_with_k(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CPU_MULTIPROCESSORS", "4")
    q, k, _ = qkv(1, 1, 8192, 16, 1, 576, 8)
    counts = counted(load_kernel("fattn", device="cpu", arch="9.0"), q, k, k[..., :512])
    assert k.nbytes <= counts.global_bytes_read <= 1.1 * k.nbytes


def test_packed_heads_on_hopper_read_the_cache_once():
    q, k, v = qkv(1, 32, 4096, 4, 1, 128)
    fattn = load_kernel("fattn", device="cpu", arch="9.0")
    counts = counted(fattn, q, k, v, causal=True, num_splits=1)
    assert fattn.plans[0].tile.family == "wgmma"
    assert counts.global_bytes_read <= 1.1 * (k.nbytes + v.nbytes)


def instructions_for_a_tile(arch, module, page_size=None):
    """For each warp, from the difference between a call with 4 tiles of keys and one with 12."""
    fattn, totals = running(arch, module), []
    sizes = fattn.info(module).exports
    for keys in (4 * sizes["tile_keys"], 12 * sizes["tile_keys"]):
        q, k, v = qkv(1, 16 if "decode" in module else 128, keys, 1, 1, sizes["qk_size"])
        options = {"num_splits": 1}
        if page_size:
            k, v, table = paged(k, v, page_size)
            options |= {"block_table": table, "kv_lengths": ints(keys)}
        totals.append(counted(fattn, q, k, v, **options).instructions)
    return (totals[1] - totals[0]) / 8 / (8 if "wgmma" in module else 4)


@pytest.mark.parametrize(
    ("arch", "module", "page_size", "most"),
    [
        ("8.0", "prefill_f16_128", None, 900),
        ("8.6", "prefill_f16_128_keys32", None, 570),
        ("8.0", "decode_f16_128", None, 475),
        ("8.0", "decode_f16_128", 16, 735),
        ("9.0", "wgmma_f16_128", None, 500),
    ],
)
def test_ptx_instructions_in_the_main_loop(arch, module, page_size, most):
    assert 0.8 * most < instructions_for_a_tile(arch, module, page_size) <= most
