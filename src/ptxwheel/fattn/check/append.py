"""Checks the arguments of `append`."""

from collections.abc import Mapping

from ptxwheel.arrays import ArrayView
from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check import formats, overlap
from ptxwheel.fattn.check.arguments import remember
from ptxwheel.fattn.check.layout import (
    FLOAT_TYPES,
    MAX_COUNT,
    MAX_LENGTH,
    TENSOR_TYPES,
    ArrayLayout,
    check_paging,
    index_stride,
    require_at_most,
)
from ptxwheel.fattn.check.scalars import Scalars
from ptxwheel.fattn.check.values import check_flag

_AXES = "batch, length, heads, head size"
_TENSORS = "k_cache", "v_cache", "k", "v"


class AppendCall:
    """A valid call of `append`. `q` is None unless it is to be rotated."""

    def __init__(
        self,
        arrays: Mapping[str, ArrayLayout],
        interleaved: object,
        in_sequence: object,
        kv_format: object = None,
    ) -> None:
        self.arrays = arrays
        self.interleaved = check_flag(interleaved, "rotary_interleaved")
        self.queries_in_sequence = check_flag(in_sequence, "rotate_q_in_sequence")
        self._check_formats(*formats.check_kv_format(kv_format))
        self._check_caches()
        self.rotates = "rotary_cos" in arrays or "rotary_sin" in arrays
        if self.rotates:
            self._check_rotary()
        self.q = arrays.get("q") if self.rotates else None
        self.queries = self.heads = 0
        if self.q:
            self.q.require_type(self.dtype, like="k")
            self.q.require_shape(_AXES, [self.batch, None, None, self.qk_size])
            self.queries, self.heads = self.q.shape[1:3]
        self.tokens = max(self.queries, self.new_keys, 1)
        require_at_most(self.batch * self.tokens, MAX_COUNT, "The number of new tokens")

    def _check_formats(self, k_format: formats.Format, v_format: formats.Format) -> None:
        k_cache, v_cache, k, v = (self.arrays[name] for name in _TENSORS)
        model = k_cache if k_cache.dtype in TENSOR_TYPES else k  # the others must have its type
        self.dtype = model.require_type(*TENSOR_TYPES).dtype
        rows = []
        for cache, new, named in ((k_cache, k, k_format), (v_cache, v, v_format)):
            kind = formats.format_of(cache, named, self.dtype, model.name)
            new.require_type(self.dtype, like=model.name).require_shape(_AXES, [None] * 4)
            rows.append(formats.row_of_size(kind, new.shape[3], f"{new.name}'s head size"))
            formats.require_row(cache, rows[-1])
        self.rows, self.quantised = rows, formats.unless_plain(*rows)

    def _check_caches(self) -> None:
        given = self.arrays
        k_cache, v_cache, k, v = (given[name] for name in _TENSORS)
        cache_axes = "pages, page size, heads, head size" if "block_table" in given else _AXES
        k_cache.require_shape(cache_axes, [None] * 4).require_writable()
        v_cache.require_shape(cache_axes, [*k_cache.shape[:3], None]).require_writable()
        indirect = "kv_batch_index" in given
        rows = None if indirect or "block_table" in given else k_cache.shape[0]
        k.require_shape(
            _AXES, [rows, None, k_cache.shape[2], formats.stored_row(k_cache, self.rows[0].format).size]
        )
        v.require_shape(_AXES, [*k.shape[:3], formats.stored_row(v_cache, self.rows[1].format).size])

        self.batch, self.new_keys, self.kv_heads, self.qk_size = k.shape
        self.v_size = v.shape[3]
        self.paging = check_paging(given.get("block_table"), k_cache, None if indirect else self.batch)
        self.sequences = self.paging.sequences if self.paging else k_cache.shape[0]
        self.capacity = self.paging.capacity if self.paging else k_cache.shape[1]
        require_at_most(max(*k_cache.shape[:2], self.new_keys), MAX_LENGTH, "The length of k or of the cache")
        self.scale_strides = formats.check_scale_arrays(given, self.batch, self.kv_heads)
        self.kv_lengths_stride = index_stride(given["kv_lengths"], self.batch)
        self.kv_batch_index_stride = index_stride(given.get("kv_batch_index"), self.batch)

    def _check_rotary(self) -> None:
        if "rotary_cos" not in self.arrays or "rotary_sin" not in self.arrays:
            raise ArgumentError("rotary_cos and rotary_sin go together: pass both or neither.")
        cos, sin = self.arrays["rotary_cos"], self.arrays["rotary_sin"]
        axes = "positions, half of the rotated columns"
        cos.require_type(*FLOAT_TYPES).require_shape(axes, [None, None])
        sin.require_type(cos.dtype, like="rotary_cos").require_shape(axes, cos.shape)
        if 2 * cos.shape[1] > self.qk_size or cos.shape[0] < max(self.capacity, 1):
            raise ArgumentError(
                f"rotary_cos has shape {list(cos.shape)}: it needs a row for each of the cache's "
                f"{self.capacity} positions, and at most {self.qk_size // 2} columns, half of a head."
            )


