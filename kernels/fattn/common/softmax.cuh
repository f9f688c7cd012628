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

// The tensor-core families round their weights to the type that they are compiled for.
#ifdef BF16
constexpr bool HAS_F16_WEIGHTS = !BF16;
#else
constexpr bool HAS_F16_WEIGHTS = false;
#endif

// Up to this size, rounding the scaled maximum changes a weight by no more than 2^-15 of itself.
constexpr float LARGEST_FUSED_OFFSET = 1024.0f;

// For each tile, call `find_largest`. If it is true in any lane of the warp, which is rare after the first
// tile, call `raise_maximum` and `rescale_output`. Then call `exponentiate`.
struct Softmax {
  bool has_f16_weights = HAS_F16_WEIGHTS;
  float maximum[2] = {LOWEST_SCORE, LOWEST_SCORE};
  float sum[2] = {};  // of this lane's columns only, until row_sum
  float largest[2], offset[2], rescale[2];  // passed from one step of a tile to the next

  // fp16 would round a weight below 2^-25 to 0, and a long row's many small weights add up. So the weights,
  // their sum and the output carry a gain, which moves them to the top of fp16's range.
  INLINE float log2_gain() const { return has_f16_weights ? 12.0f : 0.0f; }
  INLINE float inverse_gain() const { return has_f16_weights ? 0x1p-12f : 1.0f; }
  // A row's maximum is raised only once a weight would pass this, so that few tiles rescale the output.
  INLINE float largest_log2_weight() const { return has_f16_weights ? 15.9f : 8.0f; }

  INLINE float offset_of(const Problem& p, float score) const {
    return fmaf(score, p.log2_unit, -log2_gain());
  }

  template <int N> INLINE bool find_largest(const Problem& p, const float (&scores)[N]) {
    bool needs_raising = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = scores[fragment_index(half, 0)];
#pragma unroll
      for (int j = 1; j < N / 2; ++j) largest[half] = fmaxf(largest[half], scores[fragment_index(half, j)]);
      offset[half] = offset_of(p, maximum[half]);
      needs_raising |= fmaf(largest[half], p.log2_unit, -offset[half]) > largest_log2_weight();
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
                               ? (in_row - maximum[half]) * p.log2_unit + log2_gain()
                               : fmaf(in_row, p.log2_unit, -offset[half]);
      const bool rises = excess > largest_log2_weight();
      rescale[half] = rises ? exp2_fast((maximum[half] - in_row) * p.log2_unit) : 1.0f;
      sum[half] *= rescale[half];
      if (rises) maximum[half] = in_row;
      offset[half] = offset_of(p, maximum[half]);
      // Normally one multiply-add scales a score and subtracts the maximum. A large maximum would be
      // rounded too coarsely for that, so it is subtracted first.
      const bool is_large = fabsf(offset[half]) > LARGEST_FUSED_OFFSET;
      const float amount = is_large ? maximum[half] : 0.0f;
      if (is_large) offset[half] = -log2_gain();
#pragma unroll
      for (int j = 0; j < N / 2; ++j) scores[fragment_index(half, j)] -= amount;
    }
  }

  template <int N> INLINE void rescale_output(float (&output)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) output[i] *= rescale[i / 2 % 2];
  }

  // Turns scores into weights. A tile's are added up first, or a large sum would swallow small ones singly.
  template <int N> INLINE void exponentiate(const Problem& p, float (&scores)[N]) {
    float in_tile[2];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int half = i / 2 % 2;
      scores[i] = exp2_fast(fmaf(scores[i], p.log2_unit, -offset[half]));
      in_tile[half] = i == fragment_index(half, 0) ? scores[i] : in_tile[half] + scores[i];
    }
    sum[0] += in_tile[0], sum[1] += in_tile[1];
  }

  INLINE float row_sum(int half) const { return sum_over_row(sum[half]); }
};
