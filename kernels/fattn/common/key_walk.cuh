// Walks the key tiles of one work item in order, passing over those that the mask hides wholly.
// A whole warp walks together: each lane looks up the class of one of the next 32 tiles. In a sparse
// mask the last lane also learns where the next visible tile is, and the walk leaps there.
#pragma once

#include "sparse_mask.cuh"
#include "work_item.cuh"

struct KeyTile {
  int first_key;
  bool edge;   // some row's causal, window or length bound falls in it
  bool mixed;  // the explicit mask has to be read
};

template <int KEYS> class KeyWalk {
 public:
  INLINE KeyWalk(const Problem& p, const WorkItem& item) {
    end = item.key_end;
    key = item.key_begin < end ? u32(item.key_begin) / KEYS * KEYS : end;
    clear_begin = max(item.key_begin, item.position + row_of(p, item, item.rows).query - p.window_left);
    clear_end = min(end, item.position + row_of(p, item, 0).query + p.window_right + 1);
    if (mask_element()) look_ahead(p, item), skip_hidden(p, item);
  }

  INLINE bool done() const { return key >= end; }

  INLINE KeyTile tile() const {
    return {key, bool((key + KEYS > clear_end) | (has_lower_bound() & (key < clear_begin))),
            mask_element() && (biased & 1)};
  }

  INLINE void advance(const Problem& p, const WorkItem& item) {
    if (mask_element()) visible &= ~1u, skip_hidden(p, item);
    else key += KEYS;
  }

 private:
  int key, end;
  int clear_begin, clear_end;  // every row sees the keys between these
  u32 visible, biased;         // a bit for each tile from `key` on
  int unseen_key;              // where those bits stop

  INLINE void skip_hidden(const Problem& p, const WorkItem& item) {
    while (!visible) {
      key = unseen_key;
      if (done()) return;
      look_ahead(p, item);
    }
    const int hidden = __ffs(visible) - 1;
    key += hidden * KEYS;
    visible >>= hidden;
    biased >>= hidden;
  }

  INLINE void look_ahead(const Problem& p, const WorkItem& item) {
    const int first_key = key + thread_from_here() % 32 * KEYS;
    Survey found;
    if (first_key < end) {
      if (mask_element() == SPARSE || p.mask_classes) found = survey(p, item, first_key);
      else found.tile_class = ANY_VISIBLE | ANY_BIAS;
    }
    visible = __ballot_sync(ALL_LANES, found.tile_class & ANY_VISIBLE);
    biased = __ballot_sync(ALL_LANES, found.tile_class & ANY_BIAS);
    unseen_key = key + 32 * KEYS;
    if (mask_element() != SPARSE) return;
    const int next = found.next_visible;
    const int next_key = next == NO_CELL ? end : u32(next) * MASK_CELL / KEYS * KEYS;
    unseen_key = max(unseen_key, __shfl_sync(ALL_LANES, next_key, 31));
  }

  INLINE Survey survey(const Problem& p, const WorkItem& item, int first_key) const {
    const u32 first_query = row_of(p, item, 0).query, last_query = row_of(p, item, item.rows).query;
    const u32 last_key = min(first_key + KEYS, end) - 1;
    const int heads = p.class_strides.head ? p.packed_heads.value : 1;
    Survey found;
#pragma unroll 1
    for (int head = item.first_head; head < item.first_head + heads; ++head)
#pragma unroll 1
      for (u32 row = first_query / MASK_CELL; row <= last_query / MASK_CELL; ++row) {
        const char* cells = line_of_row(p, item.batch, head, row);
        if (mask_element() == SPARSE) {
          found.add(p, cells, u32(first_key) / MASK_CELL, last_key / MASK_CELL);
          continue;
        }
#pragma unroll
        for (int step = 0; step < KEYS + (KEYS % MASK_CELL ? MASK_CELL : 0); step += MASK_CELL)
          found.tile_class |= load_global<u8>(cells + min(u32(first_key + step), last_key) / MASK_CELL *
                                                          p.class_strides.column);
      }
    return found;
  }
};
