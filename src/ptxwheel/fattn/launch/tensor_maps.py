"""The tensor maps through which the Hopper kernel reads q, k and v, and may write the output."""

from collections.abc import Sequence

from ptxwheel.devices import ComputeDevice
from ptxwheel.devices.interface import TensorDescriptor
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import Keys
from ptxwheel.fattn.check.layout import ArrayLayout, Strides
from ptxwheel.fattn.planning.plan import Plan

_PANEL_COLUMNS = 64  # as in common/swizzle.cuh
_UNUSED_MAP = bytes(128)


class TensorMaps:
    """TensorMaps in hopper/storage.cuh, for one plan and one layout of k and v."""

    def __init__(self, device: ComputeDevice, call: Call, plan: Plan, keys: Keys) -> None:
        def describe(
            shape: Sequence[int], strides: Strides, box_heads: int, box_rows: int
        ) -> TensorDescriptor:
            (batch, rows, heads, columns), (by_batch, by_row, by_head, _) = shape, strides
            box = _PANEL_COLUMNS, box_heads, box_rows, 1
            return device.tensor_map((columns, heads, rows, batch), (by_head, by_row, by_batch), box)

        def describe_queries(tensor: ArrayLayout, tile_rows: int) -> TensorDescriptor:
            # A dimension of one element has stride 0 here, which the driver might refuse. Any other will do.
            strides = tuple(each or tensor.shape[3] * tensor.item_size for each in tensor.strides)
            heads = min(schedule.packed_heads, tile_rows)
            return describe(tensor.shape, strides, heads, tile_rows // heads)

        schedule, leading = plan.schedule, (keys.batch, keys.rows, call.kv_heads)
        self._q = describe_queries(call.q, schedule.tile_rows)
        self._k = describe((*leading, call.qk_size), keys.strides[:4], 1, schedule.tma_key_rows)
        self._v = describe((*leading, call.v_size), keys.strides[4:], 1, schedule.tma_key_rows)
        self._out = describe_queries(call.out, plan.tile.output_box_rows) if schedule.tma_output else None

    def at(self, q: int, k: int, v: int, out: int) -> bytes:
        last = _UNUSED_MAP if self._out is None else self._out.at(out)
        return self._q.at(q) + self._k.at(k) + self._v.at(v) + last
