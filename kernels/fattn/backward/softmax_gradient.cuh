// Recomputes a warp's weights from the log-sum-exp, and takes their gradients back through dropout, the
// softmax and the softcap. The factors that are the same for all scores are left to the results.
#pragma once

#include "../common/dropout.cuh"
#include "../common/mask.cuh"
#include "key_item.cuh"

// For BLOCKS fragments of 16 rows. Sum the scores and call `mask`. Then `weigh` and `differentiate` each one.
template <int BLOCKS, int N> class SoftmaxGradient {
  static_assert(N <= 32, "each value has one bit of `dropped`");

 public:
  float values[BLOCKS][N] = {};  // the scores, and after `weigh` the weights that multiply V

  // The dropout pattern is drawn before the scores take up registers. `first_row` is a row of the sequence.
  INLINE SoftmaxGradient(const Problem& p, const Dropout& dropout, int first_row, int first_key) {
    if (has_dropout())
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
        for_each_dropped<N>(p, dropout, saved_item().sequence, first_row + 16 * block, first_key,
                            [&](int i) { dropped[block] |= 1u << i; });
  }

  INLINE void mask(const Problem& p, int first_row, KeyTile tile) {
    const WorkItem& sequence = saved_item().sequence;
    if (score_form() == CAPPED_SCORES)
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
#pragma unroll
        for (int i = 0; i < N; ++i) slopes[block][i] = values[block][i];
        reshape_scores(p, slopes[block]);
      }
    if (!needs_mask(tile)) return;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
      apply_mask(p, sequence, first_row + 16 * block, tile, values[block]);
    if (tile.edge && saved_item().row_maxima) subtract_maxima(first_row);
  }

  INLINE void weigh(const Problem& p, int block, const RowTerms (&terms)[2]) {
    auto &weights = values[block], &slope = slopes[block];
#pragma unroll
    for (int i = 0; i < N; ++i) weights[i] = fmaf(weights[i], p.log2_unit, -terms[i / 2 % 2].log2_total);
    exponentiate_weights(weights);
    if (score_form() == CAPPED_SCORES) {
#pragma unroll
      for (int i = 0; i < N; ++i) slope[i] = weights[i] * fmaf(-slope[i], slope[i], 1.0f);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) slope[i] = weights[i];
    }
    if (has_dropout())
#pragma unroll
      for (int i = 0; i < N; ++i) weights[i] = is_dropped(block, i) ? 0.0f : weights[i];
  }

  // Turns d_out V^T into the gradients of the scores, for a block's values from `first` on.
  template <int COUNT>
  INLINE void differentiate(const Dropout& dropout, int block, int first, const RowTerms (&terms)[2],
                            float (&gradients)[COUNT]) const {
    if (has_dropout())
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        gradients[i] *= is_dropped(block, first + i) ? 0.0f : dropout.keep_scale;
    // The slopes carry the weights' gain, which this trades for the gradients'.
    const float gain = is_bf16() ? 1.0f : saved_item().gradient_gain * inverse_power(weight_gain());
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      gradients[i] =
          slopes[block][first + i] * fmaf(gradients[i], gain, -gain * terms[i / 2 % 2].mean_gradient);
  }

  // Whether `values` still takes registers of its own after `weigh`.
  static INLINE bool weights_differ_from_slopes() { return score_form() == CAPPED_SCORES || has_dropout(); }

 private:
  float slopes[BLOCKS][N];  // each weight before dropout, times the softcap's derivative
  u32 dropped[BLOCKS] = {};

  INLINE bool is_dropped(int block, int i) const { return dropped[block] >> i & 1; }

  INLINE void subtract_maxima(int first_row) {
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
      const int row = first_row + lane_row(i, thread_from_here() % 32);
      if (row >= saved_item().row_end) continue;
      const float maximum = load_global<float>(saved_item().row_maxima + u32(row) * sizeof(float));
#pragma unroll
      for (int j = 0; j < N / 2; ++j) values[i / 2][fragment_index(i % 2, j)] -= maximum;
    }
  }
};
