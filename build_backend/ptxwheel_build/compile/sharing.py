"""Tells which targets can share one compile.

Plain PTX is valid for every later target. So where the preprocessor gives the same text on two targets of one
generation, the PTX of the earlier target serves both.
"""

import bisect
from collections.abc import Hashable, Mapping

from ptxwheel.targets import Target

# Independent thread scheduling and Ampere's instructions each change the code generated.
_GENERATIONS = [(7, 0), (8, 0)]


def share_compiles(texts: Mapping[Target, Hashable | None]) -> list[list[Target]]:
    """Split targets into ascending groups, each of which can use the PTX compiled for its first.

    `texts` has a digest of each target's preprocessed text, or None where that does not tell enough.
    """
    groups: dict[Hashable, list[Target]] = {}
    for target in sorted(texts):
        key: Hashable = (bisect.bisect(_GENERATIONS, target.capability), texts[target])
        # A suffix opens built-in functions that other targets lack, so such a target leads no others.
        if texts[target] is None or (target.suffix and key not in groups):
            key = target
        groups.setdefault(key, []).append(target)
    return list(groups.values())
