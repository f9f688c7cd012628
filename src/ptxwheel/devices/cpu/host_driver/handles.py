"""How the emulated driver declares its functions, and numbers its objects."""

import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ptxwheel.devices.host_code import Status, StatusError

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Object = TypeVar("_Object")

new_handle = itertools.count(0x1000, 16).__next__  # past the default streams, and never the same twice


def takes(parameters: str) -> Callable[[_Method], _Method]:
    """Marks a function of the driver, with its parameters as `Callback` spells them."""

    def mark(method: _Method) -> _Method:
        method.parameters = parameters  # type: ignore[attr-defined]
        return method

    return mark


@takes("")
def has_no_effect(part: object) -> None:
    """For a hint about speed, which changes no result."""


def require(condition: object, reason: str, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise StatusError(status, reason)


class Handles(Generic[_Object]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._objects: dict[int, _Object] = {}

    def add(self, value: _Object) -> int:
        self._objects[handle := new_handle()] = value
        return handle

    def __getitem__(self, handle: int) -> _Object:
        require(handle in self._objects, f"{handle:#x} is no {self._kind}", Status.INVALID_HANDLE)
        return self._objects[handle]

    def all(self) -> list[_Object]:
        return list(self._objects.values())

    def remove(self, handle: int) -> None:
        self[handle]
        del self._objects[handle]
