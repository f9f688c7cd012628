"""Runs a plan. All that does not depend on addresses is done once, since `run` is on every call's path."""

import struct
from collections.abc import Mapping, Sequence

from ptxwheel import arrays
from ptxwheel.fattn import masks
from ptxwheel.fattn.call import Call
from ptxwheel.fattn.parameters import Problem, after_addresses
from ptxwheel.fattn.plan import plan_call
from ptxwheel.loader.kernel import Kernel, Request

# The arrays of a call, in the order of Problem's addresses. None is memory that the launcher allocates.
ARRAYS = (
    "q", "k", "v", "out", None, None, None, "mask", "mask classes", "sinks", "alibi_slopes",
    "kv_lengths", "kv_starts", "kv_batch_index", "block_table", "cu_seqlens_q", "cu_seqlens_k",
)  # fmt: skip
OUT, _LSE, _PARTIALS, _NEXT_WORK, _MASK, _MASK_CLASSES = (
    getattr(Problem, field).offset // 8
    for field in ("out", "lse", "partials", "next_work", "mask", "mask_classes")
)
_pack_addresses = struct.Struct(f"{len(ARRAYS)}Q").pack
_UNUSED_TENSOR_MAP = bytes(128)


def merge_request(dtype: str) -> Request:
    return "merge", {"BFLOAT": dtype == "bfloat16"}


class Launcher:
    def __init__(self, kernel: Kernel, exports: Mapping[str, Mapping[str, int]], call: Call) -> None:
        self._dtype, self._out_shape, self._lse_shape = call.q.dtype, call.out_shape, call.lse_shape
        self.plan = None if call.is_empty else plan_call(call, exports, kernel.properties)
        if self.plan is None:
            return
        plan = self.plan
        classified = call.mask if plan.classifies_mask else None
        requests = [plan.tile.request(call.features)]
        requests += [merge_request(self._dtype)] if plan.partial_floats else []
        requests += [masks.classifier_request(classified.dtype)] if classified else []
        modules = kernel.assemble(requests).wait()

        self._attend = modules[0].function("attention").launch
        self._zero = kernel.compute_device.zero
        self._geometry = plan.grid, (plan.tile.threads, 1, 1), plan.tile.shared_bytes
        self._fields = after_addresses(plan.problem)
        self._classifier = masks.Classifier(kernel, classified) if classified else None
        self._tensor_maps = [kernel.compute_device.tensor_map(*each) for each in plan.tensor_maps]
        if plan.partial_floats:
            sizes = exports["merge"]
            self._merge = modules[1].function("merge").launch
            self._merge_geometry = plan.merge_grid, (sizes["threads"], 1, 1), sizes["shared_bytes"]

    def run(self, scope: arrays.Scope, addresses: list[int], out: object) -> object:
        """`addresses` are those of ARRAYS, with 0 for each that is absent."""
        new_out = lse = None
        if out is None:
            new_out = scope.empty(self._out_shape, self._dtype)
            addresses[OUT] = new_out.pointer
        if self._lse_shape is not None:
            lse = scope.empty(self._lse_shape, "float32")
            addresses[_LSE] = lse.pointer

        plan, stream = self.plan, scope.stream
        if plan is not None:
            if plan.partial_floats:
                partials = scope.empty((plan.partial_floats,), "float32")
                addresses[_PARTIALS] = partials.pointer
            if plan.counts_works:
                counter = scope.empty((1,), "int32")
                addresses[_NEXT_WORK] = counter.pointer
                self._zero(counter.pointer, 4, stream)
            if self._classifier:
                classes = scope.empty((self._classifier.cells,), "uint8")
                addresses[_MASK_CLASSES] = classes.pointer
                self._classifier.run(addresses[_MASK], 0, classes.pointer, stream)
            problem = _pack_addresses(*addresses) + self._fields
            self._attend(
                self._maps(addresses) + problem if self._tensor_maps else problem, *self._geometry, stream
            )
            if plan.partial_floats:
                self._merge(problem, *self._merge_geometry, stream)

        if new_out is not None:
            out = scope.result(new_out)
        return out if lse is None else (out, scope.result(lse))

    def _maps(self, addresses: Sequence[int]) -> bytes:
        maps = [each.at(address) for each, address in zip(self._tensor_maps, addresses, strict=False)]
        return b"".join([*maps, _UNUSED_TENSOR_MAP][:4])
