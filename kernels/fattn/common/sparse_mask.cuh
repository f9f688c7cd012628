// Looks cells up in a sparse mask, whose size and whose walk grow only with the cells that are not hidden.
//
// Each row of cells, and each column, is a line: an ordered list of runs of cells that are all clear or all
// mixed. Only a mixed cell is stored, as 64 rows of 64 bits. docs/internals/formats.md has the layout.
#pragma once

#include "problem.cuh"

constexpr int NO_CELL = 1 << 24;  // each line ends with a run that begins here

struct Run {
  int begin, end;
  int bits;  // the number of its first stored cell, or -1 if its cells are clear
};

INLINE Run load_run(const Problem& p, u32 number) {
  const int4 words = load_global<int4>(p.mask_classes + 16ull * number);
  return {words.x, words.y, words.z};
}

INLINE const char* line_of_row(const Problem& p, int batch, int head, u32 cell_row) {
  return p.mask_classes + p.class_strides.offset(batch, cell_row, head);
}

// The backward pass walks from the last row to the first, so a column's line numbers cell row r as ~r.
INLINE const char* line_of_column(const Problem& p, int batch, int head, u32 cell_column) {
  return line_of_row(p, batch, head, cell_column) + p.class_strides.column;
}

// The number of the line's first run that ends after `cell`.
INLINE u32 find_run(const Problem& p, const char* line, int cell) {
  u32 low = load_global<u32>(line), high = load_global<u32>(line + 4) - 1;
#pragma unroll 1
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (load_global<int>(p.mask_classes + 16ull * middle + 4) > cell) high = middle;
    else low = middle + 1;
  }
  return low;
}

// What the cells from `first` to `last` are, in all the lines that are added.
struct Survey {
  u32 tile_class = 0;
  int next_visible = NO_CELL;  // no cell from `first` up to this one is visible

  INLINE void add(const Problem& p, const char* line, int first, int last) {
#pragma unroll 1
    for (u32 number = find_run(p, line, first);; ++number) {
      const Run run = load_run(p, number);
      next_visible = min(next_visible, run.begin);
      if (run.begin > last) break;
      tile_class |= run.bits < 0 ? ANY_VISIBLE : ANY_VISIBLE | ANY_BIAS;
      first = run.begin > first ? first : run.end;
      if (run.end > last) break;
    }
    if (first <= last) tile_class |= ANY_BIAS;  // some of the cells are hidden
  }
};

// A bit for each key of a cell that the query sees.
INLINE u64 visible_keys(const Problem& p, const char* line, u32 query, int cell) {
  const Run run = load_run(p, find_run(p, line, cell));
  if (run.begin > cell) return 0;
  if (run.bits < 0) return ~0ull;
  return load_global<u64>(p.mask + 8 * (u64(run.bits + cell - run.begin) * MASK_CELL + query % MASK_CELL));
}
