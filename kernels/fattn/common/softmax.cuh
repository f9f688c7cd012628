// Online softmax over a lane's two rows.
//
// Scores and their running maximum stay unscaled: a logit is score x p.unit. Wherever a large value could
// swallow a small one, the maximum is subtracted before the scale is applied.
#pragma once

#include "fragment.cuh"
#include "problem.cuh"

// The running maximum starts finite, so a row with no visible key yet never computes -inf - -inf.
constexpr float LOWEST_SCORE = -3.402823466e38f;

// How a row's weighted sum becomes its output.
struct RowTotal {
  float factor, log_sum_exp;
};

// `sum` is the sum of exp(logit - the maximum's logit). A row that saw no key gives an output of 0.
INLINE RowTotal total_row(const Problem& p, int head, float maximum, float sum) {
  const float sink = p.sinks ? load_float(p.sinks + head * p.sink_stride, p.sink_element) : MINUS_INFINITY;
  if (sum == 0.0f) return {0.0f, sink};
  const float above_sink = p.sinks ? fmaf(maximum, p.unit, -sink) : -MINUS_INFINITY;
  const float lesser = exp2_fast(-fabsf(above_sink) * LOG2_E);
  const bool sink_leads = above_sink < 0.0f;
  const float total = sink_leads ? sum * lesser + 1.0f : sum + lesser;
  return {(sink_leads ? lesser : 1.0f) * reciprocal_fast(total),
          (sink_leads ? sink : maximum * p.unit) + log2_fast(total) * LN_2};
}

// A row's maximum is raised only once a weight would pass 2^8, so that few tiles rescale the output.
// Every type holds such a weight.
constexpr float LARGEST_LOG2_WEIGHT = 8.0f;

// Up to this size, rounding the scaled maximum changes a weight by no more than 2^-15 of itself.
constexpr float LARGEST_FUSED_OFFSET = 1024.0f;

// For each tile, call `find_largest`. If it is true in any lane of the warp, which is rare after the first
// tile, call `raise_maximum` and `rescale_output`. Then call `exponentiate`.
struct Softmax {
  float maximum[2] = {LOWEST_SCORE, LOWEST_SCORE};
  float sum[2] = {};  // of this lane's columns only, until row_sum
  float largest[2], offset[2], rescale[2];  // passed from one step of a tile to the next

  template <int N> INLINE bool find_largest(const Problem& p, const float (&scores)[N]) {
    bool needs_raising = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = scores[fragment_index(half, 0)];
#pragma unroll
      for (int j = 1; j < N / 2; ++j) largest[half] = fmaxf(largest[half], scores[fragment_index(half, j)]);
      offset[half] = maximum[half] * p.log2_unit;
      needs_raising |= fmaf(largest[half], p.log2_unit, -offset[half]) > LARGEST_LOG2_WEIGHT;
      needs_raising |= fabsf(offset[half]) > LARGEST_FUSED_OFFSET;
    }
    return needs_raising;
  }

  // Each row's result depends on that row alone, whichever row brought the warp here.
  template <int N> INLINE void raise_maximum(const Problem& p, float (&scores)[N]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float in_row = fmaxf(largest[half], __shfl_xor_sync(ALL_LANES, largest[half], 1));
      in_row = fmaxf(in_row, __shfl_xor_sync(ALL_LANES, in_row, 2));
      const float excess = fabsf(offset[half]) > LARGEST_FUSED_OFFSET
                               ? (in_row - maximum[half]) * p.log2_unit
                               : fmaf(in_row, p.log2_unit, -offset[half]);
      const bool rises = excess > LARGEST_LOG2_WEIGHT;
      rescale[half] = rises ? exp2_fast((maximum[half] - in_row) * p.log2_unit) : 1.0f;
      sum[half] *= rescale[half];
      if (rises) maximum[half] = in_row;
      offset[half] = maximum[half] * p.log2_unit;
      // Normally one multiply-add scales a score and subtracts the maximum. A large maximum would be
      // rounded too coarsely for that, so it is subtracted first.
      const bool is_large = fabsf(offset[half]) > LARGEST_FUSED_OFFSET;
      const float amount = is_large ? maximum[half] : 0.0f;
      if (is_large) offset[half] = 0.0f;
#pragma unroll
      for (int j = 0; j < N / 2; ++j) scores[fragment_index(half, j)] -= amount;
    }
  }

  template <int N> INLINE void rescale_output(float (&output)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) output[i] *= rescale[i / 2 % 2];
  }

  // Turns scores into weights.
  template <int N> INLINE void exponentiate(const Problem& p, float (&scores)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = exp2_fast(fmaf(scores[i], p.log2_unit, -offset[i / 2 % 2]));
      sum[i / 2 % 2] += scores[i];
    }
  }

  INLINE float row_sum(int half) const {
    const float pair = sum[half] + __shfl_xor_sync(ALL_LANES, sum[half], 1);
    return pair + __shfl_xor_sync(ALL_LANES, pair, 2);
  }
};
