"""The object that `load_kernel("fattn")` returns."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ptxwheel import arrays
from ptxwheel.arrays import ArrayView
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn import append, launch, masks
from ptxwheel.fattn.call import Call, Settings
from ptxwheel.fattn.layout import VECTOR_BYTES, Layout
from ptxwheel.fattn.masks import PreparedMask
from ptxwheel.fattn.warm import Workload
from ptxwheel.loader.kernel import Kernel, Request

# A cache that is sliced to its length brings a new shape with every token.
_MOST_RUNNERS = 1024

_WRITTEN = frozenset(("out", "k_cache", "v_cache"))
_Runner = TypeVar("_Runner")


class FlashAttention(Kernel):
    """softmax(Q Kᵀ · scale + mask) V, for fp16 and bf16 tensors of [batch, length, heads, head size]."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runners: dict[object, Any] = {}

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: float | None = None,
        causal: bool = False,
        window: Sequence[int] | None = None,
        mask: Any = None,
        softcap: float | None = None,
        sinks: Any = None,
        alibi_slopes: Any = None,
        kv_lengths: Any = None,
        kv_starts: Any = None,
        kv_batch_index: Any = None,
        block_table: Any = None,
        cu_seqlens_q: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        num_splits: int | None = None,
        out: Any = None,
        return_lse: bool = False,
        stream: object = None,
    ) -> Any:
        """Return the output, or (output, log-sum-exp) with `return_lse`, as q's kind of array.

        The call runs on q's device, on `stream` or else q's current one, and does not wait for the GPU.
        The last query is aligned with a sequence's last key. A row that sees no key gives zeros.

        scale: multiplies the scores; 1 / sqrt(head size) by default.
        window: how many keys a query sees (left, right) of its own position; -1 for no limit.
        mask: boolean (true is visible), additive, or prepared; it broadcasts to [batch, heads, Sq, Sk].
        softcap: bounds each scaled score to softcap * tanh(score / softcap).
        sinks: [heads] logits that join the denominator.
        alibi_slopes: fp32 [heads] or [batch, heads].
        kv_starts, kv_lengths: int32 [batch]; a sequence's keys are those from the one up to the other.
        kv_batch_index: int32 [batch]; the row of k and v, or of block_table, that each sequence uses.
        block_table: int32 [batch, pages]; k and v are then [pages, page size, heads, head size].
        cu_seqlens_q, cu_seqlens_k: int32 [batch + 1]; q, or k and v, are then [total, heads, head size].
        max_seqlen_q, max_seqlen_k: the longest sequence, if known; a mask need then be no larger.
        num_splits: how many ways to split the keys; chosen from the shapes by default.
        """
        scope = self.scope_for(q, "q", stream)
        classes = prepared_shape = None
        if type(mask) is PreparedMask:
            mask, classes, prepared_shape = mask.values, mask.classes, tuple(mask.shape)
        if k is None or v is None:
            raise ArgumentTypeError(f"{'k' if k is None else 'v'} must be a GPU array, not None.")
        given = (
            q, k, v, out, None, None, None, mask, classes, sinks, alibi_slopes,
            kv_lengths, kv_starts, kv_batch_index, block_table, cu_seqlens_q, cu_seqlens_k,
        )  # fmt: skip
        views, addresses, layouts = _read(scope, launch.ARRAYS, given)
        if addresses[launch.OUT] and addresses[launch.OUT] in addresses[:3] and 0 not in views["out"].shape:
            raise ArgumentError(
                "out is the same memory as q, k or v, which are still being read: give it its own."
            )
        settings = (
            scale, causal, tuple(window) if type(window) is list else window, softcap, max_seqlen_q,
            max_seqlen_k, num_splits, return_lse, prepared_shape, addresses[1] == addresses[2],
        )  # fmt: skip

        def launcher(kernel: FlashAttention) -> launch.Launcher:
            return launch.Launcher(kernel, kernel._exports, Call(_layouts(views), Settings(*settings)))

        return self._runner(scope, (layouts, settings), launcher).run(scope, addresses, out)

    def prepare_mask(
        self, mask: Any, out: PreparedMask | None = None, *, stream: object = None
    ) -> PreparedMask:
        """Cast a mask to fp16 and find its hidden and clear tiles, once for any number of calls.

        `out` is an earlier result to refill in place, with a mask of any shape that is no larger.
        """
        scope = self.scope_for(mask, "mask", stream)
        return masks.prepare(self.on(scope.device), scope, mask, out)

    def append(
        self,
        k_cache: Any,
        v_cache: Any,
        k: Any,
        v: Any,
        kv_lengths: Any,
        *,
        q: Any = None,
        rotary_cos: Any = None,
        rotary_sin: Any = None,
        rotary_interleaved: bool = True,
        rotate_q_in_sequence: bool = True,
        block_table: Any = None,
        kv_batch_index: Any = None,
        stream: object = None,
    ) -> tuple[Any, Any]:
        """Write k and v into the caches from `kv_lengths` on. Returns (q, the new lengths).

        With `rotary_cos` and `rotary_sin`, [positions, half of the rotated columns], k is rotated for its
        place in the cache, and q is returned rotated: for successive positions from `kv_lengths`, or, without
        `rotate_q_in_sequence`, all for that one. Tokens that do not fit are dropped.
        """
        for name, array in (("v_cache", v_cache), ("k", k), ("v", v), ("kv_lengths", kv_lengths)):
            if array is None:
                raise ArgumentTypeError(f"{name} must be a GPU array, not None.")
        scope = self.scope_for(k_cache, "k_cache", stream)
        given = (
            q, k, v, None, k_cache, v_cache, None,
            rotary_cos, rotary_sin, kv_lengths, kv_batch_index, block_table,
        )  # fmt: skip
        views, addresses, layouts = _read(scope, append.ARRAYS, given)
        settings = rotary_interleaved, rotate_q_in_sequence

        def appender(kernel: FlashAttention) -> append.Appender:
            return append.Appender(kernel, _layouts(views), *settings)

        return self._runner(scope, (layouts, settings), appender).run(scope, addresses, q)

    def modules_for(self, *module_names: str, **options: Any) -> Iterable[Request]:
        """What `warm(dtype="bfloat16", head_size=128, ...)` loads; `Workload` lists the options."""
        if module_names:
            return super().modules_for(*module_names, **options)
        return list(Workload.named(options).requests(self._exports, self.properties))

    @functools.cached_property
    def _exports(self) -> Mapping[str, Mapping[str, int]]:
        return {name: self.info(name).exports for name in self.modules}

    def _runner(
        self, scope: arrays.Scope, key: object, make: Callable[["FlashAttention"], _Runner]
    ) -> _Runner:
        kernel = self.on(scope.device)
        try:
            runner: _Runner | None = kernel._runners.get(key)
        except TypeError:  # an option cannot be hashed, and its check will say what is wrong with it
            return make(kernel)
        if runner is None:
            if len(kernel._runners) >= _MOST_RUNNERS:
                kernel._runners.clear()
            runner = kernel._runners[key] = make(kernel)
        return runner


def _read(
    scope: arrays.Scope, names: Sequence[str | None], given: Sequence[object]
) -> tuple[dict[str, ArrayView], list[int], tuple[object, ...]]:
    """The arrays' views by name, their addresses, and a key for all else about them."""
    views, addresses, layouts = {}, [0] * len(names), []
    for index, array in enumerate(given):
        if array is not None and (name := names[index]):
            views[name] = view = scope.view(array, name, name in _WRITTEN)
            addresses[index] = view[0]
            layouts.append((index, view[1:4], view[0] % VECTOR_BYTES))
    return views, addresses, tuple(layouts)


def _layouts(views: Mapping[str, ArrayView]) -> dict[str, Layout]:
    return {name: Layout.of(view, name) for name, view in views.items()}
