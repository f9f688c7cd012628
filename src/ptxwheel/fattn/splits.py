"""How many ways to split each row's keys, so that a small batch still fills the GPU.

Costs are in tile times: how long a busy multiprocessor takes for one tile of keys.
"""

from ptxwheel.fattn.parameters import ceil_div

_BLOCK_OVERHEAD = 2.0  # loading Q, filling the pipeline and writing the result
_MERGE_OVERHEAD = 2.0  # the second launch
_LONE_BLOCK_SLOWDOWN = 1.3  # where a multiprocessor has room for two blocks and runs one
_LEAST_GAIN = 1.05  # more splits take more memory, so they must be clearly faster
_BLOCKS_PER_MULTIPROCESSOR = (0.25, 0.5, 1, 2, 3, 4, 6, 8)


def choose_splits(
    *, works: int, key_tiles: int, fill: float, partial_tiles: float, multiprocessors: int, residents: int
) -> int:
    """The split count with the least estimated time.

    `works` is the number of blocks with no split, and `key_tiles` the length of the longest. `fill` is their
    mean length over that. `partial_tiles` is one split's partial results, as tiles of K and V of equal bytes.
    """

    def cost(splits: int) -> float:
        blocks = ceil_div(works * splits, multiprocessors)
        load = max(blocks * fill, _LONE_BLOCK_SLOWDOWN if residents > 1 else 1.0)
        merge = _MERGE_OVERHEAD + splits * partial_tiles / multiprocessors if splits > 1 else 0.0
        return load * ceil_div(key_tiles, splits) + ceil_div(blocks, residents) * _BLOCK_OVERHEAD + merge

    best = 1
    for blocks in _BLOCKS_PER_MULTIPROCESSOR:
        most = min(int(blocks * multiprocessors) // works, key_tiles)
        if most > best:
            splits = ceil_div(
                key_tiles, ceil_div(key_tiles, most)
            )  # the fewest with so short a longest share
            if cost(splits) * _LEAST_GAIN < cost(best):
                best = splits
    return best
