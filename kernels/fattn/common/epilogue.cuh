// Normalises a warp's 16 output rows and writes them, or their split's partial results, from registers.
#pragma once

#include "softmax.cuh"
#include "work.cuh"

INLINE i64 output_row_index(const Problem& p, const Work& work, Row row) {
  const i64 first_token = p.cu_seqlens_q ? work.first_token : i64(work.batch) * p.q_rows;
  return (first_token + row.query) * p.heads + row.head;
}

// Also writes the log-sum-exp, if `writes_lse`. Of split rows the merge adds the sink.
template <int N>
INLINE void normalise_rows(const Problem& p, const Work& work, int first_row, bool writes_lse,
                           const Softmax& softmax, float (&output)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_of(p, work, first_row + lane_row(half));
    const float top = softmax.top[half], sum = softmax.row_sum(half);
    const RowTotal total = p.partials ? total_row(top, sum) : total_row_with_sink(p, row.head, top, sum);
#pragma unroll
    for (int j = 0; j < N / 2; ++j) output[fragment_index(half, j)] *= total.factor;
    if (!writes_lse || lane_column() != 0 || first_row + lane_row(half) >= work.rows) continue;
    if (p.partials)
      store_global(partial_lse(p, work.split, output_row_index(p, work, row)), total.log2_sum);
    else if (p.lse)
      store_global(p.lse + p.lse_strides.offset(work.batch, work.first_token + row.query, row.head),
                   total.log2_sum * LN_2);
  }
}

template <int N> INLINE void store_partial_row(float* row, int columns, int half, const float (&output)[N]) {
#pragma unroll
  for (int j = 0; j < N / 2; j += 2)
    if (fragment_column(j) < columns)
      store_global(row + lane_column() + fragment_column(j),
                   float2{output[fragment_index(half, j)], output[fragment_index(half, j + 1)]});
}

// Neighbouring lanes trade pairs, so that each store of a row fills a whole 32-byte sector.
template <int N> INLINE void store_final_row(char* row, int columns, int half, const float (&output)[N]) {
  static_assert(N % 8 == 0);
  const bool odd = lane_index() % 2;
  const int column = odd ? lane_column() + 6 : lane_column();
#pragma unroll
  for (int j = 0; j < N / 2; j += 4) {
    const u32 left = pack(output[fragment_index(half, j)], output[fragment_index(half, j + 1)]);
    const u32 right = pack(output[fragment_index(half, j + 2)], output[fragment_index(half, j + 3)]);
    const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
    if (fragment_column(j) < columns - column)
      store_global(row + 2 * column + 2 * fragment_column(j),
                   uint2{odd ? traded : left, odd ? right : traded});
  }
}

template <int N>
INLINE void store_rows(const Problem& p, const Work& work, int first_row, int first_column,
                       const float (&output)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_of(p, work, first_row + lane_row(half));
    const int columns = first_row + lane_row(half) < work.rows ? p.v_size - first_column : 0;
    if (p.partials) {
      store_partial_row(partial_output(p, work.split, output_row_index(p, work, row)) + first_column, columns,
                        half, output);
    } else {
      char* start = p.out + p.out_strides.offset(work.batch, work.first_token + row.query, row.head);
      store_final_row(start + 2 * first_column, columns, half, output);
    }
  }
}
