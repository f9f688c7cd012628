// The parameter block of one attention call: common/problem.cuh's, followed by a quantised cache's scales.
#pragma once

#include "formats.slang"

// Division by a multiplication, which is exact below 2^31.
struct Divisor {
  int value;
  uint multiplier, shift;

  int divide(int x) { return int(uint64_t(uint(x)) * multiplier >> shift); }
}

// Where the keys of a paged cache are.
struct Paging {
  int64_t table_batch_stride, table_page_stride;
  Divisor page_size;
  int pages;

  int page_in(Address table, int batch, int slot) {
    return load_index(table + batch * table_batch_stride, table_page_stride, slot);
  }

  int page_of(Address table, int batch, int key, out int row) {
    const int slot = page_size.divide(key);
    row = key - slot * page_size.value;
    return page_in(table, batch, slot);
  }

  bool has(int page) { return uint(page) < uint(pages); }

  // Whether a page of the keys from `begin` to `end` does not exist. Each thread answers for its share.
  bool lacks_page(Address table, int batch, int begin, int end, int thread) {
    const int last = begin < end ? page_size.divide(end - 1) : -1;
    bool lacks = false;
    for (int slot = page_size.divide(begin) + thread; slot <= last; slot += THREADS)
      lacks = lacks | !has(page_in(table, batch, slot));
    return lacks;
  }
}

// Optional arrays are 0 when absent. launch/parameters.py declares the same fields.
struct Problem {
  Address q, k, v, out, lse, partials, next_item;
  Address mask_classes, mask, sinks, alibi_slopes;
  Address kv_lengths, kv_starts, kv_batch_index, block_table, cu_seqlens_q, cu_seqlens_k, descends;

  Strides k_strides, v_strides;
  int kv_rows, kv_batch, max_queries, max_keys;
  Strides mask_strides, class_strides;

  Strides q_strides, out_strides, lse_strides;
  int64_t sink_stride, slope_batch_stride, slope_head_stride;
  int64_t kv_lengths_stride, kv_starts_stride, kv_batch_index_stride, cu_seqlens_q_stride,
      cu_seqlens_k_stride;
  int64_t output_rows;
  Paging paging;
  int batch, heads, group, qk_size, v_size, q_rows;
  int window_left, window_right, sink_element, ragged_keys, clears_padding;
  float unit, log2_unit, inverse_unit, score_factor;  // a logit is score x unit

  Divisor packed_heads;
  int row_tiles, splits, key_ranges, section_ranges, work_items, merge_teams;
  int tile_rows, pairs_tiles, tma_key_rows, tma_output;

  HeadScale k_scale, v_scale;  // only if the cache is quantised
}

static Problem* p;
static int thread;

// The partial results are fp32: [split, output row, v_size] outputs, then [split, output row] totals.
Address partial_output(int split, int64_t row) {
  return p.partials + (split * p.output_rows + row) * (4 * p.v_size);
}

// A split's maximum score and its sum of weights.
float2* partial_total(int split, int64_t row) {
  return (float2*)(partial_output(p.splits, 0) + (split * p.output_rows + row) * 8);
}

bool is_packed() { return p.cu_seqlens_q != 0; }

int query_boundary(int batch) {
  return clamp(load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, batch), 0, p.q_rows);
}

// Whether a token of a packed q lies before the first sequence or after the last.
bool is_padding(int token) {
  return is_packed() && (token < query_boundary(0) || token >= query_boundary(p.batch));
}

// The running maximum starts at this and hidden scores are set to it, so that nothing computes -inf - -inf.
static const float LOWEST_SCORE = -3.402823466e38;

// The maximum is subtracted before the scale is applied, or a large score would swallow a small difference.
float weight_below(float maximum, float score, float log2_unit) {
  return exp2(exact_sum(score, -maximum) * log2_unit);
}

// Returns what turns a row's weighted sum into its output. A row that saw no key gives 0.
float total_row(int head, float maximum, float sum, out float log_sum_exp) {
  float sink = minus_infinity();
  if (p.sinks != 0) sink = load_float(p.sinks + head * p.sink_stride, p.sink_element);
  log_sum_exp = sink;
  if (asuint(sum) == 0) return 0;
  const float largest = exact_product(maximum, p.unit);
  const bool has_sink = !is_minus_infinity(sink), sink_leads = has_sink && sink > largest;
  const float lesser = has_sink ? exp2(-abs(largest - sink) * LOG2_E) : 0;
  const float total = sink_leads ? sum * lesser + 1 : sum + lesser;
  log_sum_exp = is_nan(total) ? total : (sink_leads ? sink : largest) + log2(total) * LN_2;
  return (sink_leads ? lesser : 1) / total;
}
