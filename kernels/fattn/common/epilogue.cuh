// Normalises a warp's 16 output rows and writes them, or their split's partial results, from registers.
#pragma once

#include "softmax.cuh"
#include "work_item.cuh"

INLINE i64 output_row_index(const Problem& p, const WorkItem& item, Row row) {
  const i64 first_token = p.cu_seqlens_q ? item.first_token : i64(item.batch) * p.q_rows;
  return (first_token + row.query) * p.heads + row.head;
}

// Also writes the log-sum-exp, if `writes_lse`. A split's rows are left as they are, for the merge to
// normalise, and their totals are written instead.
template <int N>
INLINE void normalise_rows(const Problem& p, const WorkItem& item, int first_row, bool writes_lse,
                           const Softmax& softmax, float (&output)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_of(p, item, first_row + lane_row(half));
    const float maximum = softmax.maximum[half];
    const float sum = softmax.row_sum(half) * (item.is_invalid() ? NOT_A_NUMBER : softmax.inverse_gain());
    const RowTotal total = p.partials ? RowTotal{1.0f, 0.0f} : total_row(p, row.head, maximum, sum);
    const float factor = total.factor * softmax.inverse_gain();
#pragma unroll
    for (int j = 0; j < N / 2; ++j) output[fragment_index(half, j)] *= factor;
    if (!writes_lse || lane_column() != 0 || first_row + lane_row(half) >= item.rows) continue;
    if (p.partials)
      store_global(partial_total(p, item.split, output_row_index(p, item, row)), float2{maximum, sum});
    else if (p.lse)
      store_global(p.lse + p.lse_strides.offset(item.batch, item.first_token + row.query, row.head),
                   total.log_sum_exp);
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
INLINE void store_rows(const Problem& p, const WorkItem& item, int first_row, int first_column,
                       const float (&output)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_of(p, item, first_row + lane_row(half));
    const int columns = first_row + lane_row(half) < item.rows ? p.v_size - first_column : 0;
    if (p.partials) {
      store_partial_row(partial_output(p, item.split, output_row_index(p, item, row)) + first_column, columns,
                        half, output);
    } else {
      char* start = p.out + p.out_strides.offset(item.batch, item.first_token + row.query, row.head);
      store_final_row(start + 2 * first_column, columns, half, output);
    }
  }
}
