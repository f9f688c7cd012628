// The tokens of a packed q that no work item covers: those before the first sequence or after the last,
// and those of a sequence that is longer than its mask.
#pragma once

#include "work_item.cuh"

INLINE bool is_padding(const Problem& p, int token) {
  if (!p.cu_seqlens_q) return false;
  if (token < query_boundary(p, 0) || token >= query_boundary(p, p.batch)) return true;
  if (p.max_queries == p.q_rows) return false;
  int low = 0, high = p.batch;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (query_boundary(p, middle) <= token) low = middle;
    else high = middle;
  }
  return token - query_boundary(p, low) >= p.max_queries;
}

// Gives these tokens the results of a query that sees no key. An output that the caller gave is left alone,
// and a new one is contiguous.
INLINE void clear_tokens(const Problem& p, int first, int end, i64 thread, i64 threads) {
  if (first >= end) return;
  const i64 token_chunks = p.clears_padding ? i64(p.heads) * (p.v_size / 8) : 0;
#pragma unroll 1
  for (i64 chunk = first * token_chunks + thread; chunk < end * token_chunks; chunk += threads)
    store_global(p.out + 16 * chunk, uint4{});
#pragma unroll 1
  for (int head = 0; p.lse && head < p.heads; ++head)
#pragma unroll 1
    for (i64 token = first + thread; token < end; token += threads)
      store_global(p.lse + p.lse_strides.offset(0, int(token), head), MINUS_INFINITY);
}

// Every block calls this, with `threads` of its threads, numbered from 0.
INLINE void clear_padding(const Problem& p, int thread, int threads) {
  if (!p.cu_seqlens_q) return;
  const i64 grid_thread = i64(blockIdx.x) * threads + thread, grid_threads = i64(gridDim.x) * threads;
#pragma unroll 1
  for (int side = 0; side < 2; ++side)
    clear_tokens(p, side ? query_boundary(p, p.batch) : 0, side ? p.q_rows : query_boundary(p, 0),
                 grid_thread, grid_threads);
  if (!mask_element()) return;
#pragma unroll 1
  for (int batch = blockIdx.x; batch < p.batch; batch += gridDim.x)
    clear_tokens(p, query_boundary(p, batch) + p.max_queries, query_boundary(p, batch + 1), thread, threads);
}