class CacheOverlaps:
    """Refuses caches that share memory with each other or with what `append` reads, for one call's layouts.

    k and v may be views of the caches, since only the GPU knows which positions are written.
    """

    def __init__(self, call: AppendCall, views: Mapping[str, ArrayView]) -> None:
        self._call = call
        others = [name for name in views if name not in _TENSORS and (name != "q" or call.q)]
        self._zones = [
            (cache, name, *zone)
            for cache, names in (("k_cache", ["v_cache", *others]), ("v_cache", others))
            for name, zone in zip(
                names, overlap.danger_zones(views[cache], [views[each] for each in names]), strict=True
            )
        ]
        self._apart: dict[object, bool] = {}  # caches that interleave would be searched for every token

    def refuse(self, views: Mapping[str, ArrayView], scalars: Scalars | None) -> None:
        for cache, name, low, high in self._zones:
            distance = views[name].pointer - views[cache].pointer
            if not low < distance < high or (cache, name, distance) in self._apart:
                continue
            if name != "v_cache":
                overlap.require_apart(views[cache], cache, views[name], name)
            elif self._writes_v_as_part_of_k(views, scalars or Scalars()):
                continue  # which depends on more than the distance
            elif not self._share_a_pool(views) and overlap.overlap(views[cache], views[name]):
                raise ArgumentError(
                    "k_cache and v_cache are the same memory, wholly or in part, so keys and values would "
                    "overwrite each other: give each its own. If V is K's first columns, pass those columns "
                    "of k as v, with K's format and scale and no rotary tables."
                )
            remember(self._apart, (cache, name, distance), True)

    def _share_a_pool(self, views: Mapping[str, ArrayView]) -> bool:
        """Whether V's pages are K's, some pages on, as in transformers, whose table keeps them apart."""
        k_cache, v_cache = self._call.arrays["k_cache"], self._call.arrays["v_cache"]
        distance = views["v_cache"].pointer - views["k_cache"].pointer
        if not self._call.paging or k_cache.strides != v_cache.strides:
            return False
        page = k_cache.strides[0]
        return distance != 0 and page != 0 and distance % page == 0

    def _writes_v_as_part_of_k(self, views: Mapping[str, ArrayView], scalars: Scalars) -> bool:
        """Whether both writes store the same bytes, as in latent attention."""
        call = self._call

        def start_of(name: str) -> object:
            return (views[name].pointer, call.arrays[name].strides) if name in views else None

        return (
            all(start_of(f"k{part}") == start_of(f"v{part}") for part in ("_cache", "", "_scale"))
            and scalars.k_scale == scalars.v_scale
            and call.rows[0].format is call.rows[1].format
            and call.v_size <= call.qk_size
            and not call.rotates
        )
