"""The seed and the scales. Each is a Python number or a device array, and may be new in every call."""

import numbers
from typing import TYPE_CHECKING, NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.arguments import NamedArrays
from ptxwheel.fattn.check.values import check_real

if TYPE_CHECKING:
    from ptxwheel.fattn.check.layout import ArrayLayout


class Scalars(NamedTuple):
    """Those that are numbers."""

    seed: int | None = None
    k_scale: float | None = None
    v_scale: float | None = None


def split_scalars(seed: object, k_scale: object, v_scale: object) -> tuple[Scalars, NamedArrays]:
    """The numbers, and the arrays with their names."""
    seed_number, seed_array = split_seed(seed)
    arrays, scales = [("seed", seed_array)], []
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if isinstance(scale, str | list | tuple):
            raise ArgumentTypeError(f"{name} must be a number or an fp32 array, not {scale!r}.")
        is_number = isinstance(scale, numbers.Real)
        scales.append(check_real(scale, name) if is_number else None)
        arrays.append((name, None if is_number else scale))
    return Scalars(seed_number, *scales), tuple(arrays)


def split_seed(seed: object) -> tuple[int | None, object]:
    """The seed as (a number, None) or as (None, an array)."""
    if isinstance(seed, numbers.Integral):
        return int(seed), None
    if isinstance(seed, float | str):
        raise ArgumentTypeError(f"seed must be an int or an int64 array of one element, not {seed!r}.")
    return None, seed


def check_seed_array(seed: "ArrayLayout") -> None:
    seed.require_type("int64", "uint64")
    if any(size != 1 for size in seed.shape):
        raise ArgumentError(f"seed has shape {list(seed.shape)} and must have one element.")


def check_seed_number(seed: int | None) -> int:
    """A negative seed counts as it does in an int64 array."""
    if seed is None:
        raise ArgumentError(
            "dropout needs a seed: pass seed= as an int or as an int64 array of one element, "
            "and give the backward pass the same."
        )
    if not -(2**63) <= seed < 2**64:
        raise ArgumentError(f"seed must fit in 64 bits, not {seed}.")
    return seed % 2**64
