// The parameter block of one attention call. launch/parameters.py declares the same fields.
#pragma once

#include "elements.cuh"

// Where the keys of a paged cache are.
struct Paging {
  i64 table_batch_stride, table_page_stride;
  Divisor page_size;
  int pages;

  // The page that holds a key, or `pages` if the table names none that exists.
  INLINE int page_of(const char* table, int batch, int key, int& row) const {
    const int slot = page_size.divide(key);
    row = key - slot * int(page_size.value);
    return int(min(u32(load_index(table + batch * table_batch_stride, table_page_stride, slot)), u32(pages)));
  }

  // Whether a page of the keys from `begin` to `end` does not exist. Each of `threads` answers for its share.
  INLINE bool lacks_page(const char* table, int batch, int begin, int end, int thread, int threads) const {
    if (begin >= end) return false;
    const int last = page_size.divide(end - 1);
    bool lacks = false;
#pragma unroll 1
    for (int slot = page_size.divide(begin) + thread; slot <= last; slot += 4 * threads)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        lacks |= u32(load_index(table + batch * table_batch_stride, table_page_stride,
                                min(slot + i * threads, last))) >= u32(pages);
    return lacks;
  }
};

// Optional arrays are null when absent. All strides are in bytes.
struct Problem {
  // Addresses, which change with every call.
  const char *q, *k, *v;
  char *out, *lse;
  char* partials;  // fp32: [split, output row, v_size] outputs, then [split, output row] totals
  u32* next_item;  // the persistent scheduler's counter
  const char *mask_classes, *mask, *sinks, *alibi_slopes;
  const char *kv_lengths, *kv_starts, *kv_batch_index, *block_table, *cu_seqlens_q, *cu_seqlens_k;
  const char* descends;  // an int: whether cu_seqlens_q is out of order, where an earlier launch has looked

  // What changes as a cache grows.
  Strides k_strides, v_strides;
  int kv_rows, kv_batch;      // the extents of K and V
  int max_queries, max_keys;  // bounds on one sequence
  Strides mask_strides, class_strides;

  // The rest of the call.
  Strides q_strides, out_strides, lse_strides;
  i64 sink_stride, slope_batch_stride, slope_head_stride;
  i64 kv_lengths_stride, kv_starts_stride, kv_batch_index_stride, cu_seqlens_q_stride, cu_seqlens_k_stride;
  i64 output_rows;  // tokens x heads
  Paging paging;
  int batch, heads, group, qk_size, v_size, q_rows;
  int window_left, window_right, sink_element;
  int ragged_keys;     // K and V may hold rows that belong to no sequence
  int clears_padding;  // the output is a new array
  // A logit is score x unit. Scores stay in that unit, so that scaling them costs no instruction.
  float unit, log2_unit, inverse_unit, score_factor;

  // The plan. work_item.cuh explains key ranges and sections.
  Divisor packed_heads;  // query heads that share a tile's rows
  int row_tiles, splits, key_ranges, section_ranges, work_items, merge_teams;
  int tile_rows, pairs_tiles, tma_key_rows, tma_output;  // for wgmma.cu alone
};

// A tile whose sums nearly fill the registers is compiled without dense masks, which would make it spill.
#ifndef TAKES_MASK
#define TAKES_MASK 1
#endif

// JIT-time constants: the assembler removes the code of every option that is off.
enum ScoreForm { PLAIN_SCORES, PRESCALED_SCORES, CAPPED_SCORES };
INLINE int score_form() { return PTXWHEEL_CONSTANT(SCORE_FORM); }
INLINE int mask_element() {
  const int element = PTXWHEEL_CONSTANT(MASK);
  return TAKES_MASK ? element : element == SPARSE ? SPARSE : NO_ELEMENT;
}
INLINE bool has_alibi() { return PTXWHEEL_CONSTANT(ALIBI); }
INLINE bool has_lower_bound() { return PTXWHEEL_CONSTANT(LOWER_BOUND); }  // a left window or left padding
INLINE bool is_paged() { return PTXWHEEL_CONSTANT(PAGED); }
INLINE bool is_strided() { return PTXWHEEL_CONSTANT(STRIDED); }  // rows cannot be read 16 bytes at a time
INLINE int slots() { return PTXWHEEL_CONSTANT(SLOTS); }  // the depth of the ring of K and V tiles
INLINE bool v_in_k() { return PTXWHEEL_CONSTANT(V_IN_K); }  // V is K's first columns, and is not loaded again

INLINE float* partial_output(const Problem& p, int split, i64 row) {
  return reinterpret_cast<float*>(p.partials) + (split * p.output_rows + row) * p.v_size;
}

// A split's maximum score and its sum of weights. One log-sum-exp would round the sum away under a large
// maximum.
INLINE float2* partial_total(const Problem& p, int split, i64 row) {
  return reinterpret_cast<float2*>(partial_output(p, p.splits, 0)) + split * p.output_rows + row;
}
