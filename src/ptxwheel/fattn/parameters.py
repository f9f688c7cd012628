"""The kernels' parameter blocks, field for field. Addresses come first, so the rest is packed once."""

from ctypes import Structure, c_float, c_int32, c_int64, c_uint32, c_uint64
from enum import IntEnum
from typing import Any


class Element(IntEnum):
    """As in common/elements.cuh. The names are those of the element types."""

    none = 0
    bool = 1
    float16 = 2
    bfloat16 = 3
    float32 = 4
    prepared = 5


class ScoreForm(IntEnum):
    PLAIN = 0
    PRESCALED = 1
    CAPPED = 2


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Strides(Structure):
    _fields_ = _fields((c_int64, "batch row head column"))


class Divisor(Structure):
    _fields_ = _fields((c_uint32, "value multiplier shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        """Exact for every dividend below 2^31."""
        shift = 31 + (value - 1).bit_length()
        return cls(value, ceil_div(1 << shift, value), shift)


class Paging(Structure):
    _fields_ = _fields(
        (c_int64, "table_batch_stride table_page_stride"), (Divisor, "page_size"), (c_int32, "pages")
    )


class Problem(Structure):
    __slots__ = ()  # or ctypes would take a misspelt field as a new attribute
    _fields_ = _fields(
        (c_uint64, "q k v out lse partials next_work mask mask_classes sinks slopes"),
        (c_uint64, "kv_lengths kv_starts kv_batch_index block_table cu_seqlens_q cu_seqlens_k"),
        (Strides, "q_strides k_strides v_strides out_strides lse_strides mask_strides class_strides"),
        (c_int64, "sink_stride slope_batch_stride slope_head_stride kv_lengths_stride kv_starts_stride"),
        (c_int64, "kv_batch_index_stride cu_seqlens_q_stride cu_seqlens_k_stride output_rows"),
        (Paging, "paging"),
        (c_int32, "batch heads group qk_size v_size q_rows kv_rows kv_batch max_queries max_keys"),
        (c_int32, "window_left window_right sink_element"),
        (c_float, "unit inverse_unit score_factor"),
        (Divisor, "packed_heads"),
        (c_int32, "row_tiles splits streams section_streams works merge_teams"),
        (c_int32, "tma_key_rows ragged_keys tma_output"),
    )


class MaskSource(Structure):
    __slots__ = ()
    _fields_ = _fields(
        (c_uint64, "mask values classes"), (Strides, "strides"), (c_uint32, "heads rows columns")
    )


class Append(Structure):
    __slots__ = ()
    _fields_ = _fields(
        (c_uint64, "q k v rotated_q k_cache v_cache new_lengths"),
        (c_uint64, "cos sin kv_lengths kv_batch_index block_table"),
        (Strides, "q_strides k_strides v_strides rotated_q_strides k_cache_strides v_cache_strides"),
        (c_int64, "cos_row_stride cos_column_stride sin_row_stride sin_column_stride"),
        (c_int64, "kv_lengths_stride kv_batch_index_stride"),
        (Paging, "paging"),
        (c_int32, "tokens queries new_keys heads kv_heads qk_size v_size kv_batch capacity"),
        (c_int32, "rotary_pairs rotary_positions rotary_element interleaved queries_in_sequence"),
    )


def after_addresses(block: Structure) -> bytes:
    """All that follows a block's leading addresses."""
    addresses = sum(field[1] is c_uint64 for field in block._fields_)
    return bytes(block)[8 * addresses :]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
