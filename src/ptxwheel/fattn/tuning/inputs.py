"""Random arguments for the calls that are measured."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxwheel.arrays import ITEM_SIZES, ArrayView
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.formats import SCALE_NAMES, Format, Row
from ptxwheel.fattn.check.layout import contiguous_view
from ptxwheel.fattn.check.values import check_integer
from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.fattn.tuning.bench import Bench, as_bits
from ptxwheel.fattn.tuning.model import Model, Shape

_RANDOM_PERIOD, _RANDOM_BLOCKS = 1_000_003, 30_011  # primes, so that no two rows of a tensor are alike
_ALIGNMENT = 256
_MOST_COPIES = 64
_BACKWARD_GROWTH = 3  # for the gradients and their fp32 sums
_L2_SIZES = 3  # K and V come from memory only if this many times the L2 cache's size pass in between


def tensor_bytes(shape: Shape) -> int:
    """About how much memory the call's arguments and results take."""
    k_row, v_row = _rows(shape)
    keys = shape.batch * shape.keys * shape.kv_heads * (k_row.nbytes + (0 if shape.v_in_k else v_row.nbytes))
    queries = shape.batch * shape.queries * shape.heads * (shape.qk_size + shape.v_size)
    mask = shape.queries * shape.keys * ITEM_SIZES["float32"] * (shape.mask is not Element.none)
    return (keys + queries * ITEM_SIZES[shape.dtype]) * (_BACKWARD_GROWTH if shape.backward else 1) + mask


def _rows(shape: Shape) -> tuple[Row, Row]:
    return shape.quantised or (Row(Format.plain, shape.qk_size), Row(Format.plain, shape.v_size))


def make_calls(bench: Bench, model: Model, shape: Shape) -> "list[functools.partial[Any]]":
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

    def tensors(leading: tuple[int, ...], row: Row, copies: int, seed: int) -> list[ArrayView]:
        return _random_tensors(bench, leading, row, shape.dtype, copies, seed, misaligned=bool(model.strided))

    l2_bytes = bench.fattn.properties.l2_bytes
    copies = min(ceil_div(_L2_SIZES * l2_bytes, tensor_bytes(shape)), _MOST_COPIES) if bench.is_timed else 1
    (q,) = tensors((shape.batch, shape.queries, shape.heads), Row(Format.plain, shape.qk_size), 1, seed=0)
    leading, (k_row, v_row) = (batch, rows, shape.kv_heads), _rows(shape)
    keys = tensors(leading, k_row, copies, seed=1)
    if shape.v_in_k:
        values = [k._replace(shape=(*leading, v_row.width)) for k in keys]
    else:
        values = tensors(leading, v_row, copies, seed=2)
    return [functools.partial(bench.fattn, q, k, v, **options) for k, v in zip(keys, values, strict=True)]


def make_backward_calls(bench: Bench, model: Model, shape: Shape) -> list[Callable[[], Any]]:
    """Each returns dq, dk and dv. The forward calls run once, here."""
    leading, row = (shape.batch, shape.queries, shape.heads), Row(Format.plain, shape.v_size)
    (d_out,) = _random_tensors(bench, leading, row, shape.dtype, 1, seed=3, misaligned=False)
    backward = functools.partial(bench.fattn.backward, d_out, deterministic=bool(model.deterministic))
    bench.fattn.override()
    calls: list[Callable[[], Any]] = []
    for forward in make_calls(bench, model, shape):
        calls.append(functools.partial(backward, *forward.args, *forward(), **forward.keywords))
        bench.scope.drop_results()
    return calls


def _options(bench: Bench, model: Model, shape: Shape) -> dict[str, Any]:
    options = {name: getattr(model, name) for name in ("scale", "causal", "window", "softcap", "kv_format")}
    options |= {"return_lse": True, "max_seqlen_k": shape.keys}
    options |= {
        name: 1.0 for name, row in zip(SCALE_NAMES, _rows(shape), strict=True) if row.format is Format.fp8
    }
    if model.dropout:
        options |= {"dropout": model.dropout, "seed": 0}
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
        bench.scope.drop_results()  # or a prepared mask would be cleared with the calls' results
    return options


def _random_tensors(
    bench: Bench, leading: tuple[int, ...], row: Row, dtype: str, copies: int, seed: int, misaligned: bool
) -> list[ArrayView]:
    """`leading` is the shape without its last axis."""
    size, shift = math.prod(leading) * row.nbytes, misaligned * row.item_size
    step, data = round_up(size + shift, _ALIGNMENT), _random_bytes(row.format, dtype, seed)
    memory = bench.scope.allocate((copies * step,), "uint8")
    starts = [memory.pointer + copy * step + shift for copy in range(copies)]
    for start, offset in itertools.product(starts, range(0, size, len(data))):
        bench.device.write(start + offset, data[: size - offset])
    shape, stored_as = (*leading, row.width), "uint8" if row.format else dtype
    return [contiguous_view(shape, stored_as, start)._replace(owner=memory) for start in starts]


@functools.cache
def _random_bytes(kind: Format, dtype: str, seed: int) -> bytes:
    """Values of about unit size. A quantised cache's bytes are a whole number of blocks."""
    random = np.random.default_rng(seed)
    if kind is Format.plain:
        return bytes(as_bits(random.standard_normal(_RANDOM_PERIOD, np.float32), dtype).tobytes())
    blocks = random.integers(256, size=(_RANDOM_BLOCKS, kind.block_bytes), dtype=np.uint8)
    if kind is Format.fp8:
        blocks &= 0xBF  # below 2, and so never NaN
    else:
        blocks[:, :2] = np.array([1 / 64 if kind is Format.q8_0 else 1 / 4], np.float16).view(np.uint8)
    return blocks.tobytes()
