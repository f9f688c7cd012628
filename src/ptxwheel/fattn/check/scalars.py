"""The seed and the scales. Each is a Python number or a device array, and may be new in every call."""

import numbers
from typing import NamedTuple

from ptxwheel.errors import ArgumentTypeError
from ptxwheel.fattn.check.arguments import NamedArrays
from ptxwheel.fattn.check.dropout import split_seed
from ptxwheel.fattn.check.options import check_real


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
