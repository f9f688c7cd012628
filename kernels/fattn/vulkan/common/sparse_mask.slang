// Looks cells up in a sparse mask, as ../../common/sparse_mask.cuh does.
#pragma once

#include "work_item.slang"

static const int NO_CELL = 1 << 24;

struct Run {
  int begin, end;
  int bits;  // the number of its first stored cell, or -1 if its cells are clear
}

Run load_run(int number) {
  const Address run = p.mask_classes + int64_t(number) * 16;
  return Run(load_index(run, 4, 0), load_index(run, 4, 1), load_index(run, 4, 2));
}

// The first run that ends after `cell`, in the line of a row of cells.
Run find_run(int head, int cell_row, int cell) {
  const Address line = p.mask_classes + p.class_strides.offset(item.batch, cell_row, head);
  int low = load_index(line, 4, 0), high = load_index(line, 4, 1) - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (load_run(middle).end > cell) high = middle;
    else low = middle + 1;
  }
  return load_run(low);
}

// A bit for each of the 32 keys from `word` x 32 on that the query sees.
uint visible_keys(Row row, int word) {
  const int cell = word / 2;
  const Run run = find_run(row.head, row.query / MASK_CELL, cell);
  if (run.begin > cell) return 0;
  if (run.bits < 0) return ~0u;
  const int64_t stored_row = int64_t(run.bits + cell - run.begin) * MASK_CELL + row.query % MASK_CELL;
  return uint(load_index(p.mask + stored_row * 8, 4, word % 2));
}
