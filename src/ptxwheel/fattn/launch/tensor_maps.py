"""The tensor maps through which the kernels on TMA read q, k, v and d_out, and may write the output."""

from ptxwheel.devices import ComputeDevice
from ptxwheel.devices.interface import TensorDescriptor
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import Keys
from ptxwheel.fattn.check.layout import Strides
from ptxwheel.fattn.check.queries import Queries
from ptxwheel.fattn.integers import VECTOR_BYTES
from ptxwheel.fattn.planning.plan import Plan

_PANEL_COLUMNS = 64  # as in common/swizzle.cuh
_UNUSED_MAP = bytes(128)


class TensorSizes:
    """For each tensor, its shape from the innermost dimension outwards, and then the outer three strides."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    out: tuple[int, ...]


def tensor_sizes(call: Call, queries: Queries, keys: Keys, d_out: Strides | None = None) -> TensorSizes:
    """The backward pass gives the strides of `d_out`, which takes the output's place."""
    sizes = TensorSizes()
    k_batch, k_row, k_head, _, v_batch, v_row, v_head, _ = keys.strides
    sizes.k = call.qk_size, call.kv_heads, keys.rows, keys.batch, k_head, k_row, k_batch
    sizes.v = call.v_size, call.kv_heads, keys.rows, keys.batch, v_head, v_row, v_batch
    # A dimension of one element has stride 0 here, which the driver might refuse. Any other will do.
    heads, rows, batch, other = call.heads, queries.rows, call.q_batch, 2 * call.qk_size
    by_batch, by_row, by_head, _ = queries.strides
    sizes.q = call.qk_size, heads, rows, batch, by_head or other, by_row or other, by_batch or other
    by_batch, by_row, by_head, _ = d_out or queries.out_strides
    sizes.out = call.v_size, heads, rows, batch, by_head or other, by_row or other, by_batch or other
    return sizes


def boxes_of(device: ComputeDevice, heads: int, rows: int) -> TensorDescriptor:
    box = _PANEL_COLUMNS, heads, rows, 1
    return device.tensor_map(box, (VECTOR_BYTES,) * 3, box)  # `at` gives the real sizes


class TensorMaps:
    """TensorMaps in common/tma_pipeline.cuh, for one plan and tensors of any sizes."""

    def __init__(self, device: ComputeDevice, plan: Plan) -> None:
        def boxes_of_queries(tile_rows: int) -> TensorDescriptor:
            heads = min(schedule.packed_heads, tile_rows)
            return boxes_of(device, heads, tile_rows // heads)

        schedule = plan.schedule
        self._q = boxes_of_queries(plan.tile.query_box_rows or schedule.tile_rows)
        self._k, self._v = (boxes_of(device, 1, schedule.tma_key_rows) for _ in "kv")
        self._out = boxes_of_queries(plan.tile.output_box_rows) if schedule.tma_output else None

    def at(self, sizes: TensorSizes, q: int, k: int, v: int, out: int) -> bytes:
        last = _UNUSED_MAP if self._out is None else self._out.at(out, sizes.out)
        return self._q.at(q, sizes.q) + self._k.at(k, sizes.k) + self._v.at(v, sizes.v) + last
