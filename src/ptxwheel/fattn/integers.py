"""Integer arithmetic that checking, planning and launching share."""

VECTOR_BYTES = 16  # the most that a kernel moves at once


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
