// Masking, for every family: softcap, then ALiBi and the explicit mask, then causal, window and length.
#pragma once

#include "fragment.cuh"
#include "key_walk.cuh"

template <int N> INLINE void reshape_scores(const Problem& p, float (&scores)[N]) {
  if (score_form() == PLAIN_SCORES) return;
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] *= p.score_factor;
  if (score_form() != CAPPED_SCORES) return;
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = tanh_fast(scores[i]);
}

template <int N>
INLINE void add_alibi(const Problem& p, const WorkItem& item, Row row, int key, int half,
                      float (&scores)[N]) {
  const char* slope = p.alibi_slopes + item.batch * p.slope_batch_stride + row.head * p.slope_head_stride;
  const float step = -load_global<float>(slope) * p.inverse_unit;
  const float distance = float(item.position + row.query - key);
#pragma unroll
  for (int j = 0; j < N / 2; ++j)
    scores[fragment_index(half, j)] += step * fabsf(distance - float(fragment_column(j)));
}

// A hidden score is replaced, because it may be NaN.
INLINE void add_bias(const Problem& p, float bias, float& score) {
  score = bias == MINUS_INFINITY ? MINUS_INFINITY : fmaf(bias, p.inverse_unit, score);
}

// A prepared mask has slack behind it, so a tile that overhangs its rows needs no clamping.
// A mask with a single column repeats that column across a cell, and has a column stride of 0.
template <int N>
INLINE void add_prepared_mask(const Problem& p, const char* row, int key, int half, float (&scores)[N]) {
#pragma unroll
  for (int j = 0; j < N / 2; j += 2) {
    const int within_cell = fragment_column(j) % MASK_CELL;
    const char* cell = row + u32(key + fragment_column(j) - within_cell) * u32(p.mask_strides.column);
    const u32 pair = load_global<u32>(cell + 2 * within_cell);
    add_bias(p, f16_to_float(u16(pair)), scores[fragment_index(half, j)]);
    add_bias(p, f16_to_float(u16(pair >> 16)), scores[fragment_index(half, j + 1)]);
  }
}

template <Element ELEMENT, int N>
INLINE void add_raw_mask(const Problem& p, const char* row, int key, int last_key, int half,
                         float (&scores)[N]) {
  // The assembler starts all the loads that it can see at once, and would spill their results. So they come
  // in batches, each behind a branch that is the same for the whole warp.
  constexpr int BATCH = N / 2 < 16 ? N / 2 : N % 32 ? N / 4 : 16;
#pragma unroll
  for (int first = 0; first < N / 2; first += BATCH) {
    if (N > 16 && !__any_sync(ALL_LANES, key + fragment_column(first) <= last_key)) return;
#pragma unroll
    for (int j = first; j < first + BATCH && j < N / 2; ++j) {
      const char* address = row + i64(min(key + fragment_column(j), last_key)) * int(p.mask_strides.column);
      float& score = scores[fragment_index(half, j)];
      if (ELEMENT == BOOLEAN) score = load_global<u8>(address) ? score : MINUS_INFINITY;
      else add_bias(p, load_mask_bias(address, ELEMENT), score);
    }
  }
}

// A fragment's first key is a multiple of its width, so only an odd width can straddle the edge of a cell.
template <int N>
INLINE void add_sparse_mask(const Problem& p, const WorkItem& item, Row row, u32 key, int half,
                            float (&scores)[N]) {
  constexpr int WIDTH = 2 * N, CELL_VALUES = MASK_CELL / 4;
  const char* line = line_of_row(p, item.batch, row.head, u32(row.query) / MASK_CELL);
#pragma unroll
  for (int first = 0; first < N / 2; first += CELL_VALUES) {
    const u32 cell = key / MASK_CELL + first / CELL_VALUES, offset = key % MASK_CELL;
    u64 seen = visible_keys(p, line, row.query, cell) >> offset;
    if (WIDTH % MASK_CELL && MASK_CELL % WIDTH && offset + min(WIDTH - 4 * first, MASK_CELL) - 6 > MASK_CELL)
      seen |= visible_keys(p, line, row.query, cell + 1) << (MASK_CELL - offset);
#pragma unroll
    for (int j = first; j < first + CELL_VALUES && j < N / 2; ++j) {
      const int bit = fragment_column(j - first);
      if (!(u32(seen >> bit / 32 * 32) & 1u << bit % 32)) scores[fragment_index(half, j)] = MINUS_INFINITY;
    }
  }
}

template <int N>
INLINE void add_mask(const Problem& p, const WorkItem& item, Row row, int key, int half, float (&scores)[N]) {
  const char* values = p.mask + p.mask_strides.offset(item.batch, row.query, row.head);
  const int last_key = item.key_end - 1;
  key = from_here(key);
  if (mask_element() == SPARSE) add_sparse_mask(p, item, row, key, half, scores);
  else if (mask_element() == PREPARED) add_prepared_mask(p, values, key, half, scores);
  else if (mask_element() == BOOLEAN) add_raw_mask<BOOLEAN>(p, values, key, last_key, half, scores);
  else if (mask_element() == FLOAT16) add_raw_mask<FLOAT16>(p, values, key, last_key, half, scores);
  else if (mask_element() == BFLOAT16) add_raw_mask<BFLOAT16>(p, values, key, last_key, half, scores);
  else add_raw_mask<FLOAT32>(p, values, key, last_key, half, scores);
}

template <int N>
INLINE void hide_out_of_bounds(const Problem& p, const WorkItem& item, Row row, int key, int half,
                               float (&scores)[N]) {
  const int position = item.position + row.query;
  const int end = min(item.key_end, position + p.window_right + 1) - key;
#pragma unroll
  for (int j = 0; j < N / 2; ++j)
    if (fragment_column(j) >= end) scores[fragment_index(half, j)] = MINUS_INFINITY;
  if (!has_lower_bound()) return;
  const int begin = max(item.key_begin, position - p.window_left) - key;
#pragma unroll
  for (int j = 0; j < N / 2; ++j)
    if (fragment_column(j) < begin) scores[fragment_index(half, j)] = MINUS_INFINITY;
}

INLINE bool needs_mask(KeyTile tile) {
  return score_form() != PLAIN_SCORES || has_alibi() || tile.edge || (mask_element() && tile.mixed);
}

// `scores` is a warp's fragment: 16 rows from `first_row` of the work item, and keys from `tile.first_key`.
template <int N>
INLINE void apply_mask(const Problem& p, const WorkItem& item, int first_row, KeyTile tile,
                       float (&scores)[N]) {
  const u32 lane = thread_from_here() % 32;
  const int key = tile.first_key + lane_column(lane);
  const auto row = [&](int half) { return row_of(p, item, first_row + lane_row(half, lane)); };
  reshape_scores(p, scores);
  if (has_alibi()) add_alibi(p, item, row(0), key, 0, scores), add_alibi(p, item, row(1), key, 1, scores);
  if (mask_element() && tile.mixed)
    add_mask(p, item, row(0), key, 0, scores), add_mask(p, item, row(1), key, 1, scores);
  if (tile.edge)
    hide_out_of_bounds(p, item, row(0), key, 0, scores), hide_out_of_bounds(p, item, row(1), key, 1, scores);
}
