// What a backward call adds to the forward call's `Problem`, and the layout of its workspace.
//
// A sequence's rows run over (query, head) with the head fastest, for the heads that are packed together: all
// that share a KV head, or on wgmma only one. The workspace holds them in blocks of 16, and each sequence
// starts a new block.
#pragma once

#include "../common/work_item.cuh"

constexpr int BLOCK_ROWS = 16;

// launch/backward_parameters.py declares the same fields. Optional arrays are null when absent.
struct Gradients {
  const char *d_out, *d_lse;
  char *dq, *dk, *dv, *d_sinks;

  // The workspace.
  char* row_terms;   // a RowTerms for each row of each block
  char* row_maxima;  // fp32, likewise: what is taken from a row's scores first. It is 0 in ordinary rows
  char* extremes;    // an Extremes for each sequence and KV head, which starts as zeros
  char* dq_sums;     // fp32: [copy, block, 8 columns, value of a fragment, lane], but see `for_wgmma`
  char *dk_partials, *dv_partials;  // fp32: [split, as dk or dv], if the rows are split
  char* d_out_copy;  // contiguous, if d_out's own rows cannot be read 16 bytes at a time
  char* sink_terms;  // fp32: [head, token], if the sinks' gradient is wanted

  Strides d_out_strides, d_lse_strides, dq_strides, dk_strides, dv_strides;
  Strides vector_d_out_strides;  // of the copy if there is one, and otherwise of d_out
  i64 dq_copy_bytes, dk_elements, dv_elements;
  u32 dq_block_bytes;
  int kv_heads, tokens;
  int head_packs;       // the heads, divided by those that are packed together
  int row_blocks;       // of one pack, for all sequences
  int sequence_blocks;  // of one sequence, unless q is packed
  int dq_copies;
  int key_step;         // from one key tile of a thread block to its next
  int finds_sequence;   // the key tiles of packed sequences are numbered together
  int strided_outputs;  // out's or d_out's rows cannot be read 16 bytes at a time
  // A lane's four sums of dq are adjacent. A block's terms are negated, and its totals precede its means,
  // each in `transposed_place`.
  int for_wgmma;
  float dv_scale, dqk_scale;
};

// As pack_fragment, but with one branch on the type, which keeps the PTX short.
template <int N> INLINE void pack_pairs(const float* values, u32 (&pairs)[N]) {
  if (is_bf16()) {
#pragma unroll
    for (int i = 0; i < N; ++i) pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pairs[i] = pack_f16(values[2 * i], values[2 * i + 1]);
  }
}

// fp16 would round the small weights of a long row to 0, and their gradients with them. So both carry a gain,
// a power of two that moves them to the top of fp16's range, and the results are divided by it.
INLINE float log2_weight_gain() { return is_bf16() ? 0.0f : 15.0f; }
INLINE float weight_gain() { return is_bf16() ? 1.0f : 0x1p15f; }
INLINE float inverse_power(float gain) { return __uint_as_float((254 << 23) - __float_as_uint(gain)); }

// From their logarithms, which include the gain.
template <int N> INLINE void exponentiate_weights(float (&weights)[N]) {
  constexpr u32 BIASED_MASKS = 1 << FLOAT16 | 1 << BFLOAT16 | 1 << FLOAT32 | 1 << PREPARED;
  // The zeros that stand in for rows past the end get the last row's biases, and must not overflow.
  if (has_alibi() || BIASED_MASKS >> mask_element() & 1)
#pragma unroll
    for (int i = 0; i < N; ++i) weights[i] = fminf(weights[i], log2_weight_gain());
#pragma unroll
  for (int i = 0; i < N; ++i) weights[i] = exp2_fast(weights[i]);
}

// A weight, with its gain, is 2^((its score - the row's maximum) x p.log2_unit - log2_total). Its logit's
// gradient is the weight times (the weight's gradient - mean_gradient).
struct alignas(8) RowTerms {
  float log2_total, mean_gradient;
};
constexpr u32 BLOCK_TERMS_BYTES = BLOCK_ROWS * sizeof(RowTerms);

// In transposed scores a lane has four of a block's rows. This order makes them adjacent.
INLINE int transposed_place(int row) { return row % 8 / 2 * 4 + row / 8 * 2 + row % 2; }

// What `prepare` finds in one sequence and KV head. The first three are for fp16 alone.
struct alignas(16) Extremes {
  float d_out_norm, v_norm, mean_gradient;  // the largest of any row, in size
  u32 has_row_maxima;

  // The gain of the scores' gradients: the largest under which none can overflow, but at least 1.
  INLINE float gradient_gain(const Gradients& g) const {
    if (is_bf16()) return 1.0f;
    const float bound = 1.01f * fmaf(d_out_norm * g.dv_scale, v_norm, mean_gradient);
    const int exponent = int(__float_as_uint(bound) >> 23) - 127;
    return __uint_as_float(127 + clamp(15 - exponent, 0, 40) << 23);
  }
};

INLINE Extremes* extremes_of(const Gradients& g, const WorkItem& item) {
  return reinterpret_cast<Extremes*>(g.extremes) + i64(item.batch) * g.kv_heads + item.kv_head;
}

// `prepare` sets this if the boundaries are out of order. It follows the extremes, and is cleared with them.
INLINE u32* disorder_flag(const Problem& p, const Gradients& g) {
  return reinterpret_cast<u32*>(reinterpret_cast<Extremes*>(g.extremes) + i64(p.batch) * g.kv_heads);
}

// The rows of one sequence, for a KV head's first pack, as a single work item with all the keys that any of
// them may see. Returns their queries.
INLINE int locate_rows(const Problem& p, int batch, int kv_head, WorkItem& item) {
  item.batch = batch;
  item.kv_head = kv_head;
  item.first_head = kv_head * p.group;
  item.first_row = item.split = item.key_begin = 0;
  const Sequence sequence = locate_sequence(p, item);
  item.rows = sequence.queries * p.packed_heads.value;
  item.key_end = sequence.keys;
  item.position = sequence.keys - sequence.queries;
  if (has_lower_bound())
    item.key_begin = clamp(max(sequence.left_padding, item.position - p.window_left), 0, item.key_end);
  if (!sequence.is_valid) item.invalidate();
  return sequence.queries;
}

// Packed sequences are numbered as find_packed_sequence expects.
INLINE i64 first_row_block(const Problem& p, const Gradients& g, const WorkItem& item) {
  const int in_pack = p.cu_seqlens_q ? item.first_token * p.packed_heads.value / BLOCK_ROWS + item.batch
                                     : item.batch * g.sequence_blocks;
  return i64(p.packed_heads.divide(item.first_head)) * g.row_blocks + in_pack;
}

// The sums of dq keep the layout of a fragment, so that each of a warp's additions covers 128 adjacent bytes.
constexpr u32 DQ_VALUE_BYTES = 32 * 4, DQ_COLUMN_BYTES = BLOCK_ROWS * 4;

INLINE int key_boundary(const Problem& p, int batch) {
  return clamp(load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, batch), 0, p.kv_rows);
}

// As find_packed_sequence, for keys.
template <int KEYS> INLINE int find_sequence_of_keys(const Problem& p, int& tile) {
  int batch = 0;
#pragma unroll 1
  for (int step = 1 << 31 - __clz(p.batch); step; step /= 2)
    if (batch + step < p.batch && key_boundary(p, batch + step) / KEYS + batch + step <= tile) batch += step;
  tile -= key_boundary(p, batch) / KEYS + batch;
  return batch;
}
