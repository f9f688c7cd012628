// What common/mask.cuh and common/dropout.cuh do, for a fragment whose 16 rows are keys, and whose columns
// are successive queries of one head.
#pragma once

#include "../common/dropout.cuh"
#include "../common/mask.cuh"

// Where a warp's fragment starts. The first query is a multiple of the fragment's width.
struct Corner {
  int head, query, key;
};

template <int N>
INLINE void add_transposed_alibi(const Problem& p, const WorkItem& item, Corner own, float (&scores)[N]) {
  const char* slope = p.alibi_slopes + item.batch * p.slope_batch_stride + own.head * p.slope_head_stride;
  const float step = -load_global<float>(slope) * p.inverse_unit;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float distance = float(item.position + own.query - own.key - 8 * half);
#pragma unroll
    for (int j = 0; j < N / 2; ++j)
      scores[fragment_index(half, j)] += step * fabsf(distance + float(fragment_column(j)));
  }
}

template <Element ELEMENT, int N>
INLINE void add_transposed_values(const Problem& p, const WorkItem& item, Corner own, float (&scores)[N]) {
  const auto column = [&](int half) { return min(own.key + 8 * half, item.key_end - 1); };
  const int last_query = item.rows - 1, column_stride = int(p.mask_strides.column);
  const char* first =
      p.mask + p.mask_strides.offset(item.batch, 0, own.head) + i64(column(0)) * column_stride;
  const i64 to_second = i64(column(1) - column(0)) * column_stride;
  // In batches, as in add_raw_mask.
  constexpr int BATCH = 4;
#pragma unroll
  for (int j = 0; j < N / 2; ++j) {
    const int query = own.query + fragment_column(j);
    if (j && j % BATCH == 0 && !__any_sync(ALL_LANES, query <= last_query)) return;
    const char* row = first + u32(min(query, last_query)) * p.mask_strides.row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& score = scores[fragment_index(half, j)];
      if (ELEMENT == BOOLEAN) score = load_global<u8>(row + half * to_second) ? score : MINUS_INFINITY;
      else add_bias(p, load_mask_bias(row + half * to_second, ELEMENT), score);
    }
  }
}

// Each lane looks up one query of every 32.
template <int N>
INLINE void add_transposed_runs(const Problem& p, const WorkItem& item, Corner corner, u32 lane,
                                float (&scores)[N]) {
#pragma unroll
  for (int first = 0; first < N / 2; first += 8) {
    const u32 query = min(corner.query + 4 * first + int(lane), item.rows - 1), key = corner.key;
    const char* line = line_of_row(p, item.batch, corner.head, query / MASK_CELL);
    const u32 looked_up = u32(visible_keys(p, line, query, key / MASK_CELL) >> key % MASK_CELL);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const u32 seen = __shfl_sync(ALL_LANES, looked_up, lane_column(lane) + fragment_column(j));
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (!(seen & 1u << lane_row(half, lane))) scores[fragment_index(half, first + j)] = MINUS_INFINITY;
    }
  }
}

template <int N>
INLINE void hide_transposed(const Problem& p, const WorkItem& item, Corner own, float (&scores)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = own.key + 8 * half, level = key - item.position - own.query;  // the column at this key
    const bool exists = (key < item.key_end) & (!has_lower_bound() | (key >= item.key_begin));
    const int begin = exists ? max(level, 0) - p.window_right : 2 * N;
#pragma unroll
    for (int j = 0; j < N / 2; ++j)
      if (fragment_column(j) < begin) scores[fragment_index(half, j)] = MINUS_INFINITY;
    if (!has_lower_bound()) continue;
    const int last = min(level, 2 * N) + p.window_left;
#pragma unroll
    for (int j = 0; j < N / 2; ++j)
      if (fragment_column(j) > last) scores[fragment_index(half, j)] = MINUS_INFINITY;
  }
}

// As apply_mask, after reshape_scores.
template <int N>
INLINE void apply_transposed_mask(const Problem& p, const WorkItem& item, Corner corner, bool edge,
                                  bool mixed, float (&scores)[N]) {
  const u32 lane = thread_from_here() % 32;
  const Corner own{corner.head, corner.query + lane_column(lane), corner.key + lane_row(0, lane)};
  if (has_alibi()) add_transposed_alibi(p, item, own, scores);
  if (mask_element() && mixed) {
    if (mask_element() == SPARSE) add_transposed_runs(p, item, corner, lane, scores);
    else if (mask_element() == BOOLEAN) add_transposed_values<BOOLEAN>(p, item, own, scores);
    else if (mask_element() == BFLOAT16) add_transposed_values<BFLOAT16>(p, item, own, scores);
    else if (mask_element() == FLOAT32) add_transposed_values<FLOAT32>(p, item, own, scores);
    else add_transposed_values<FLOAT16>(p, item, own, scores);  // a prepared mask too
  }
  if (edge) hide_transposed(p, item, own, scores);
}

// Which of a fragment's N values dropout drops. The pattern is drawn untransposed, with one bit of a 16-bit
// element for each 8 x 8 of it, so that one instruction transposes sixteen of those.
template <int N> class DroppedBits {
 public:
  INLINE void draw(const Problem& p, const Dropout& dropout, WorkItem item, Corner corner) {
    item.first_head = corner.head;
#pragma unroll 1
    for (int block = N / 8 - 1; block >= 0; --block) {
      word <<= 4;
      for_each_dropped<8>(p, dropout, item, corner.query + 16 * block, corner.key,
                          [&](int i) { word |= 1u << (i % 2 * 16 + (i & 2) + i / 4); });
    }
    word = transpose_matrix(word);
  }

  INLINE bool operator[](int i) const { return word & 1u << (i % 2 * 16 + i / 2); }

 private:
  u32 word = 0;
};
