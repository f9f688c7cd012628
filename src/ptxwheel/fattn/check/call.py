"""Checks the part of an attention call that does not depend on how many queries and keys there are."""

from collections.abc import Mapping, Sequence

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check import formats, options
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.layout import (
    FLOAT_TYPES,
    MAX_LENGTH,
    TENSOR_TYPES,
    ArrayLayout,
    check_paging,
    index_stride,
    require_at_most,
)
from ptxwheel.fattn.check.options import CallOptions, check_dropout
from ptxwheel.fattn.check.scalars import check_seed_array
from ptxwheel.fattn.check.values import check_flag, check_optional_count
from ptxwheel.fattn.prepared_mask import SPARSE_TYPE

MASK_TYPES = ("bool", *FLOAT_TYPES)


class Call:
    """A valid call, apart from the lengths and strides of q, k, v, `out` and the mask, which may vary.

    `arrays` holds the arguments by name. A prepared mask is two of them, "mask" and "mask_classes".
    `check_queries`, `check_keys` and `fit_mask` check what varies, so a runner calls them for each new size.
    """

    def __init__(self, arrays: Mapping[str, ArrayLayout], given: CallOptions, v_starts_at_k: bool) -> None:
        self.arrays = arrays
        self.packed_q, self.packed_k = "cu_seqlens_q" in arrays, "cu_seqlens_k" in arrays
        self.paged = "block_table" in arrays
        self.ragged_keys = self.packed_k or self.paged or "kv_lengths" in arrays or "kv_starts" in arrays
        self.keys_have_no_batch = self.packed_k and not self.paged
        self._check_layouts(given)
        self._check_tensors(*formats.check_kv_format(given.kv_format))
        self._check_sequences()
        self.returns_lse = check_flag(given.return_lse, "return_lse")
        if out := arrays.get("out"):
            out.require_type(self.dtype, like="q")
        self._check_per_head_vectors()
        self._check_options(given)
        self.v_may_be_in_k = (
            v_starts_at_k and self.v_size < self.qk_size and self.k_row.format is self.v_row.format
        )

    def require_query_shape(self, q: ArrayLayout) -> None:
        q.require_shape(_axes(self.packed_q, self.heads_first), [None] * (3 if self.packed_q else 4))

    def require_out_shape(self, out: ArrayLayout, shape: Sequence[int]) -> None:
        out.require_shape(_axes(self.packed_q, self.out_heads_first), shape)

    def require_key_shapes(self, k: ArrayLayout, v: ArrayLayout, batch: int | None) -> None:
        axes = "pages, page size, heads, head size" if self.paged else _axes(self.packed_k, self.heads_first)
        leading = [None] if self.keys_have_no_batch else [batch, None]
        formats.require_row(k, self.k_row)
        k.require_shape(axes, [*leading, None, self.k_width])
        v.require_shape(axes, [*k.shape[:-1], None])
        require_at_most(
            max(k.with_heads_third(self.heads_first).shape[:2]), MAX_LENGTH, "k's length or batch"
        )

    def _check_layouts(self, given: CallOptions) -> None:
        self.heads_first = self.out_heads_first = options.check_heads_first(given.layout, "layout")
        if given.out_layout is not None:
            self.out_heads_first = options.check_heads_first(given.out_layout, "out_layout")
        if self.heads_first and (self.packed_q or self.packed_k or self.paged):
            raise ArgumentError(
                'layout="bhsd" is not for packed or paged tensors: transpose them and leave layout out.'
            )
        if self.out_heads_first and self.packed_q:
            raise ArgumentError('out_layout="bhsd" is not for a packed q, whose result has no batch.')

    def _check_tensors(self, k_format: formats.Format, v_format: formats.Format) -> None:
        q, k, v = self.arrays["q"], self.arrays["k"], self.arrays["v"]
        self.dtype = q.require_type(*TENSOR_TYPES).dtype
        k_format = formats.format_of(k, k_format, self.dtype, "q")
        v_format = formats.format_of(v, v_format, self.dtype, "q")
        self.require_query_shape(q)
        self.q_batch, _, self.heads, _ = q.with_heads_third(self.heads_first).shape  # 1 if q is packed
        self.k_row = formats.row_of_size(k_format, q.shape[-1], "q's head size")
        self.k_width = self.k_row.width
        self.require_key_shapes(k, v, None)
        self.v_row, self.v_width = formats.stored_row(v, v_format), v.shape[-1]
        self.quantised = formats.unless_plain(self.k_row, self.v_row)
        self.k_item_size, self.v_item_size = k.item_size, v.item_size
        self.kv_misalignment = k.misalignment | v.misalignment

        self.kv_heads = k.shape[-3 if self.heads_first else -2]
        if self.heads and (not self.kv_heads or self.heads % self.kv_heads):
            raise ArgumentError(
                f"q has {self.heads} heads and k has {self.kv_heads}: q's must be a multiple of k's. "
                f"The tensors were read as [{_axes(self.packed_q, self.heads_first)}]; see layout=."
            )
        self.group = self.heads // max(self.kv_heads, 1)
        self.qk_size = options.check_head_size(q.shape[-1], "q's head size", options.MAX_QK_SIZE)
        self.v_size = options.check_head_size(self.v_row.size, "v's head size", options.MAX_V_SIZE)

    def _check_sequences(self) -> None:
        given = self.arrays.get
        self.batch = self.q_batch
        self.index_strides = {"cu_seqlens_q": index_stride(given("cu_seqlens_q"), None, "batch + 1")}
        if self.packed_q:
            self.batch = self.arrays["cu_seqlens_q"].shape[0] - 1
            if self.batch < 0:
                raise ArgumentError("cu_seqlens_q is empty: it needs a 0, and then each sequence's end.")
        self.index_strides["cu_seqlens_k"] = index_stride(given("cu_seqlens_k"), self.batch + 1, "batch + 1")
        for name in ("kv_lengths", "kv_starts", "kv_batch_index"):
            self.index_strides[name] = index_stride(given(name), self.batch)

        indirect = "kv_batch_index" in self.arrays
        if indirect and self.packed_k:
            raise ArgumentError("kv_batch_index and cu_seqlens_k both say where the keys are: pass one.")
        # What k's first dimension must be, or None if it is free.
        self.kv_batch = None if indirect or self.packed_k or self.paged else self.batch
        self.paging = check_paging(given("block_table"), self.arrays["k"], None if indirect else self.batch)

    def _check_per_head_vectors(self) -> None:
        self.sinks, self.alibi_slopes = self.arrays.get("sinks"), self.arrays.get("alibi_slopes")
        if self.sinks:
            self.sinks.require_type(*FLOAT_TYPES).require_shape("heads", [self.heads])
        if slopes := self.alibi_slopes:
            if len(slopes.require_type("float32").shape) < 2:
                slopes.require_shape("heads", [self.heads])
            else:
                slopes.require_shape("batch, heads", [self.batch, self.heads])
            self.alibi_slopes = slopes.padded_to(2)
        self.scale_strides = formats.check_scale_arrays(self.arrays, self.batch, self.kv_heads)

    def _check_options(self, given: CallOptions) -> None:
        self.scoring = options.check_scoring(given.scale, given.softcap, self.qk_size)
        self.window_left, self.window_right = options.check_window(given.window, given.causal)
        self.forced_splits = check_optional_count(given.num_splits, "num_splits")
        self.dropout = check_dropout(given.dropout, max(self.qk_size, self.v_size), bool(self.quantised))
        if "seed" in self.arrays:
            check_seed_array(self.arrays["seed"])
        self.features = Features(
            dtype=self.dtype,
            score_form=self.scoring.form,
            mask=self._mask_element(),
            alibi=self.alibi_slopes is not None,
            lower_bound=self.window_left < options.UNLIMITED or "kv_starts" in self.arrays,
            paged=self.paged,
            dropout=self.dropout is not None,
            quantised=self.quantised,
        )

    def _mask_element(self) -> Element:
        """Only fp16 has a faster reader once prepared. The kernels read other types as they do raw masks."""
        mask = self.arrays.get("mask")
        if mask and mask.dtype == "float16" and "mask_classes" in self.arrays:
            return Element.prepared
        if mask and mask.dtype == SPARSE_TYPE and "mask_classes" in self.arrays:
            return Element.sparse
        return Element[mask.require_type(*MASK_TYPES).dtype] if mask else Element.none


def _axes(packed: bool, heads_first: bool) -> str:
    if packed:
        return "total, heads, head size"
    return "batch, heads, length, head size" if heads_first else "batch, length, heads, head size"
