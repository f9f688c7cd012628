"""Reads a call's array arguments, and makes the key under which its checked form is remembered."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from ptxwheel.fattn.integers import VECTOR_BYTES

if TYPE_CHECKING:
    from ptxwheel.arrays import ArrayView, Scope

# A server meets new batches and lengths without end, and would otherwise keep something for each.
_MOST_REMEMBERED = 1024

_Checked = TypeVar("_Checked")

NamedArrays = tuple[tuple[str, object], ...]


def view_all(
    scope: "Scope", given: Iterable[tuple[str, object]]
) -> "tuple[dict[str, ArrayView], tuple[object, ...]]":
    """The views of the arrays that are present, and a key for their layouts, less those that vary."""
    views: dict[str, ArrayView] = {}
    key: tuple[object, ...] = ()
    for name, array in given:
        if array is not None:
            views[name] = view = scope.view(array, name, writable=name in {"out", "k_cache", "v_cache"})
            if name in {"mask", "mask_classes", "out"}:
                key += name, view.pointer % VECTOR_BYTES, view.dtype
            else:
                key += name, view.pointer % VECTOR_BYTES, view.dtype, view.shape, view.strides
    return views, key


def typed(option: object) -> object:
    """An option as part of a key. Checks tell 1 from 1.0, which compare equal, so the key holds its type."""
    if isinstance(option, (tuple, list)):
        return *option, *map(type, option)
    return option, type(option)


def remember(memory: dict[object, _Checked], key: object, value: _Checked) -> _Checked:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    if key is not None:
        memory[key] = value
    return value
