"""Random arguments for the calls that are measured."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxwheel.arrays import ITEM_SIZES, ArrayView
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.layout import contiguous_view
from ptxwheel.fattn.check.options import check_integer
from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.fattn.tuning.bench import Bench, as_bits
from ptxwheel.fattn.tuning.model import Model, Shape

_RANDOM_PERIOD = 1_000_003  # a prime, so that no two rows of a tensor are alike
_ALIGNMENT = 256
_MOST_COPIES = 64
_L2_SIZES = 3  # K and V come from memory only if this many times the L2 cache's size pass in between


def tensor_bytes(shape: Shape) -> int:
    """About how much memory the call's arguments and results take."""
    key_columns = shape.qk_size + (0 if shape.v_in_k else shape.v_size)
    keys = shape.batch * shape.keys * shape.kv_heads * key_columns
    queries = shape.batch * shape.queries * shape.heads * (shape.qk_size + shape.v_size)
    mask = shape.queries * shape.keys * ITEM_SIZES["float32"] * (shape.mask is not Element.none)
    return (keys + queries) * ITEM_SIZES[shape.dtype] + mask


def make_calls(bench: Bench, model: Model, shape: Shape) -> list[Callable[[], Any]]:
    """Calls that differ only in where their tensors are. Each returns the output and the log-sum-exp."""
    batch, rows = shape.batch, shape.keys
    options = _options(bench, model, shape)
    if model.paged:
        rows = check_integer(model.page_size, "page_size", 1)
        pages = ceil_div(shape.keys, rows)
        batch *= pages
        table = np.random.default_rng(0).permutation(batch).astype(np.int32).reshape(shape.batch, pages)
        options["block_table"] = bench.upload(table)
        options["kv_lengths"] = bench.upload(np.full(shape.batch, shape.keys, np.int32))

    def tensors(sizes: tuple[int, ...], copies: int, seed: int) -> list[ArrayView]:
        return _random_tensors(bench, sizes, shape.dtype, copies, seed, misaligned=bool(model.strided))

    l2_bytes = bench.fattn.properties.l2_bytes
    copies = min(ceil_div(_L2_SIZES * l2_bytes, tensor_bytes(shape)), _MOST_COPIES) if bench.on_gpu else 1
    (q,) = tensors((shape.batch, shape.queries, shape.heads, shape.qk_size), 1, seed=0)
    keys = tensors((batch, rows, shape.kv_heads, shape.qk_size), copies, seed=1)
    v_sizes = batch, rows, shape.kv_heads, shape.v_size
    values = [k._replace(shape=v_sizes) for k in keys] if shape.v_in_k else tensors(v_sizes, copies, seed=2)
    return [functools.partial(bench.fattn, q, k, v, **options) for k, v in zip(keys, values, strict=True)]


def _options(bench: Bench, model: Model, shape: Shape) -> dict[str, Any]:
    options = {name: getattr(model, name) for name in ("scale", "causal", "window", "softcap")}
    options |= {"return_lse": True, "max_seqlen_k": shape.keys}
    if model.sinks:
        options["sinks"] = bench.upload(np.ones(shape.heads, np.float32))
    if model.alibi:
        options["alibi_slopes"] = bench.upload(np.full(shape.heads, 2**-8, np.float32))
    if model.left_padding:
        options["kv_starts"] = bench.upload(np.zeros(shape.batch, np.int32))
    if shape.mask is not Element.none:
        visible = np.tri(shape.queries, shape.keys, shape.keys - shape.queries, bool)
        if shape.mask in (Element.bool, Element.prepared):
            mask = bench.upload(visible)
        else:
            biases = np.where(visible, np.float32(0), np.float32(-np.inf))
            mask = bench.upload(as_bits(biases, shape.mask.name), shape.mask.name)
        options["mask"] = bench.fattn.prepare_mask(mask) if shape.mask is Element.prepared else mask
    return options


def _random_tensors(
    bench: Bench, sizes: tuple[int, ...], dtype: str, copies: int, seed: int, misaligned: bool
) -> list[ArrayView]:
    item = ITEM_SIZES[dtype]
    step = round_up((int(np.prod(sizes)) + misaligned) * item, _ALIGNMENT)
    memory, block = bench.scope.allocate((copies * step,), "uint8"), _random_bytes(dtype, seed)
    for start in range(0, copies * step, len(block)):
        bench.write(memory.pointer + start, block[: copies * step - start])
    starts = (memory.pointer + copy * step + misaligned * item for copy in range(copies))
    return [contiguous_view(sizes, dtype, start)._replace(owner=memory) for start in starts]


@functools.cache
def _random_bytes(dtype: str, seed: int) -> bytes:
    data: bytes = as_bits(
        np.random.default_rng(seed).standard_normal(_RANDOM_PERIOD, np.float32), dtype
    ).tobytes()
    return data
