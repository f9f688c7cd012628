"""Launches the kernel that joins results over disjoint keys."""

from collections.abc import Callable, Sequence

from ptxwheel import arrays
from ptxwheel.arrays import ArrayView
from ptxwheel.devices import DeviceId
from ptxwheel.fattn.check.arguments import remember
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.layout import layouts_of
from ptxwheel.fattn.check.merge import MergeCall, Result, check_parts
from ptxwheel.fattn.check.options import check_heads_first
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.launch.modules import Functions, Geometry, merge_results_request
from ptxwheel.fattn.launch.parameters import (
    RESULT,
    RESULT_ADDRESSES,
    RESULT_FIELDS,
    RESULTS_HEADER,
    lse_strides,
)
from ptxwheel.loader.kernel import Kernel


class Merger:
    """Runs one checked call, for arrays at any addresses.

    Where the parts are too many for one launch, the first of them are merged in fp32 and become one part.
    """

    def __init__(self, functions: Functions, call: MergeCall) -> None:
        name, _ = request = merge_results_request()
        sizes = functions.exports(name)
        self._call, self._most_parts = call, sizes["most_parts"]
        self._launch = functions.launcher_of(request, name)
        self._geometry = Geometry((ceil_div(call.rows, sizes["block_rows"]), 1, 1), (sizes["threads"], 1, 1))
        self._dtype = call.parts[0].out.dtype
        self._part_fields = [self._fields(part) for part in call.parts]
        self._new_fields = {each: self._fields(call.new_result(each)) for each in (self._dtype, "float32")}

    def run(self, scope: arrays.Scope, views: Sequence[ArrayView]) -> tuple[object, object]:
        """`views` holds the outputs, and then the log-sum-exps."""
        call = self._call
        outs, lses = views[: len(call.parts)], views[len(call.parts) :]
        parts = [
            RESULT_ADDRESSES.pack_in_order(out.pointer, lse.pointer) + fields
            for out, lse, fields in zip(outs, lses, self._part_fields, strict=True)
        ]
        made = []  # keeps the memory of the results on the way
        while parts:
            taken, parts = parts[: self._most_parts], parts[self._most_parts :]
            dtype = "float32" if parts else self._dtype
            out, lse = scope.empty(outs[0].shape, dtype), scope.empty(call.lse_shape, "float32")
            made.append((out, lse))
            merged = RESULT_ADDRESSES.pack_in_order(out.pointer, lse.pointer) + self._new_fields[dtype]
            header = RESULTS_HEADER.pack_in_order(*call.shape[1:], call.rows, len(taken), 0)
            unused = bytes(RESULT.size * (self._most_parts - len(taken)))
            if call.rows:
                self._launch(b"".join([header, merged, *taken, unused]), *self._geometry, scope.stream)
            if parts:
                parts.insert(0, merged)
        return scope.result(out), scope.result(lse)

    def _fields(self, result: Result) -> bytes:
        return RESULT_FIELDS.pack(
            out_strides=result.out.with_heads_third(self._call.heads_first).strides,
            lse_strides=lse_strides(result.lse.padded_to(3)),
            element=Element[result.out.dtype],
        )


def run(
    kernel: Kernel,
    functions_on: Callable[[DeviceId], Functions],
    remembered: dict[object, Merger],
    outs: Sequence[object],
    lses: Sequence[object],
    layout: object,
    stream: object,
) -> tuple[object, object]:
    check_parts(outs, lses)
    with kernel.scope_for(outs[0], "outs[0]", stream) as scope:
        views = {
            f"{name}[{i}]": scope.view(array, f"{name}[{i}]")
            for name, parts in (("outs", outs), ("lses", lses))
            for i, array in enumerate(parts)
        }
        layouts = tuple(layouts_of(views).values())
        key = scope.device, layouts, check_heads_first(layout, "layout")
        merger = remembered.get(key)
        if merger is None:
            call = MergeCall(list(map(Result, layouts[: len(outs)], layouts[len(outs) :])), layout)
            merger = remember(remembered, key, Merger(functions_on(scope.device), call))
        return merger.run(scope, list(views.values()))
