"""Builds the index of a sparse mask, which common/sparse_mask.cuh reads. formats.md has the layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.prepared_mask import CELL, PreparedMask

_NO_CELL = 1 << 24  # as in common/sparse_mask.cuh
_RUN_WORDS = 4


class Grid(NamedTuple):
    """A mask's shape. Its cells are numbered row by row, and then by head and sequence."""

    batch: int
    heads: int
    queries: int
    keys: int

    @property
    def rows(self) -> int:
        return ceil_div(self.queries, CELL)

    @property
    def columns(self) -> int:
        return ceil_div(self.keys, CELL)

    def number(self, plane: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (plane * self.rows + row) * self.columns + column

    def place(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return cells // (self.rows * self.columns), cells // self.columns % self.rows, cells % self.columns


def packed(visible: Tensor) -> Tensor:
    """Booleans of `[cells, 64, 64]` as int32 `[cells, 128]`, with a row's first key in the lowest bit."""
    shifts = torch.arange(8, dtype=torch.uint8, device=visible.device)
    return (
        (visible.reshape(-1, CELL * CELL // 8, 8).byte() << shifts)
        .sum(-1, dtype=torch.uint8)
        .view(torch.int32)
    )


def sparse_mask(grid: Grid, clear: Tensor, mixed: Tensor, bits: Tensor) -> PreparedMask:
    """`clear` and `mixed` number the cells that are not hidden. `mixed` is in order, as are `bits`."""
    plane, row, column = grid.place(torch.cat([clear, mixed]))
    stored = torch.cat([torch.full_like(clear, -1), torch.arange(len(mixed), device=mixed.device)])
    plane_lines = grid.rows + grid.columns
    lines = torch.arange(grid.batch * grid.heads * plane_lines + 1, device=mixed.device)
    last_run = lines.new_tensor([_NO_CELL, _NO_CELL, -1]).expand(len(lines) - 1, -1)
    runs = torch.cat(
        [
            _runs(plane * plane_lines + row, column, stored),
            _runs(plane * plane_lines + grid.rows + column, ~row, stored),
            torch.cat([lines[:-1, None], last_run], 1),
        ]
    )
    runs = runs[runs[:, 0].argsort(stable=True)]
    header = ceil_div(len(lines), _RUN_WORDS)
    index = lines.new_zeros(header + len(runs), _RUN_WORDS, dtype=torch.int32)
    index.view(-1)[: len(lines)] = header + torch.searchsorted(runs[:, 0].contiguous(), lines)
    index[header:, :3] = runs[:, 1:]
    values = bits.flatten() if len(bits) else index.new_zeros(_RUN_WORDS)  # an empty array has no address
    return PreparedMask(values, index.flatten(), tuple(grid))


def _runs(line: Tensor, place: Tensor, stored: Tensor) -> Tensor:
    """(line, begin, end, first stored cell) for each run, in order."""
    key, order = (line * (4 * _NO_CELL) + place).sort()
    is_mixed = stored[order] >= 0
    begins = torch.ones_like(is_mixed)
    begins[1:] = (key.diff() != 1) | (is_mixed[1:] != is_mixed[:-1])
    first, last = order[begins], order[begins.roll(-1)]
    return torch.stack([line[first], place[first], place[last] + 1, stored[first]], 1)
