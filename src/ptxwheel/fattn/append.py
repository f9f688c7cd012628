"""Appends new keys and values to a cache, with rotary embedding."""

import struct
from collections.abc import Mapping

from ptxwheel import arrays
from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.layout import (
    FLOAT_TYPES,
    MAX_COUNT,
    MAX_LENGTH,
    TENSOR_TYPES,
    Layout,
    check_paging,
    index_stride,
    require_at_most,
)
from ptxwheel.fattn.options import check_flag
from ptxwheel.fattn.parameters import Append, Element, Strides, after_addresses
from ptxwheel.loader.kernel import Kernel, Request

# In the order of Append's addresses. None is memory that the appender allocates.
ARRAYS = (
    "q", "k", "v", None, "k_cache", "v_cache", None,
    "rotary_cos", "rotary_sin", "kv_lengths", "kv_batch_index", "block_table",
)  # fmt: skip
_ROTATED_Q, _NEW_LENGTHS = Append.rotated_q.offset // 8, Append.new_lengths.offset // 8
_pack_addresses = struct.Struct(f"{len(ARRAYS)}Q").pack
_MAX_GRID_Y = 65535
_AXES = "batch, length, heads, head size"


def append_request(dtype: str) -> Request:
    return "append", {"BFLOAT": dtype == "bfloat16"}


def _check_caches(given: Mapping[str, Layout], block: Append) -> int:
    """Returns the batch size."""
    k_cache, v_cache, k, v = (given[name] for name in ("k_cache", "v_cache", "k", "v"))
    dtype = k_cache.require_type(*TENSOR_TYPES).dtype
    cache_axes = "pages, page size, heads, head size" if "block_table" in given else _AXES
    k_cache.require_shape(cache_axes, [None] * 4).require_writable()
    v_cache.require_type(dtype, like="k_cache").require_shape(cache_axes, [*k_cache.shape[:3], None])
    v_cache.require_writable()
    indirect = "kv_batch_index" in given
    rows = None if indirect or "block_table" in given else k_cache.shape[0]
    k.require_type(dtype, like="k_cache").require_shape(_AXES, [rows, None, *k_cache.shape[2:]])
    v.require_type(dtype, like="k_cache").require_shape(_AXES, [*k.shape[:3], v_cache.shape[3]])

    batch, block.new_keys, block.kv_heads, block.qk_size = k.shape
    block.v_size = v.shape[3]
    block.paging, block.kv_batch, capacity = check_paging(
        given.get("block_table"), k_cache, None if indirect else batch
    )
    require_at_most(max(capacity, k.shape[1]), MAX_LENGTH, "The length of k or of the cache")
    block.capacity = capacity
    block.kv_lengths_stride = index_stride(given["kv_lengths"], batch)
    block.kv_batch_index_stride = index_stride(given.get("kv_batch_index"), batch)
    for layout in (k_cache, v_cache, k, v):
        setattr(block, f"{layout.name}_strides", Strides(*layout.strides))
    return batch


def _check_rotary(given: Mapping[str, Layout], block: Append) -> None:
    if "rotary_cos" not in given or "rotary_sin" not in given:
        raise ArgumentError("rotary_cos and rotary_sin go together: pass both or neither.")
    cos, sin = given["rotary_cos"], given["rotary_sin"]
    axes = "positions, half of the rotated columns"
    cos.require_type(*FLOAT_TYPES).require_shape(axes, [None, None])
    sin.require_type(cos.dtype, like="rotary_cos").require_shape(axes, cos.shape)
    if 2 * cos.shape[1] > block.qk_size or cos.shape[0] < max(block.capacity, 1):
        raise ArgumentError(
            f"rotary_cos has shape {list(cos.shape)}: it needs a row for each of the cache's "
            f"{block.capacity} positions, and at most {block.qk_size // 2} columns, half of a head."
        )
    block.rotary_positions, block.rotary_pairs = min(cos.shape[0], MAX_COUNT), cos.shape[1]
    block.rotary_element = Element[cos.dtype]
    block.cos_row_stride, block.cos_column_stride = cos.strides
    block.sin_row_stride, block.sin_column_stride = sin.strides


class Appender:
    """Checks one layout of arguments, then launches for any addresses."""

    def __init__(
        self, kernel: Kernel, given: Mapping[str, Layout], interleaved: object, in_sequence: object
    ) -> None:
        block = Append(
            interleaved=check_flag(interleaved, "rotary_interleaved"),
            queries_in_sequence=check_flag(in_sequence, "rotate_q_in_sequence"),
        )
        self._batch = _check_caches(given, block)
        dtype = given["k_cache"].dtype
        self._rotated: Layout | None = None
        if "rotary_cos" in given or "rotary_sin" in given:
            _check_rotary(given, block)
            if q := given.get("q"):
                q.require_type(dtype, like="k_cache")
                q.require_shape(_AXES, [self._batch, None, None, block.qk_size])
                self._rotated = Layout.contiguous("q", q.shape, dtype)
                block.queries, block.heads = q.shape[1:3]
                block.q_strides, block.rotated_q_strides = (
                    Strides(*q.strides),
                    Strides(*self._rotated.strides),
                )
        block.tokens = max(block.queries, block.new_keys, 1)
        require_at_most(self._batch * block.tokens, MAX_COUNT, "The number of new tokens")

        name, constants = append_request(dtype)
        self._launch = kernel.module(name, **constants).function(name).launch
        grid = (self._batch * block.tokens, max(1, min(block.kv_heads + block.heads, _MAX_GRID_Y)), 1)
        self._geometry = grid, (kernel.info(name).exports["threads"], 1, 1), 0
        self._fields = after_addresses(block)

    def run(self, scope: arrays.Scope, addresses: list[int], q: object) -> tuple[object, object]:
        lengths = scope.empty((self._batch,), "int32")
        rotated = scope.empty(self._rotated.shape, self._rotated.dtype) if self._rotated else None
        addresses[_NEW_LENGTHS], addresses[_ROTATED_Q] = lengths.pointer, rotated.pointer if rotated else 0
        self._launch(_pack_addresses(*addresses) + self._fields, *self._geometry, scope.stream)
        return scope.result(rotated) if rotated else q, scope.result(lengths)
