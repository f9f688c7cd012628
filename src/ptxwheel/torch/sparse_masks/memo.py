"""Keeps a `BlockMask`'s prepared form for the next layer, for as long as nothing that decides it changes.

Decoding loops give a block mask a new `mask_mod`, or change an offset that the old one reads. So the memo
records what the function can reach: its closure, defaults and globals, and the attributes that it names.
"""

import contextlib
import functools
import inspect
import numbers
import weakref
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptxwheel.fattn import PreparedMask
from ptxwheel.torch.sparse_masks.block_masks import prepare

_LISTS = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
_FIELDS = *_LISTS, "BLOCK_SIZE", "seq_lengths", "mask_mod"
_PLAIN = (int, float, str, type(None), numbers.Number)


class _Entry(NamedTuple):
    state: list[object]
    inputs: list[object]  # kept, so that their ids are not used again
    copies: list[Tensor]
    prepared: PreparedMask


_entries: "weakref.WeakKeyDictionary[Any, dict[tuple[int, int], _Entry]]" = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def prepared_once(block_mask: Any, batch: int, heads: int) -> PreparedMask:
    entries = _entries.setdefault(block_mask, {})
    entry = entries.get((batch, heads))
    if entry is None or not _is_current(entry, _inputs_of(block_mask)):
        prepared = prepare(block_mask, batch, heads)
        inputs = _inputs_of(block_mask)  # only now, since mask_mod may itself count or cache something
        copies = [each.clone() for each in _uncounted(inputs)]
        entry = entries[batch, heads] = _Entry(list(map(_state_of, inputs)), inputs, copies, prepared)
    return entry.prepared


def _is_current(entry: _Entry, inputs: list[object]) -> bool:
    is_same = entry.state == list(map(_state_of, inputs))
    return is_same and all(map(torch.equal, entry.copies, _uncounted(inputs)))


def _uncounted(inputs: list[object]) -> list[Tensor]:
    """torch does not count writes to these, so only their values can show a change."""
    return [each for each in inputs if isinstance(each, Tensor) and each.is_inference()]


def _state_of(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), value.data_ptr(), None if value.is_inference() else value._version
    return value if isinstance(value, _PLAIN) else id(value)


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return (*code.co_names, *inner)


def _inputs_of(block_mask: Any) -> list[object]:
    """The numbers, arrays and code that decide a block mask's values.

    An attribute counts if any of the code names it, so the search repeats until it finds nothing new.
    """
    found = [getattr(block_mask, name) for name in _FIELDS]
    inputs: list[object] = []
    names: dict[str, None] = {"__call__": None, "forward": None}
    holders: list[Any] = []
    seen = {id(block_mask): block_mask}
    asked: set[tuple[int, str]] = set()
    while found:
        value = found.pop()
        if isinstance(value, (Tensor, *_PLAIN)):
            inputs.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                inputs.append(value.__code__)
                names |= dict.fromkeys(_names_in(value.__code__))
            if (parts := _parts_of(value)) is None:
                holders.append(value)
            found += parts or ()
        if not found:
            pairs = [(each, name) for each in holders for name in names if (id(each), name) not in asked]
            asked.update((id(each), name) for each, name in pairs)
            found = [_stored_attribute(each, name) for each, name in pairs]
    return inputs


def _parts_of(value: Any) -> list[object] | None:
    """None for an object whose attributes are to be searched."""
    if isinstance(value, FunctionType):
        parts = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        names = () if _is_torchs(value.__module__) else _names_in(value.__code__)
        return [*parts, *map(value.__globals__.get, names)]
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return [value.cell_contents]
        return []
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    return [] if isinstance(value, ModuleType) and _is_torchs(value.__name__) else None


def _is_torchs(module: str | None) -> bool:
    return f"{module}.".startswith("torch.")


def _stored_attribute(holder: Any, name: str) -> object:
    """It runs no property, which might make a new tensor each time."""
    found = inspect.getattr_static(holder, name, None)
    if isinstance(found, MemberDescriptorType) or (found is None and isinstance(holder, torch.nn.Module)):
        return getattr(holder, name, None)  # a slot, or a module's buffer
    return found
