"""Finds the cells that a `BlockMask` shows, and evaluates its `mask_mod` on those of its partial blocks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.prepared_mask import CELL, PreparedMask
from ptxwheel.torch.sparse_masks.runs import Grid, packed, sparse_mask

# Each of mask_mod's intermediate results has 4,096 elements for a cell, of up to 8 bytes.
_CELLS_AT_ONCE = 256


@torch.compiler.disable  # type: ignore[untyped-decorator]
def prepare(block_mask: Any, batch: int | None = None, heads: int | None = None) -> PreparedMask:
    """`batch` and `heads` are the call's, for a `mask_mod` that tells apart what the blocks do not."""
    # Made outside inference mode, the result also serves a later backward pass.
    with torch.inference_mode(False), torch.no_grad():
        grid = _grid_of(block_mask, batch, heads)
        partial = _Blocks(block_mask, grid, block_mask.kv_num_blocks, block_mask.kv_indices)
        full = _Blocks(block_mask, grid, block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
        if partial.are_whole_cells:
            clear, doubtful = [full.cells()], partial.cells()
            doubtful = doubtful[~torch.isin(doubtful, clear[0])]
        else:
            clear, doubtful = [], torch.cat([partial.cells(), full.cells()]).unique()
        mixed, bits = [doubtful[:0]], [doubtful.new_empty(0, CELL * CELL // 32, dtype=torch.int32)]
        for cells in doubtful.split(_CELLS_AT_ONCE) if len(doubtful) else ():
            words = packed(_visible(block_mask.mask_mod, grid, cells, partial, full))
            is_clear = (words == -1).all(1)
            is_mixed = words.any(1) & ~is_clear
            clear.append(cells[is_clear])
            mixed.append(cells[is_mixed])
            bits.append(words[is_mixed])
        return sparse_mask(grid, torch.cat([doubtful[:0], *clear]), torch.cat(mixed), torch.cat(bits))


def _grid_of(block_mask: Any, batch: int | None, heads: int | None) -> Grid:
    own = Grid(*(1, 1, *block_mask.shape)[-4:])
    batch, heads = own.batch if batch is None else batch, own.heads if heads is None else heads
    if own.batch not in (1, batch) or own.heads not in (1, heads):
        raise ArgumentError(
            f"block_mask has shape {list(own)}, "
            f"which does not broadcast to {batch} sequences of {heads} heads"
        )
    if (own.batch, own.heads) == (batch, heads):
        return own
    # vmap only expands a result along an axis that it does not depend on.
    sample = create_mask(block_mask.mask_mod, batch, heads, 1, 1, block_mask.kv_indices.device)
    return own._replace(
        batch=batch if sample.stride(0) else own.batch, heads=heads if sample.stride(1) else own.heads
    )


class _Blocks:
    """One of a BlockMask's two lists of blocks."""

    def __init__(self, block_mask: Any, grid: Grid, counts: Tensor | None, indices: Tensor | None) -> None:
        self._grid = grid
        # A block that is as long as the sequence may as well end at the edge of a cell.
        self._sizes = [
            ceil_div(length, CELL) * CELL if size >= length > 0 else size
            for size, length in zip(block_mask.BLOCK_SIZE, grid[2:], strict=True)
        ]
        self.are_whole_cells = not any(size % CELL for size in self._sizes)
        if counts is None or indices is None or not counts.numel():
            counts = block_mask.kv_num_blocks.new_zeros(1)
            indices = counts[:, None]
        counts = counts.expand(grid.batch, grid.heads, -1)
        indices = indices.expand(grid.batch, grid.heads, -1, -1)[..., : int(counts.max())]
        is_listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
        sequence, head, row, _ = is_listed.nonzero(as_tuple=True)
        self._plane = sequence * grid.heads + head
        self._query, self._key = row * self._sizes[0], indices[is_listed].long() * self._sizes[1]

    def cells(self) -> Tensor:
        """Those that the blocks touch, in order."""

        def along(first: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
            most = ceil_div(size, CELL) + (size % CELL != 0)
            cells = first[:, None] // CELL + torch.arange(most, device=first.device)
            return cells, (cells >= 0) & (cells * CELL < (first[:, None] + size).clamp(max=length))

        rows, has_row = along(self._query, self._sizes[0], self._grid.queries)
        columns, has_column = along(self._key, self._sizes[1], self._grid.keys)
        numbers = self._grid.number(self._plane[:, None, None], rows[:, :, None], columns[:, None])
        return numbers[has_row[:, :, None] & has_column[:, None]].unique()

    def contain(self, plane: Tensor, query: Tensor, key: Tensor) -> Tensor:
        def number(plane: Tensor, query: Tensor, key: Tensor) -> Tensor:
            row = plane * self._grid.queries + query // self._sizes[0]
            return row * self._grid.keys + key // self._sizes[1]

        return torch.isin(number(plane, query, key), number(self._plane, self._query, self._key))


def _visible(mask_mod: Any, grid: Grid, cells: Tensor, partial: _Blocks, full: _Blocks) -> Tensor:
    """`[cells, 64, 64]`. Past the mask's edge, a cell repeats its last row or column."""
    plane, row, column = grid.place(cells)
    steps = torch.arange(CELL, device=cells.device)
    queries = (row[:, None] * CELL + steps).clamp(max=grid.queries - 1)
    keys = (column[:, None] * CELL + steps).clamp(max=grid.keys - 1)

    def in_cell(cell: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Any:
        return mask_mod(plane[cell] // grid.heads, plane[cell] % grid.heads, queries[cell, i], keys[cell, j])

    visible = create_mask(in_cell, len(cells), 1, CELL, CELL, cells.device)[:, 0]
    if visible.dtype != torch.bool or visible.dim() != 3:
        raise ArgumentTypeError(
            f"mask_mod must return one boolean, not {visible.dtype} {list(visible.shape[3:])}"
        )
    if partial.are_whole_cells:
        return visible
    places = plane[:, None, None], queries[:, :, None], keys[:, None]
    return visible & partial.contain(*places) | full.contain(*places)
