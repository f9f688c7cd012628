"""Checks the probability and the seed of dropout."""

import numbers
from typing import NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.fattn.check.layout import ArrayLayout
from ptxwheel.fattn.check.options import MAX_TRAINING_SIZE, check_real

_RANDOM_BITS = 16


class Dropout(NamedTuple):
    """The rate's fields in common/dropout.cuh."""

    threshold: int
    keep_scale: float


def check_dropout(probability: object, head_size: int, quantised: bool) -> Dropout | None:
    """None if nothing is dropped."""
    rate = 0.0 if probability is None else check_real(probability, "dropout")
    if not 0 <= rate <= 1:
        raise ArgumentError(f"dropout is a probability and must be from 0 to 1, not {probability}.")
    if not rate:
        return None
    if head_size > MAX_TRAINING_SIZE:
        raise UnsupportedError(
            f"dropout takes head sizes up to {MAX_TRAINING_SIZE}, not {head_size}: call without it."
        )
    if quantised:
        raise UnsupportedError("dropout is for training, and takes no quantised cache: pass 16-bit k and v.")
    return Dropout(round(rate * 2**_RANDOM_BITS), 1 / (1 - rate) if rate < 1 else 0.0)


def split_seed(seed: object) -> tuple[int | None, object]:
    """The seed as (a number, None) or as (None, an array)."""
    if isinstance(seed, numbers.Integral):
        return int(seed), None
    if isinstance(seed, float | str):
        raise ArgumentTypeError(f"seed must be an int or an int64 array of one element, not {seed!r}.")
    return None, seed


def check_seed_array(seed: ArrayLayout) -> None:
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
