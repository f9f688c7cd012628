"""Checks a call's plain Python options."""

from typing import NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.fattn.check.features import ScoreForm
from ptxwheel.fattn.check.values import check_flag, check_integer, check_real

UNLIMITED = 2**30
MAX_QK_SIZE, MAX_V_SIZE = 576, 512
MAX_BACKWARD_SIZE, MAX_DROPOUT_SIZE = 512, 256  # of a head

# Within this range, dividing a bias by the scale or the cap stays far from the ends of fp32.
_SMALLEST_UNIT, _LARGEST_UNIT = 2.0**-20, 2.0**20
_RANDOM_BITS = 16  # for each weight, under dropout


class Scoring(NamedTuple):
    """A logit is unit * score, unit * factor * score or unit * tanh(factor * score), depending on `form`."""

    form: ScoreForm
    unit: float
    factor: float


class Dropout(NamedTuple):
    """The rate's fields in common/dropout.cuh."""

    threshold: int
    keep_scale: float


class CallOptions(NamedTuple):
    """The arguments of a call that are not arrays and do not follow the lengths, as they were given."""

    scale: object = None
    causal: object = False
    window: object = None
    softcap: object = None
    num_splits: object = None
    return_lse: object = False
    layout: object = "bshd"
    out_layout: object = None
    dropout: object = None
    kv_format: object = None


def check_scoring(scale: object, softcap: object, qk_size: int) -> Scoring:
    factor = qk_size**-0.5 if scale is None else check_real(scale, "scale")
    cap = 0.0 if softcap is None else check_real(softcap, "softcap")
    if cap:
        if not _SMALLEST_UNIT <= cap <= _LARGEST_UNIT:
            raise ArgumentError(
                f"softcap must be from {_SMALLEST_UNIT:g} to {_LARGEST_UNIT:g}, or None, not {softcap}."
            )
        return Scoring(ScoreForm.CAPPED, cap, factor / cap)
    if _SMALLEST_UNIT <= factor <= _LARGEST_UNIT:
        return Scoring(ScoreForm.PLAIN, factor, 1.0)
    return Scoring(ScoreForm.PRESCALED, 1.0, factor)


def check_dropout(probability: object, head_size: int, quantised: bool) -> Dropout | None:
    """None if nothing is dropped."""
    rate = 0.0 if probability is None else check_real(probability, "dropout")
    if not 0 <= rate <= 1:
        raise ArgumentError(f"dropout is a probability and must be from 0 to 1, not {probability}.")
    if not rate:
        return None
    if head_size > MAX_DROPOUT_SIZE:
        raise UnsupportedError(
            f"dropout takes head sizes up to {MAX_DROPOUT_SIZE}, not {head_size}: call without it."
        )
    if quantised:
        raise UnsupportedError("dropout is for training, and takes no quantised cache: pass 16-bit k and v.")
    return Dropout(round(rate * 2**_RANDOM_BITS), 1 / (1 - rate) if rate < 1 else 0.0)


def check_window(window: object, causal: object) -> tuple[int, int]:
    """How many keys a query sees to its left and to its right."""
    if window is None:
        window = (-1, -1)
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentTypeError(f"window must be a pair (left, right), with -1 for no limit, not {window!r}.")
    sides = [check_integer(side, "each side of window", -1) for side in window]
    left, right = (UNLIMITED if side < 0 else min(side, UNLIMITED) for side in sides)
    return left, 0 if check_flag(causal, "causal") else right


def check_heads_first(layout: object, name: str) -> bool:
    if not isinstance(layout, str) or layout not in ("bshd", "bhsd"):
        raise ArgumentError(
            f'{name} must be "bshd" for [batch, length, heads, head size] or "bhsd" for '
            f"[batch, heads, length, head size], not {layout!r}."
        )
    return layout == "bhsd"


def check_head_size(size: object, name: str, largest: int) -> int:
    checked = check_integer(size, name, 0)
    if checked % 8 or not 0 < checked <= largest:
        remedy = "pad it with zeros and pass scale=" if 0 < checked < largest else "no kernel takes it"
        raise ArgumentError(f"{name} is {size} and must be a multiple of 8, up to {largest}: {remedy}.")
    return checked
