// The tokens of a packed q that no work item covers: those before the first sequence or after the last, and
// all of them if the boundaries are out of order, since no token's sequence is then known.
#pragma once

#include "work_item.cuh"

INLINE bool is_padding(const Problem& p, int token) {
  return p.cu_seqlens_q && (token < query_boundary(p, 0) || token >= query_boundary(p, p.batch));
}

// Whether some boundary is above the next. Each of `threads` answers for its share.
INLINE bool some_descend(const Problem& p, const char* boundaries, i64 stride, u32 thread, u32 threads) {
  bool descends = false;
#pragma unroll 1
  for (u32 batch = thread; batch < p.batch; batch += threads)
    descends |= load_index(boundaries, stride, batch) > load_index(boundaries, stride, batch + 1);
  return descends;
}

// The whole block calls this. If every block read all boundaries of a large batch, the cost would grow with
// its square, so there merge.cu's `check_order` has run first.
INLINE bool is_out_of_order(const Problem& p) {
  if (p.descends) return __any_sync(ALL_LANES, load_global<int>(p.descends));
  return any_in_block(some_descend(p, p.cu_seqlens_q, p.cu_seqlens_q_stride, threadIdx.x, blockDim.x));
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

INLINE void invalidate_all_tokens(const Problem& p, i64 thread, i64 threads) {
#pragma unroll 1
  for (i64 row = thread; row < p.output_rows; row += threads) {
    const int token = u32(row) / p.heads, head = int(row) - token * p.heads;
    char* out = p.out + p.out_strides.offset(0, token, head);
#pragma unroll 1
    for (int column = 0; column < p.v_size; ++column, out += p.out_strides.column)
      store_global(out, u16(NAN_PAIR));
    if (p.lse) store_global(p.lse + p.lse_strides.offset(0, token, head), NOT_A_NUMBER);
    if (p.partials) store_global(partial_total(p, 0, row), float2{0.0f, NOT_A_NUMBER});  // for the merge
  }
}

// The whole of every block calls this first. It returns whether the block is to go on to its work items.
INLINE bool write_uncovered_tokens(const Problem& p) {
  if (!p.cu_seqlens_q) return true;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, threads = i64(gridDim.x) * blockDim.x;
  if (is_out_of_order(p)) return invalidate_all_tokens(p, thread, threads), false;
#pragma unroll 1
  for (int side = 0; side < 2; ++side)
    clear_tokens(p, side ? query_boundary(p, p.batch) : 0, side ? p.q_rows : query_boundary(p, 0), thread,
                 threads);
  return true;
}
