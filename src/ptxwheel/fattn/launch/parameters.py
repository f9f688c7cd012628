"""The kernels' parameter blocks. Each field has the name and the place that it has in the CUDA source.

An address field that holds an argument is named after that argument.
"""

import struct
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from ptxwheel.fattn.check.layout import ArrayLayout, Paging, Strides
from ptxwheel.fattn.integers import ceil_div

# Field types, as `struct` formats.
ADDRESS, INT32, UINT32, INT64, FLOAT32 = "Q", "i", "I", "q", "f"
STRIDES = 4 * INT64
DIVISOR = 3 * UINT32
PAGING = 2 * INT64 + DIVISOR + INT32
NO_STRIDES = (0, 0, 0, 0)


class Section:
    """A run of fields, which can be packed apart from the rest of its block.

    Each group is a type and the names of its fields. A type of several values takes a tuple.
    `pack_in_order` takes every value by position, with tuples flattened, and is the quick way.
    """

    def __init__(self, *groups: tuple[str, str]) -> None:
        self.types = {name: kind for kind, names in groups for name in names.split()}
        layout = struct.Struct("<" + "".join(self.types.values()))
        self.size, self.pack_in_order = layout.size, layout.pack

    def pack(self, **values: Any) -> bytes:
        if values.keys() != self.types.keys():
            raise TypeError(f"Fields missing or unknown: {sorted(values.keys() ^ self.types.keys())}")
        flat = []
        for name, kind in self.types.items():
            if len(kind) == 1:
                flat.append(values[name])
            else:
                flat += values[name]
        return self.pack_in_order(*flat)

    @property
    def places(self) -> Mapping[str, int]:
        """Each field's number, counting from 0."""
        return {name: place for place, name in enumerate(self.types)}


def packer(*sections: Section, packed: Container[Section]) -> Callable[..., bytes]:
    """Like `pack_in_order` for successive sections, but it takes each of `packed` as one `bytes`."""
    kinds = (f"{each.size}s" if each in packed else "".join(each.types.values()) for each in sections)
    return struct.Struct("<" + "".join(kinds)).pack


class ParameterBlock:
    """The sections of one struct, in order. The struct has no gaps between its fields."""

    def __init__(self, struct_name: str, *sections: Section) -> None:
        self.struct_name, self.sections = struct_name, sections
        used = sum(section.size for section in sections)
        self.padding = bytes(-used % 8)  # up to the alignment of an address
        self.size = used + len(self.padding)

    def fields(self) -> Iterator[tuple[str, int, int]]:
        """The name, offset and size of each field."""
        offset = 0
        for section in self.sections:
            for name, kind in section.types.items():
                size = struct.calcsize("<" + kind)
                yield name, offset, size
                offset += size


# Problem, in common/problem.cuh.
TENSORS = Section((ADDRESS, "q k v out lse partials next_item"))
OPTIONAL_ARRAYS = Section(
    (ADDRESS, "mask_classes mask sinks alibi_slopes"),
    (ADDRESS, "kv_lengths kv_starts kv_batch_index block_table cu_seqlens_q cu_seqlens_k descends"),
)
KEYS = Section((STRIDES, "k_strides v_strides"), (INT32, "kv_rows kv_batch max_queries max_keys"))
MASK = Section((STRIDES, "mask_strides class_strides"))
QUERY_STRIDES = Section((STRIDES, "q_strides out_strides lse_strides"))
VECTOR_STRIDES = Section(
    (INT64, "sink_stride slope_batch_stride slope_head_stride kv_lengths_stride kv_starts_stride"),
    (INT64, "kv_batch_index_stride cu_seqlens_q_stride cu_seqlens_k_stride"),
)
OUTPUT_ROWS = Section((INT64, "output_rows"))
SHAPES = Section((PAGING, "paging"), (INT32, "batch heads group qk_size v_size"))
QUERY_ROWS = Section((INT32, "q_rows"))
OPTIONS = Section(
    (INT32, "window_left window_right sink_element ragged_keys clears_padding"),
    (FLOAT32, "unit log2_unit inverse_unit score_factor"),
)
CALL_SECTIONS = QUERY_STRIDES, VECTOR_STRIDES, OUTPUT_ROWS, SHAPES, QUERY_ROWS, OPTIONS
SCHEDULE = Section(
    (DIVISOR, "packed_heads"),
    (INT32, "row_tiles splits key_ranges section_ranges work_items merge_teams"),
    (INT32, "tile_rows pairs_tiles tma_key_rows tma_output"),
)
PROBLEM = ParameterBlock("Problem", TENSORS, OPTIONAL_ARRAYS, KEYS, MASK, *CALL_SECTIONS, SCHEDULE)

# Dropout, in common/dropout.cuh.
DROPOUT_FIELDS = Section((ADDRESS, "seed_array seed"), (UINT32, "threshold"), (FLOAT32, "keep_scale"))
DROPOUT = ParameterBlock("Dropout", DROPOUT_FIELDS)

# CacheScales, in quantised/formats.cuh.
HEAD_SCALE = Section(
    (ADDRESS, "array"), (INT64, "batch_stride head_stride"), (FLOAT32, "number"), (INT32, "unused")
)
CACHE_SCALES = ParameterBlock("CacheScales", Section(("".join(HEAD_SCALE.types.values()), "k v")))

# Results, in merge_results.cu: this header, and then a Result for the merged arrays and for each part.
RESULTS_HEADER = Section((INT32, "queries heads size rows count unused"))
RESULT_ADDRESSES = Section((ADDRESS, "out lse"))
RESULT_FIELDS = Section((STRIDES, "out_strides lse_strides"), (INT64, "element"))
RESULT = ParameterBlock("Result", RESULT_ADDRESSES, RESULT_FIELDS)

# MaskSource, in prepare_mask.cu.
MASK_SOURCE_FIELDS = Section(
    (ADDRESS, "mask values classes"),
    (STRIDES, "strides"),
    (UINT32, "heads rows columns"),
    (INT32, "value_element"),
)
MASK_SOURCE = ParameterBlock("MaskSource", MASK_SOURCE_FIELDS)

# Append, in append.cu.
APPEND_ADDRESSES = Section(
    (ADDRESS, "q k v rotated_q k_cache v_cache new_lengths"),
    (ADDRESS, "rotary_cos rotary_sin kv_lengths kv_batch_index block_table"),
)
APPEND_FIELDS = Section(
    (STRIDES, "q_strides k_strides v_strides rotated_q_strides k_cache_strides v_cache_strides"),
    (INT64, "cos_row_stride cos_column_stride sin_row_stride sin_column_stride"),
    (INT64, "kv_lengths_stride kv_batch_index_stride"),
    (PAGING, "paging"),
    (INT32, "tokens queries new_keys heads kv_heads qk_size v_size kv_batch capacity"),
    (INT32, "rotary_pairs rotary_positions rotary_element interleaved queries_in_sequence"),
)
APPEND = ParameterBlock("Append", APPEND_ADDRESSES, APPEND_FIELDS)


def divisor(value: int) -> tuple[int, int, int]:
    """A value with the multiplier and the shift that divide by it, exactly for every dividend below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def lse_strides(lse: ArrayLayout) -> Strides:
    """Those of [batch, heads, length], in the order of a tensor's."""
    by_batch, by_head, by_row = lse.strides
    return by_batch, by_row, by_head, 0


def paging_fields(paging: Paging | None) -> tuple[int, ...]:
    if paging is None:
        return (0,) * len(PAGING)
    page_size = divisor(max(paging.page_size, 1))
    return paging.table_batch_stride, paging.table_page_stride, *page_size, paging.pages
