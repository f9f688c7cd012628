// Online softmax over a lane's two rows, in base 2.
#pragma once

#include "fragment.cuh"
#include "problem.cuh"

// The running maximum starts finite, so a row with no visible key yet never computes -inf - -inf.
constexpr float LOWEST_LOGIT = -1e30f;

// How a row's weighted sum becomes its output.
struct RowTotal {
  float factor, log2_sum;
};

// `sum` is of exp2(logit - top). An empty sum gives an output of 0 and a log-sum-exp of -inf.
INLINE RowTotal total_row(float top, float sum) {
  return sum == 0.0f ? RowTotal{0.0f, MINUS_INFINITY} : RowTotal{reciprocal_fast(sum), top + log2_fast(sum)};
}

INLINE RowTotal total_row_with_sink(const Problem& p, int head, float top, float sum) {
  if (!p.sinks) return total_row(top, sum);
  const float sink = load_float(p.sinks + head * p.sink_stride, p.sink_element) * LOG2_E;
  const float joint_top = fmaxf(top, sink), rescale = exp2_fast(top - joint_top);
  RowTotal total = total_row(joint_top, sum * rescale + exp2_fast(sink - joint_top));
  total.factor *= rescale;
  return total;
}

// A row's top follows its largest logit only once that is this far above, so that few tiles rescale the
// output. Weights then reach 2^8, which every type holds.
constexpr float TOP_SLACK = 8.0f;

// For each tile: raise_top, then weigh and rescale_output in either order.
struct Softmax {
  float top[2] = {LOWEST_LOGIT, LOWEST_LOGIT};
  float sum[2] = {};  // of this lane's columns only, until row_sum
  float rescale[2];

  template <int N> INLINE void raise_top(const Problem& p, const float (&scores)[N]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = scores[fragment_index(half, 0)];
#pragma unroll
      for (int j = 1; j < N / 2; ++j) largest = fmaxf(largest, scores[fragment_index(half, j)]);
      largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
      // Kept as it was rounded after scaling, so that all tiles agree on it even under a large bias.
      const float logit = __fmul_rn(largest, p.unit * LOG2_E);
      const float new_top = logit > top[half] + TOP_SLACK ? logit : top[half];
      rescale[half] = exp2_fast(top[half] - new_top);
      top[half] = new_top;
      sum[half] *= rescale[half];
    }
  }

  // Turns scores into weights.
  template <int N> INLINE void weigh(const Problem& p, float (&scores)[N]) {
    // A fused product differs from the rounded top, by too much under a bias past fp16's range.
    const bool fused = mask_element() != FLOAT32 && mask_element() != BFLOAT16;
    const float factor = p.unit * LOG2_E;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float row_top = top[i / 2 % 2];
      scores[i] =
          exp2_fast(fused ? fmaf(scores[i], factor, -row_top) : __fmul_rn(scores[i], factor) - row_top);
      sum[i / 2 % 2] += scores[i];
    }
  }

  template <int N> INLINE void rescale_output(float (&output)[N]) const {
    if (!__any_sync(ALL_LANES, rescale[0] * rescale[1] != 1.0f)) return;
#pragma unroll
    for (int i = 0; i < N; ++i) output[i] *= rescale[i / 2 % 2];
  }

  INLINE float row_sum(int half) const {
    const float pair = sum[half] + __shfl_xor_sync(ALL_LANES, sum[half], 1);
    return pair + __shfl_xor_sync(ALL_LANES, pair, 2);
  }
};
