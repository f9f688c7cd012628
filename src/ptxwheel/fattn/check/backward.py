"""Checks a backward call: the forward call's arguments, its results and their gradients."""

import difflib
from collections.abc import Mapping

from ptxwheel.arrays import ArrayView
from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import check_keys
from ptxwheel.fattn.check.layout import ArrayLayout, layouts_of
from ptxwheel.fattn.check.mask_layout import Mask, check_prepared_mask, check_raw_mask, fit_mask
from ptxwheel.fattn.check.options import MAX_BACKWARD_SIZE, CallOptions
from ptxwheel.fattn.check.queries import check_queries
from ptxwheel.fattn.check.values import check_flag, check_optional_count

ARRAY_OPTIONS = ("mask", "sinks", "alibi_slopes", "kv_lengths", "kv_starts", "cu_seqlens_q", "cu_seqlens_k")
_CALL_OPTIONS = ("scale", "causal", "window", "softcap", "layout", "out_layout", "dropout")
PLAIN_OPTIONS = (*_CALL_OPTIONS, "max_seqlen_q", "max_seqlen_k")
_IGNORED_OPTIONS = ("return_lse", "num_splits")
_TAKEN_OPTIONS = frozenset((*ARRAY_OPTIONS, *PLAIN_OPTIONS, *_IGNORED_OPTIONS, "seed"))

_DEQUANTISE = "train with k and v in q's type"
_REMEDIES = {
    "kv_format": _DEQUANTISE,
    "k_scale": _DEQUANTISE,
    "v_scale": _DEQUANTISE,
    "block_table": "gather each sequence's pages into plain or packed k and v",
    "kv_batch_index": "pass k[kv_batch_index] and v[kv_batch_index] to both passes",
}


def check_option_names(options: Mapping[str, object]) -> None:
    for name in sorted(options.keys() - _TAKEN_OPTIONS):
        if name not in _REMEDIES:
            hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, _TAKEN_OPTIONS, 1))
            raise ArgumentError(
                f"backward has no option {name!r}.{hint} Pass the options that the forward call had."
            )
        if options[name] is not None:
            raise UnsupportedError(f"The backward pass does not take {name}: {_REMEDIES[name]}.")


def require_trainable_heads(qk_size: int, v_size: int) -> None:
    for name, size in (("q", qk_size), ("v", v_size)):
        if size > MAX_BACKWARD_SIZE:
            raise UnsupportedError(
                f"{name}'s head size is {size}, and the backward pass takes up to {MAX_BACKWARD_SIZE}: "
                "train this layer with another implementation of attention."
            )


class BackwardCall(Call):
    """A valid backward call. Unlike a forward one, it also fixes the shapes of q, k, v and the mask.

    `out`, `d_out` and the three gradients are [batch, length, heads, head size]. `lse` and `d_lse` are
    [batch, heads, length].
    """

    def __init__(
        self,
        views: Mapping[str, ArrayView],
        options: Mapping[str, object],
        prepared_shape: tuple[int, ...] | None,
        deterministic: object,
        return_d_sinks: object,
    ) -> None:
        arrays = layouts_of(views)
        for name in ("k", "v"):
            if arrays[name].dtype.startswith(("float8", "uint8")):
                raise UnsupportedError(
                    f"{name} is {arrays[name].dtype}, and the backward pass does not take a quantised "
                    f"cache: {_DEQUANTISE}."
                )
        given = CallOptions(**{name: options[name] for name in _CALL_OPTIONS if name in options})
        # `Call` would take `out` for an array to write.
        inputs = {name: layout for name, layout in arrays.items() if name != "out"}
        super().__init__(inputs, given._replace(return_lse=True), v_starts_at_k=False)
        longest = check_optional_count(options.get("max_seqlen_q"), "max_seqlen_q")
        self.queries = check_queries(self, views["q"], None, longest)
        require_trainable_heads(self.qk_size, self.v_size)
        self._check_results(arrays)
        self._check_keys_and_mask(views, options.get("max_seqlen_k"), prepared_shape)
        self.deterministic = check_flag(deterministic, "deterministic")
        self.returns_d_sinks = check_flag(return_d_sinks, "return_d_sinks")
        if self.returns_d_sinks and not self.sinks:
            raise ArgumentError("return_d_sinks is set, but the call has no sinks: pass sinks= too.")
        self.dq, self.dk, self.dv = (
            ArrayLayout.contiguous(name, arrays[name].shape, self.dtype).with_heads_third(self.heads_first)
            for name in "qkv"
        )

    def _check_results(self, arrays: Mapping[str, ArrayLayout]) -> None:
        out_shape, lse_shape = self.queries.out_shape, self.queries.lse_shape

        def like_out(name: str) -> ArrayLayout:
            _require_result_shape(arrays[name].require_type(self.dtype, like="q"), out_shape, "output")
            return arrays[name].with_heads_third(self.out_heads_first)

        def like_lse(name: str) -> ArrayLayout:
            _require_result_shape(arrays[name].require_type("float32"), lse_shape, "log-sum-exp")
            return arrays[name].padded_to(3)

        self.out, self.d_out, self.lse = like_out("out"), like_out("d_out"), like_lse("lse")
        self.d_lse = like_lse("d_lse") if "d_lse" in arrays else None

    def _check_keys_and_mask(
        self, views: Mapping[str, ArrayView], max_seqlen_k: object, prepared_shape: tuple[int, ...] | None
    ) -> None:
        self.max_seqlen_k = check_optional_count(max_seqlen_k, "max_seqlen_k")
        self.keys = check_keys(self, views["k"], views["v"])
        self.features = self.features._replace(strided=self.queries.strided or self.keys.strided)
        self.mask: Mask | None = None
        self.max_queries, self.max_keys = self.queries.rows, self.keys.capacity
        if "mask" in views:
            if prepared_shape is None:
                self.mask = check_raw_mask(views["mask"]).classify()
            else:
                self.mask = check_prepared_mask(prepared_shape, views["mask"], views["mask_classes"], "mask")
            self.max_queries, self.max_keys = fit_mask(
                self, self.mask, self.queries, self.max_keys, self.max_seqlen_k
            )


def _require_result_shape(array: ArrayLayout, shape: tuple[int, ...] | None, result: str) -> None:
    if array.shape != shape:
        raise ArgumentError(
            f"{array.name} has shape {list(array.shape)} and must be {list(shape or ())}, like the forward "
            f"call's {result}: give both calls the same q, v and layouts."
        )
