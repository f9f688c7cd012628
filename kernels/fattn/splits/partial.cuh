// The partial results of a row's splits: how two are merged, and how the last becomes the output.
#pragma once

#include "../common/softmax.cuh"

// Four columns of a row, over some of the keys, not yet divided by the sum of their weights.
struct Partial {
  float4 output = {};
  float2 total = {LOWEST_SCORE, 0.0f};  // the maximum score, and the sum of the weights

  INLINE void add(const Problem& p, const Partial& more) {
    const float maximum = fmaxf(total.x, more.total.x);
    const float own = exp2_fast((total.x - maximum) * p.log2_unit);
    const float other = exp2_fast((more.total.x - maximum) * p.log2_unit);
    output = {output.x * own + more.output.x * other, output.y * own + more.output.y * other,
              output.z * own + more.output.z * other, output.w * own + more.output.w * other};
    total = {maximum, total.y * own + more.total.y * other};
  }

  // Elements are stored one at a time, which serves an `out` of any alignment and strides.
  INLINE void store_as_output(const Problem& p, int batch, int token, int head, int column) const {
    const RowTotal row = total_row(p, head, total.x, total.y);
    const float values[4] = {output.x, output.y, output.z, output.w};
    char* out = p.out + p.out_strides.offset(batch, token, head);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_global(out + (column + i) * p.out_strides.column, u16(pack(values[i] * row.factor, 0.0f)));
    if (p.lse && column == 0) store_global(p.lse + p.lse_strides.offset(batch, token, head), row.log_sum_exp);
  }
};
