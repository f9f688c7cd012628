"""Checks the arguments of an attention call against each other, before anything is launched."""

from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn import masks, options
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
from ptxwheel.fattn.parameters import Element, Problem, Strides, ceil_div


class Settings(NamedTuple):
    """A call's arguments that are not arrays, as given."""

    scale: object = None
    causal: object = False
    window: object = None
    softcap: object = None
    max_seqlen_q: object = None
    max_seqlen_k: object = None
    num_splits: object = None
    return_lse: object = False
    prepared_shape: tuple[int, ...] | None = None
    v_starts_at_k: bool = False


class Call:
    """A valid call. Its tensors are [batch, length, heads, head size], with a batch of 1 where packed.

    `problem` is its parameter block, but for the addresses and what the plan decides.
    """

    def __init__(self, arrays: Mapping[str, Layout], settings: Settings) -> None:
        self._arrays = arrays
        self.packed_q, self.packed_k = "cu_seqlens_q" in arrays, "cu_seqlens_k" in arrays
        self.paged = "block_table" in arrays
        self.ragged_keys = self.packed_k or self.paged or "kv_lengths" in arrays or "kv_starts" in arrays
        self.problem = Problem()
        self._check_tensors()
        self._check_sequences()
        self._check_outputs(options.check_flag(settings.return_lse, "return_lse"))
        self._check_per_head_vectors()
        queries = options.check_optional_count(settings.max_seqlen_q, "max_seqlen_q")
        keys = options.check_optional_count(settings.max_seqlen_k, "max_seqlen_k")
        self._check_mask(settings.prepared_shape, queries, keys)
        self._estimate_lengths(queries, keys)
        self._check_options(settings)

    @property
    def is_empty(self) -> bool:
        return not (self.problem.output_rows and self.batch)

    def _check_tensors(self) -> None:
        q, k, v = (self._arrays[name] for name in "qkv")
        k.require_type(q.require_type(*TENSOR_TYPES).dtype, like="q")
        v.require_type(q.dtype, like="q")
        q_axes = "total" if self.packed_q else "batch, length"
        k_axes = "pages, page size" if self.paged else "total" if self.packed_k else "batch, length"
        q.require_shape(f"{q_axes}, heads, head size", [None] * (3 + q_axes.count(",")))
        k.require_shape(f"{k_axes}, heads, head size", [None] * (2 + k_axes.count(",")) + [q.shape[-1]])
        v.require_shape(f"{k_axes}, heads, head size", [*k.shape[:-1], None])
        self.q, self.k, self.v = q.padded_to(4), k.padded_to(4), v.padded_to(4)

        heads, kv_heads = q.shape[-2], k.shape[-2]
        if heads and (not kv_heads or heads % kv_heads):
            raise ArgumentError(
                f"q has {heads} heads and k has {kv_heads}: q's must be a multiple of k's. "
                "Tensors are [batch, length, heads, head size]; transpose any that has its heads second."
            )
        p = self.problem
        p.qk_size = options.check_head_size(q.shape[-1], "q's head size", options.MAX_QK_SIZE)
        p.v_size = options.check_head_size(v.shape[-1], "v's head size", options.MAX_V_SIZE)
        require_at_most(self.q.shape[1], MAX_LENGTH, "q's length")
        require_at_most(max(self.k.shape[:2]), MAX_LENGTH, "k's length or batch")
        p.output_rows = self.q.shape[0] * self.q.shape[1] * heads
        require_at_most(p.output_rows, MAX_COUNT // 2, "q's number of tokens times heads")
        p.heads, p.group, p.q_rows, p.kv_rows = (
            heads,
            heads // max(kv_heads, 1),
            self.q.shape[1],
            self.k.shape[1],
        )
        p.q_strides, p.k_strides, p.v_strides = (Strides(*each.strides) for each in (self.q, self.k, self.v))

    def _check_sequences(self) -> None:
        p, given = self.problem, self._arrays.get
        self.batch = self.q.shape[0]
        if boundaries := given("cu_seqlens_q"):
            p.cu_seqlens_q_stride = index_stride(boundaries, None, "batch + 1")
            self.batch = boundaries.shape[0] - 1
            if self.batch < 0:
                raise ArgumentError("cu_seqlens_q is empty: it needs a 0, and then each sequence's end.")
        p.batch = self.batch
        p.cu_seqlens_k_stride = index_stride(given("cu_seqlens_k"), self.batch + 1, "batch + 1")
        for name in ("kv_lengths", "kv_starts", "kv_batch_index"):
            setattr(p, f"{name}_stride", index_stride(given(name), self.batch))

        indirect = "kv_batch_index" in self._arrays
        if indirect and self.packed_k:
            raise ArgumentError("kv_batch_index and cu_seqlens_k both say where the keys are: pass one.")
        if not (indirect or self.packed_k or self.paged):
            self.k.require_shape("batch, length, heads, head size", [self.batch, None, None, None])
        p.paging, p.kv_batch, capacity = check_paging(
            given("block_table"), self.k, None if indirect else self.batch
        )
        require_at_most(capacity, MAX_LENGTH, "block_table's width times the page size")
        p.max_queries, p.max_keys = p.q_rows, capacity

    def _check_outputs(self, return_lse: bool) -> None:
        p = self.problem
        self.out_shape = (*self._arrays["q"].shape[:-1], p.v_size)
        out = self._arrays.get("out") or Layout.contiguous("out", self.out_shape, self.q.dtype)
        axes = "total" if self.packed_q else "batch, length"
        out.require_type(self.q.dtype, like="q").require_shape(f"{axes}, heads, head size", self.out_shape)
        self.out = out.require_writable().padded_to(4)
        p.out_strides = Strides(*self.out.strides)

        lse = Layout.contiguous("lse", (self.q.shape[0], p.heads, p.q_rows), "float32")
        self.lse_shape = lse.shape[self.packed_q :] if return_lse else None
        p.lse_strides = Strides(lse.strides[0], lse.strides[2], lse.strides[1])

    def _check_per_head_vectors(self) -> None:
        p = self.problem
        if sinks := self._arrays.get("sinks"):
            sinks.require_type(*FLOAT_TYPES).require_shape("heads", [p.heads])
            p.sink_stride, p.sink_element = sinks.strides[0], Element[sinks.dtype]
        if slopes := self._arrays.get("alibi_slopes"):
            if len(slopes.require_type("float32").shape) < 2:
                slopes.require_shape("heads", [p.heads])
            else:
                slopes.require_shape("batch, heads", [self.batch, p.heads])
            p.slope_batch_stride, p.slope_head_stride = slopes.padded_to(2).strides

    def _check_mask(
        self, prepared_shape: tuple[int, ...] | None, queries: int | None, keys: int | None
    ) -> None:
        """`queries` and `keys` are the caller's word on the longest sequence."""
        p = self.problem
        self.mask: Layout | None = None
        self.prepared = prepared_shape is not None
        if prepared_shape is not None:
            mask = masks.prepared_values(prepared_shape, self._arrays["mask"], self._arrays["mask classes"])
        elif "mask" in self._arrays:
            mask = masks.check_mask(self._arrays["mask"])
        else:
            return

        # Where only the device knows the lengths, a mask need only cover the longest that the caller names.
        ragged = self.packed_q, self.packed_k or "kv_lengths" in self._arrays
        wanted, hint = [self.batch, p.heads], ""
        fits = [size in (1, full) for size, full in zip(mask.shape, wanted, strict=False)]
        axes = zip(mask.shape[2:], (p.max_queries, p.max_keys), (queries, keys), ragged, "qk", strict=True)
        for size, full, longest, is_ragged, letter in axes:
            wanted.append(min(full, longest) if is_ragged and longest is not None else full)
            fits.append(size in (1, full) or (is_ragged and size >= wanted[-1]))
            if is_ragged and longest is None and not fits[-1]:
                hint += f" If it covers the longest sequence, pass that length as max_seqlen_{letter}."
        if not all(fits):
            raise ArgumentError(
                f"mask has shape {list(mask.shape)}, which does not broadcast to "
                f"[batch, heads, queries, keys] = {wanted}.{hint}"
            )
        rows, columns = mask.shape[2:]
        p.max_queries = p.max_queries if rows == 1 else min(p.max_queries, rows)
        p.max_keys = p.max_keys if columns == 1 else min(p.max_keys, columns)
        self.mask = mask if self.prepared else masks.collapsed(mask)
        p.mask_strides = masks.mask_strides(mask)
        p.class_strides = masks.mask_strides(masks.class_layout(self.mask))

    def _estimate_lengths(self, queries: int | None, keys: int | None) -> None:
        """What to plan for. It steers only speed, so a wrong estimate changes no result."""
        p, sequences = self.problem, max(self.batch, 1)
        self.usual_queries: int = p.q_rows
        if self.packed_q:
            # One long prefill among many decodes is most of the work.
            dominates = queries is not None and 2 * queries >= p.q_rows
            self.usual_queries = min(queries or 0, p.q_rows) if dominates else ceil_div(p.q_rows, sequences)
        usual_keys = ceil_div(p.kv_rows, sequences) if self.packed_k and not self.paged else p.max_keys
        self.usual_keys: int = min(keys or usual_keys, p.max_keys)

    def _check_options(self, settings: Settings) -> None:
        p = self.problem
        scoring = options.check_scoring(settings.scale, settings.softcap, p.qk_size)
        p.unit, p.inverse_unit, p.score_factor = scoring.unit, 1 / scoring.unit, scoring.factor
        p.window_left, p.window_right = options.check_window(settings.window, settings.causal)
        self.forced_splits = options.check_optional_count(settings.num_splits, "num_splits")

        mask_element = (
            Element.prepared if self.prepared else Element[self.mask.dtype if self.mask else "none"]
        )
        self.features = options.Features(
            dtype=self.q.dtype,
            score_form=scoring.form,
            mask=mask_element,
            alibi="alibi_slopes" in self._arrays,
            lower_bound=p.window_left < options.UNLIMITED or "kv_starts" in self._arrays,
            paged=self.paged,
            strided=not all(each.has_vector_rows or 0 in each.shape for each in (self.q, self.k, self.v)),
            v_in_k=settings.v_starts_at_k and p.v_size < p.qk_size and self.v.strides == self.k.strides,
        )
