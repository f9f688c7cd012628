"""The object that `load_kernel("fattn")` returns.

Only what a repeated call runs is imported here. The rest is imported by the first call that needs it, so that
a start pays for nothing else.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.arguments import NamedArrays, remember, typed, view_all
from ptxwheel.fattn.check.scalars import split_scalars
from ptxwheel.fattn.check.values import check_integer
from ptxwheel.fattn.integers import VECTOR_BYTES
from ptxwheel.fattn.prepared_mask import PreparedMask
from ptxwheel.loader.kernel import Kernel, Request
from ptxwheel.targets import VULKAN

if TYPE_CHECKING:
    from ptxwheel.fattn.check.call import Call
    from ptxwheel.fattn.keywords import BackwardOptions, WarmOptions
    from ptxwheel.fattn.launch.append import Appender
    from ptxwheel.fattn.launch.attention import Runner
    from ptxwheel.fattn.launch.backward import BackwardPass
    from ptxwheel.fattn.launch.merge import Merger
    from ptxwheel.fattn.launch.modules import Functions
    from ptxwheel.fattn.planning.backward import BackwardPlan
    from ptxwheel.fattn.planning.overrides import Choice
    from ptxwheel.fattn.planning.plan import Plan
    from ptxwheel.fattn.planning.planner import Planner
    from ptxwheel.loader.warming import Warming


class FlashAttention(Kernel):
    """softmax(Q Kᵀ · scale + mask) V, for fp16 and bf16 tensors of [batch, length, heads, head size]."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runners: dict[object, Runner] = {}
        self._appenders: dict[object, Appender] = {}
        self._mergers: dict[object, Merger] = {}
        if self.arch == VULKAN:
            from ptxwheel.fattn.vulkan.functions import ShaderFunctions

            self._functions = shaders = ShaderFunctions(self)
            self.scope_for = shaders.scope_for
        self._choice: Choice | None = None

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
        layout: str = "bshd",
        out_layout: str | None = None,
        dropout: float | None = None,
        seed: Any = None,
        kv_format: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        stream: object = None,
    ) -> Any:
        """Return the output, or (output, log-sum-exp) with `return_lse`, as q's kind of array.

        The call runs on q's device, on `stream` or else q's current one, and does not wait for the GPU.
        The last query is aligned with a sequence's last key. A row that sees no key gives zeros,
        and a sequence whose lengths or indices are out of range gives NaN.

        scale: multiplies the scores; 1 / sqrt(head size) by default.
        window: how many keys a query sees (left, right) of its own position; -1 for no limit.
        mask: boolean (true is visible), additive, or prepared; it broadcasts to [batch, heads, Sq, Sk].
        softcap: bounds each scaled score to softcap * tanh(score / softcap).
        sinks: [heads] logits that join the denominator.
        alibi_slopes: fp32 [heads] or [batch, heads].
        kv_starts, kv_lengths: int32 [batch]; where each sequence's keys begin and end.
        kv_batch_index: int32 [batch]; the row of k and v, or of block_table, that each sequence uses.
        block_table: int32 [batch, pages]; k and v are then [pages, page size, heads, head size].
        cu_seqlens_q, cu_seqlens_k: int32 [batch + 1]; q, or k and v, are then [total, heads, head size].
        max_seqlen_q, max_seqlen_k: the longest sequence, if known; a mask need then be no larger.
        num_splits: how many ways to split the keys; chosen from the shapes by default.
        layout: "bhsd" if q, k and v are [batch, heads, length, head size].
        out_layout: the same for the output, which by default follows `layout`.
        dropout, seed: the probability of dropping a weight, and an int or an int64 array of one element.
        kv_format: "q8_0" or "q4_0" if k and v are uint8 that hold ggml's blocks, or a pair for K and V.
        k_scale, v_scale: what the values of an fp8 cache are multiplied by; a number or fp32 [kv heads].
        """
        scope = self.scope_for(q, "q", stream)
        try:
            q_view, k_view, v_view = scope.view(q, "q"), scope.view(k, "k"), scope.view(v, "v")
            optional = optional_key = out_view = prepared_shape = scalars = None
            # This chain is the quickest way to see that all of them are absent.
            if not (
                out is mask is sinks is alibi_slopes is kv_lengths is kv_starts is kv_batch_index
                is block_table is cu_seqlens_q is cu_seqlens_k is seed is k_scale is v_scale is None
            ):  # fmt: skip
                classes = None
                if type(mask) is PreparedMask:
                    mask, classes, prepared_shape = mask.values, mask.classes, tuple(mask.shape)
                given: NamedArrays = (
                    ("out", out), ("mask", mask), ("mask_classes", classes), ("sinks", sinks),
                    ("alibi_slopes", alibi_slopes), ("kv_lengths", kv_lengths), ("kv_starts", kv_starts),
                    ("kv_batch_index", kv_batch_index), ("block_table", block_table),
                    ("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k),
                )  # fmt: skip
                if not seed is k_scale is v_scale is None:
                    scalars, scalar_arrays = split_scalars(seed, k_scale, v_scale)
                    given += scalar_arrays
                optional, optional_key = view_all(scope, given)
                out_view = optional.pop("out", None)
                if block_table is not None:
                    optional_key += (k_view.shape,)  # a paged cache does not grow
            if max_seqlen_q is not None:
                max_seqlen_q = check_integer(max_seqlen_q, "max_seqlen_q", 0)
            if max_seqlen_k is not None:
                max_seqlen_k = check_integer(max_seqlen_k, "max_seqlen_k", 0)
            if type(window) is list:
                window = tuple(window)
            if type(kv_format) is list:
                kv_format = tuple(kv_format)
            options = (
                scale, causal, window, softcap, num_splits, return_lse, layout, out_layout, dropout,
                kv_format,
            )  # fmt: skip

            # The key holds all that `Call` depends on, and so no length or stride of q, k, v, out or a mask.
            # It holds the types of the numbers, as `typed` would, but without a call for each.
            q_shape, k_address, v_address = q_view.shape, k_view.pointer, v_view.pointer
            try:
                heads_axis = -2 if layout == "bshd" else -3
                key: object = (
                    scope.device, options, optional_key, q_view.dtype, k_view.dtype, v_view.dtype,
                    q_shape[0] if cu_seqlens_q is None else None, q_shape[heads_axis], q_shape[-1],
                    k_view.shape[heads_axis], v_view.shape[-1],
                    q_view.pointer % VECTOR_BYTES, k_address % VECTOR_BYTES, v_address % VECTOR_BYTES,
                    k_address == v_address, type(scale), type(causal), type(softcap), type(num_splits),
                    type(return_lse), type(dropout), window is None or typed(window),
                )  # fmt: skip
                runner = self._runners.get(key)
            except (TypeError, IndexError):  # `Call` will name the unhashable option or the wrong shape
                key = runner = None
            if runner is None:
                from ptxwheel.fattn.check.call import Call
                from ptxwheel.fattn.check.layout import layouts_of
                from ptxwheel.fattn.check.options import CallOptions

                views = {"q": q_view, "k": k_view, "v": v_view, **(optional or {})}
                layouts = layouts_of(views if out_view is None else {**views, "out": out_view})
                call = Call(layouts, CallOptions(*options), k_address == v_address)
                runner = remember(self._runners, key, self.on(scope.device)._runner_for(call, self._choice))

            result, lse = runner.run(
                scope, q_view, k_view, v_view, optional, out_view, max_seqlen_q, max_seqlen_k, prepared_shape,
                scalars,
            )  # fmt: skip
            if out is None:
                out = scope.result(result)
            return out if lse is None else (out, scope.result(lse))
        finally:
            scope.close()

    def _runner_for(self, call: "Call", choice: "Choice | None") -> "Runner":
        """What plans and launches a checked call on this object's device."""
        from ptxwheel.fattn.launch.attention import Runner

        return Runner(self._functions, self.planner, call, choice)

    def _functions_on(self, device: object) -> "Functions":
        return self.on(device)._functions

    @functools.cached_property
    def _functions(self) -> "Functions":
        from ptxwheel.fattn.launch.modules import Functions

        return Functions(self)

    def backward(
        self,
        d_out: Any,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        *,
        d_lse: Any = None,
        deterministic: bool = False,
        return_d_sinks: bool = False,
        stream: object = None,
        **options: "Unpack[BackwardOptions]",
    ) -> tuple[Any, ...]:
        """Return (dq, dk, dv), given the output's gradient and a forward call's arguments and results.

        `options` are those of the forward call. `out` and `d_out` follow its `out_layout`.

        d_lse: the gradient of the log-sum-exp, if the loss depends on it.
        deterministic: gives the same bits each time, and may be slower.
        return_d_sinks: also returns the gradient of `sinks`, as fp32 [heads].
        """
        given = {"d_out": d_out, "q": q, "k": k, "v": v, "out": out, "lse": lse, "d_lse": d_lse}
        with self.scope_for(q, "q", stream) as scope:
            return self.on(scope.device)._backward.run(scope, given, options, deterministic, return_d_sinks)

    @functools.cached_property
    def _backward(self) -> "BackwardPass":
        from ptxwheel.fattn.launch.backward import BackwardPass

        self.planner.require_backward()
        return BackwardPass(self, self.planner.exports, self.planner.table, self._choice)

    def prepare_mask(
        self, mask: Any, out: PreparedMask | None = None, *, stream: object = None
    ) -> PreparedMask:
        """Copy a mask and find its hidden and clear tiles, once for any number of calls.

        No value is rounded. The kernels read a mask fastest if it was prepared from booleans or fp16.
        `out` is an earlier result to refill in place, with a mask of any shape that is no larger, and of
        a type that its values can hold.
        """
        from ptxwheel.fattn.launch.prepare_mask import prepare

        with self.scope_for(mask, "mask", stream) as scope:
            return prepare(self._functions_on(scope.device), scope, mask, out)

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
        kv_format: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
    ) -> tuple[Any, Any]:
        """Write k and v into the caches from `kv_lengths` on. Returns (q, the new lengths).

        `rotary_cos` and `rotary_sin` are [positions, half of the rotated columns]. With them, k is rotated
        for its place in the cache, and the q that is returned is a rotated copy. Its queries take successive
        positions from `kv_lengths`, or all that one position if `rotate_q_in_sequence` is false.
        A sequence whose tokens do not all fit gets the length -1, for which attention gives NaN.
        With `kv_format` or fp8 caches, k and v are quantised last.
        """
        for name, array in (("v_cache", v_cache), ("k", k), ("v", v), ("kv_lengths", kv_lengths)):
            if array is None:
                raise ArgumentTypeError(f"{name} must be a GPU array, not None.")
        given: NamedArrays = (
            ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v), ("kv_lengths", kv_lengths),
            ("q", q), ("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin),
            ("block_table", block_table), ("kv_batch_index", kv_batch_index),
        )  # fmt: skip
        scalars = None
        if not k_scale is v_scale is None:
            scalars, scalar_arrays = split_scalars(None, k_scale, v_scale)
            given += scalar_arrays
        options = (
            rotary_interleaved,
            rotate_q_in_sequence,
            tuple(kv_format) if type(kv_format) is list else kv_format,
        )
        with self.scope_for(k_cache, "k_cache", stream) as scope:
            views, layouts_key = view_all(scope, given)
            try:
                key: object = scope.device, layouts_key, options, *map(type, options)
                appender = self._appenders.get(key)
            except TypeError:  # an unhashable option, which `AppendCall` explains
                key = appender = None
            if appender is None:
                from ptxwheel.fattn.check.append import AppendCall
                from ptxwheel.fattn.check.layout import layouts_of
                from ptxwheel.fattn.launch.append import Appender

                call = AppendCall(layouts_of(views), *options)
                appender = remember(
                    self._appenders, key, Appender(self._functions_on(scope.device), call, views)
                )
            return appender.run(scope, views, q, scalars)

    def merge(
        self, outs: Sequence[Any], lses: Sequence[Any], *, layout: str = "bshd", stream: object = None
    ) -> tuple[Any, Any]:
        """Join the outputs and log-sum-exps of the same queries over disjoint keys. Returns (out, lse).

        A row whose log-sum-exp is infinite saw no key, and adds nothing. The result has the first
        output's type. Give sinks to only one of the calls that make the parts.
        """
        from ptxwheel.fattn.launch import merge

        return merge.run(self, self._functions_on, self._mergers, outs, lses, layout, stream)

    def override(
        self,
        *,
        family: str | None = None,
        module: str | None = None,
        rows: int | None = None,
        slots: int | None = None,
        splits: int | None = None,
        cluster: int | None = None,
    ) -> None:
        """Make these decisions for the planner, in every later call through this object that can use them.

        This is for tests and experiments. With no arguments, the planner decides everything again.
        The backward pass follows one of its own modules, and uses wgmma only in that family.
        """
        from ptxwheel.fattn.planning.overrides import Choice
        from ptxwheel.fattn.planning.tiles import FAMILIES

        if family not in (None, *FAMILIES):
            raise ArgumentError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
        if module is not None:
            self.info(module)
        for name, count in (("rows", rows), ("slots", slots), ("splits", splits), ("cluster", cluster)):
            if count is not None:
                check_integer(count, name, 1)
        choice = Choice(family, module, rows, slots, splits, cluster)
        self._choice = choice if any(choice) else None
        self._runners.clear()
        vars(self).pop("_backward", None)

    @property
    def plans(self) -> "list[Plan]":
        """The plans of recent calls through this object. Their fields may change between releases."""
        return [plan for runner in list(self._runners.values()) for plan in runner.plans]

    @property
    def backward_plans(self) -> "list[BackwardPlan]":
        """The same for recent calls of `backward` on this object's device."""
        return self._backward.plans

    @functools.cached_property
    def planner(self) -> "Planner":
        from ptxwheel.fattn import table_files

        return self._functions.planner(table_files.load_table(self))

    def reload_tuning(self) -> None:
        """Read the tuning tables again. They are otherwise read once, at the first call."""
        for kernel in list(self._by_device.values()):
            vars(kernel).pop("planner", None)
            vars(kernel).pop("_backward", None)
            kernel._runners.clear()

    def warm(  # type: ignore[override]
        self, *module_names: str, background: bool = False, **options: "Unpack[WarmOptions]"
    ) -> "Warming":
        """Load every module that a model's calls could need, whatever their shapes."""
        return super().warm(*module_names, background=background, **options)

    def modules_for(self, *module_names: str, **options: Any) -> Iterable[Request]:
        """What `warm(dtype="bfloat16", head_size=128, ...)` loads; `Workload` lists the options."""
        if module_names:
            return super().modules_for(*module_names, **options)
        from ptxwheel.fattn.warm import Workload

        return list(Workload.named(options).requests(self.planner))
