"""Keeps a `BlockMask`'s prepared form for the next layer, for as long as nothing that decides it changes.

Decoding loops give a block mask a new `mask_mod`, or change an offset that the old one reads. A `mask_mod`
cannot branch on its arguments, so the operations that it makes for one pair say what it gives for all.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.torch.sparse_masks.block_masks import prepare

_LISTS = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"


class _Trace(TorchFunctionMode):  # type: ignore[misc]
    """What decides a block mask: `steps` to compare for equality, and `tensors` to compare by value."""

    def __init__(self, block_mask: Any) -> None:
        super().__init__()
        self.steps: list[object] = [block_mask.BLOCK_SIZE, block_mask.seq_lengths]
        self.tensors: list[Tensor] = []
        self.held: list[object] = []  # so that no id is used again
        self._made: dict[int, int] = {}  # the order of the tensors that the steps made, by id
        for blocks in (getattr(block_mask, name) for name in _LISTS):
            if blocks is not None and blocks.is_cuda and not blocks.is_inference():
                self.steps.append((id(blocks), blocks.data_ptr(), blocks._version))  # which needs no wait
                self.held.append(blocks)
            else:
                self.steps.append(self._described(blocks))
        pair = block_mask.kv_indices.new_zeros(4, dtype=torch.int64).unbind()
        self._number(pair)
        with self:
            result = block_mask.mask_mod(*pair)
        self.steps.append(self._described(result))

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        self.steps.append((function, self._described((arguments, list((keywords or {}).items())))))
        result = function(*arguments, **keywords or {})
        self._number(result if isinstance(result, tuple | list) else [result])
        return result

    def _number(self, results: Any) -> None:
        for each in results:
            if isinstance(each, Tensor):
                self._made.setdefault(id(each), len(self._made))
                self.held.append(each)

    def _described(self, value: Any) -> object:
        if isinstance(value, tuple | list):
            return type(value), *map(self._described, value)
        if isinstance(value, slice):
            return slice, self._described((value.start, value.stop, value.step))
        if isinstance(value, Tensor):
            if id(value) not in self._made:
                self.tensors.append(value)
            return Tensor, self._made.get(id(value)), value.dtype, value.device
        if hasattr(value, "__array_interface__"):
            return value.shape, value.dtype.str, value.tobytes()
        return type(value), value


class _Entry(NamedTuple):
    trace: _Trace
    copies: list[Tensor]
    prepared: PreparedMask


_entries: "weakref.WeakKeyDictionary[Any, dict[tuple[int, int], _Entry]]" = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def prepared_once(block_mask: Any, batch: int, heads: int) -> PreparedMask:
    if block_mask.kv_indices.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "A CUDA graph would replay this BlockMask as it is now, whatever changes later. If that is what "
            "you want, pass ptxwheel.torch.prepare_mask(block_mask), made before the capture."
        )
    entries, trace = _entries.setdefault(block_mask, {}), _Trace(block_mask)
    entry = entries.get((batch, heads))
    if not (
        entry and entry.trace.steps == trace.steps and all(map(torch.equal, entry.copies, trace.tensors))
    ):
        copies = [each.detach().clone() for each in trace.tensors]
        entry = entries[batch, heads] = _Entry(trace, copies, prepare(block_mask, batch, heads))
    return entry.prepared
