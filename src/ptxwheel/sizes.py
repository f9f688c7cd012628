"""Sizes in bytes, as people write them."""

import re

from ptxwheel.errors import ArgumentError

_SIZE = r"([0-9]{1,18})\s*B?|([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*([KMGT])(|B|IB?)"


def parse_size(value: object) -> int:
    """As GNU's tools have it, `MB` is a power of 1000, and `MiB` and `M` are powers of 1024."""
    match = re.fullmatch(_SIZE, str(value).strip().upper())
    if not match:
        raise ArgumentError(f"{value!r} is not a size; write it like 3 MB or 2 GiB, or in whole bytes")
    plain, number, prefix, unit = match.groups()
    if plain:
        return int(plain)
    scale: int = (1000 if unit == "B" else 1024) ** ("KMGT".index(prefix) + 1)
    return round(float(number) * scale)
