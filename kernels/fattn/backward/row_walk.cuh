// Walks the row tiles that may see a tile of keys, passing over those that the mask hides wholly.
//
// It goes from the last rows to the first, so that the blocks of a causal sequence read the same rows at
// about the same time. A split takes every `p.splits`-th tile. A whole warp walks together: each lane looks
// up the class of one of the next 32 tiles, and in a sparse mask the walk leaps over the hidden ones.
#pragma once

#include "../common/key_walk.cuh"
#include "key_item.cuh"

template <int ROWS, int KEYS> class RowWalk {
 public:
  INLINE RowWalk(const Problem& p) {
    const KeyItem& item = saved_item();
    const int last = (item.row_end + ROWS - 1) / ROWS - 1, split = item.sequence.split;
    const bool empty = last < split || item.row_begin >= item.row_end;
    row = (empty ? -1 : last - int(u32(last - split) % p.splits)) * ROWS;
    if (mask_element()) look_ahead(p), skip_hidden(p);
  }

  // The vote tells the assembler that a branch on this keeps the warp together.
  INLINE bool done() const { return __any_sync(ALL_LANES, is_past_the_end(row)); }
  INLINE int first_row() const { return row; }
  INLINE bool is_mixed() const { return mask_element() && (biased & 1); }

  INLINE void advance(const Problem& p) {
    if (mask_element()) visible &= ~1u, skip_hidden(p);
    else row -= p.splits * ROWS;
  }

  // What masking needs to know about the tile of rows from `first_row`.
  static INLINE KeyTile tile(int first_row, bool mixed) {
    const KeyItem& item = saved_item();
    const bool edge = (first_row < item.clear_begin) | (min(first_row + ROWS, item.row_end) > item.clear_end);
    return {item.first_key, bool(__any_sync(ALL_LANES, edge)), mixed};
  }

 private:
  int row;
  u32 visible, biased;  // a bit for each tile from `row` on
  int unseen_row;       // where those bits stop

  static INLINE bool is_past_the_end(int first_row) { return first_row + ROWS <= saved_item().row_begin; }

  INLINE void skip_hidden(const Problem& p) {
    while (!visible) {
      row = unseen_row;
      if (done()) return;
      look_ahead(p);
    }
    const int hidden = __ffs(visible) - 1;
    row -= hidden * p.splits * ROWS;
    visible >>= hidden;
    biased >>= hidden;
  }

  INLINE void look_ahead(const Problem& p) {
    const int first_row = row - int(thread_from_here() % 32) * p.splits * ROWS;
    u32 tile_class = 0;
    int visible_end = 0;  // no row is visible from here to the end of the lane's tile
    if (!is_past_the_end(first_row)) {
      if (mask_element() == SPARSE) {
        const Survey found = survey(p, first_row);
        tile_class = found.tile_class;
        visible_end = max(-found.next_visible, 0) * MASK_CELL * p.packed_heads.value;
      } else {
        tile_class = p.mask_classes ? read_class(p, first_row) : ANY_VISIBLE | ANY_BIAS;
      }
    }
    visible = __ballot_sync(ALL_LANES, tile_class & ANY_VISIBLE);
    biased = __ballot_sync(ALL_LANES, tile_class & ANY_BIAS);
    const int step = p.splits * ROWS;
    unseen_row = row - 32 * step;
    if (mask_element() != SPARSE) return;
    visible_end = __shfl_sync(ALL_LANES, visible_end, 31);
    if (unseen_row >= visible_end) unseen_row -= (u32(unseen_row - visible_end) / step + 1) * step;
  }

  static INLINE Survey survey(const Problem& p, int first_row) {
    const WorkItem& own = saved_item().sequence;
    const u32 first_key = saved_item().first_key, last_key = min(int(first_key) + KEYS, own.key_end) - 1;
    const int first_cell = u32(row_of(p, own, first_row).query) / MASK_CELL;
    const int last_cell = u32(row_of(p, own, first_row + ROWS - 1).query) / MASK_CELL;
    Survey found;
#pragma unroll 1
    for (int head = p.class_strides.head ? p.group - 1 : 0; head >= 0; --head)
#pragma unroll 1
      for (u32 column = first_key / MASK_CELL; column <= last_key / MASK_CELL; ++column)
        found.add(p, line_of_column(p, own.batch, own.first_head + head, column), ~last_cell, ~first_cell);
    return found;
  }

  static INLINE u32 read_class(const Problem& p, int first_row) {
    static_assert(KEYS <= 2 * MASK_CELL, "the tile's first and last keys name all of its cells");
    const WorkItem& own = saved_item().sequence;
    const u32 first_key = saved_item().first_key, last_key = min(int(first_key) + KEYS, own.key_end) - 1;
    const u32 first_cell = u32(row_of(p, own, first_row).query) / MASK_CELL;
    const u32 last_cell = u32(row_of(p, own, first_row + ROWS - 1).query) / MASK_CELL;
    u32 tile_class = 0;
#pragma unroll 1
    for (int head = p.class_strides.head ? p.group - 1 : 0; head >= 0; --head)
#pragma unroll 1
      for (u32 cell = first_cell; cell <= last_cell; ++cell) {
        const char* cells = p.mask_classes + p.class_strides.offset(own.batch, cell, own.first_head + head);
        tile_class |= load_global<u8>(cells + first_key / MASK_CELL * p.class_strides.column);
        if (KEYS > MASK_CELL)
          tile_class |= load_global<u8>(cells + last_key / MASK_CELL * p.class_strides.column);
      }
    return tile_class;
  }
};
