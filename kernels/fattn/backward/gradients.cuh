// What a backward call adds to the forward call's `Problem`, and the layout of its workspace.
//
// A sequence's rows run over (query, head) with the head fastest, for all the heads that share a KV head.
// The workspace holds them in blocks of 16, and each sequence starts a new block.
#pragma once

#include "../common/work_item.cuh"

constexpr int BLOCK_ROWS = 16;

// launch/backward_parameters.py declares the same fields. Optional arrays are null when absent.
struct Gradients {
  const char *d_out, *d_lse;
  char *dq, *dk, *dv, *d_sinks;

  // The workspace.
  char* row_terms;   // a RowTerms for each row of each block
  char* dq_sums;     // fp32: [copy, block, 8 columns, value of a fragment, lane]
  char *dk_partials, *dv_partials;  // fp32: [split, as dk or dv], if the rows are split
  char* d_out_copy;  // contiguous, if d_out's own rows cannot be read 16 bytes at a time
  char* sink_terms;  // fp32: [head, token], if the sinks' gradient is wanted

  Strides d_out_strides, d_lse_strides, dq_strides, dk_strides, dv_strides;
  Strides vector_d_out_strides;  // of the copy if there is one, and otherwise of d_out
  i64 dq_copy_bytes, dk_elements, dv_elements;
  u32 dq_block_bytes;
  int kv_heads, tokens;
  int row_blocks;       // of one KV head, for all sequences
  int sequence_blocks;  // of one sequence, unless q is packed
  int dq_copies;
  int key_step;         // from one key tile of a thread block to its next
  int finds_sequence;   // the key tiles of packed sequences are numbered together
  int strided_outputs;  // out's or d_out's rows cannot be read 16 bytes at a time
  float dv_scale, dqk_scale;
};

// A weight is 2^(its logit x log2(e) - log2_total), and its logit's gradient is the weight times (the
// weight's gradient - mean_gradient).
struct alignas(8) RowTerms {
  float log2_total, mean_gradient;
};

// All rows of one sequence and KV head, as a single work item without its keys. Returns their queries.
INLINE int locate_rows(const Problem& p, int batch, int kv_head, WorkItem& item) {
  item.batch = batch;
  item.kv_head = kv_head;
  item.first_head = kv_head * p.group;
  item.first_row = item.first_token = item.split = 0;
  int queries = p.max_queries;
  if (p.cu_seqlens_q) {
    item.first_token = query_boundary(p, batch);
    queries = clamp(query_boundary(p, batch + 1) - item.first_token, 0, queries);
  }
  item.rows = queries * p.group;
  return queries;
}

// Packed sequences are numbered as find_packed_sequence expects.
INLINE i64 first_row_block(const Problem& p, const Gradients& g, const WorkItem& item) {
  const int in_head = p.cu_seqlens_q ? item.first_token * p.group / BLOCK_ROWS + item.batch
                                     : item.batch * g.sequence_blocks;
  return i64(item.kv_head) * g.row_blocks + in_head;
}

// The sums of dq keep the layout of a fragment, so that each of a warp's additions covers 128 adjacent bytes.
constexpr u32 DQ_VALUE_BYTES = 32 * 4, DQ_COLUMN_BYTES = BLOCK_ROWS * 4;

INLINE int key_boundary(const Problem& p, int batch) {
  return clamp(load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, batch), 0, p.kv_rows);
}
