"""The planner's constants, in one record for each architecture.

They come from arithmetic and the assembler's reports. `ptxwheel tune` replaces the estimates that they
feed with measurements.
"""

from typing import NamedTuple

from ptxwheel.targets import Target, Version


class Architecture(NamedTuple):
    registers: int = 65536  # of a multiprocessor
    l2_copies: int = 1  # a large GPU keeps a copy of the data in each half of its L2 cache

    # A second block on a multiprocessor hides the first one's waits, and a third adds little.
    useful_blocks: int = 2
    useful_warps: int = 8

    # Costs, in units of the time that a busy multiprocessor takes for one tile of keys.
    block_cost: float = 2.0  # loading Q, filling the pipeline and writing the result
    merge_cost: float = 2.0  # the second launch
    cluster_cost: float = 0.125  # for each block of a cluster, all of which wait for the slowest
    counter_cost: float = 3.0  # clearing the persistent scheduler's counter, and its uneven last round
    lone_block_slowdown: float = 1.3  # where a multiprocessor has room for two blocks and runs one
    least_split_gain: float = 1.05  # more splits take more memory, so they must be clearly faster
    spread_reads: float = 0.1  # Q and partial results, over the cache, that filling the GPU may cost
    tall_tile_gain: float = 1.15  # of three consumer warpgroups over two, for the same area
    least_packing_gain: float = 1.05  # on Hopper, where packed heads may cost a tile its TMA store

    # A raw mask is classified from these lengths on.
    classify_from_queries: int = 64
    classify_from_keys: int = 512


_BY_CAPABILITY: dict[Version, Architecture] = {
    (5, 0): Architecture(),
    (8, 0): Architecture(l2_copies=2),
    (8, 6): Architecture(),
    (9, 0): Architecture(l2_copies=2),
    (11, 0): Architecture(),
}


def architecture_of(arch: Target) -> Architecture:
    """An architecture with no record of its own takes that of the nearest one before it."""
    known = max((each for each in _BY_CAPABILITY if each <= arch.capability), default=min(_BY_CAPABILITY))
    return _BY_CAPABILITY[known]
