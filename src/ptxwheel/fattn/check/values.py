"""Checks that one plain Python value is a flag, an integer or a real number."""

import math
import numbers
from typing import Any

from ptxwheel.errors import ArgumentError, ArgumentTypeError

_LARGEST_NUMBER = 1e30


def check_flag(value: Any, name: str) -> bool:
    is_numpy_bool = type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
    if not (is_numpy_bool or (isinstance(value, int) and value in (0, 1))):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_integer(value: object, name: str, least: int) -> int:
    if type(value) is int and value >= least:
        return value
    if not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be a Python int, not {type(value).__name__}.")
    if int(value) < least:
        raise ArgumentError(f"{name} must be {least} or more, not {value}.")
    return int(value)


def check_optional_count(value: object, name: str) -> int | None:
    return None if value is None else check_integer(value, name, 0)


def check_real(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a Python number or None, not {type(value).__name__}.")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not abs(number) <= _LARGEST_NUMBER:
        raise ArgumentError(f"{name} must be finite and no larger than {_LARGEST_NUMBER:g}, not {number}.")
    return number
