// Recomputes a fragment's weights from the log-sum-exp, and takes their gradients back through dropout,
// the softmax and the softcap. The factors that are the same for all scores are left to the results.
#pragma once

#include "../common/dropout.cuh"
#include "../common/mask.cuh"
#include "key_item.cuh"

INLINE bool has_dropout() { return PTXWHEEL_CONSTANT(DROPS); }

// For a warp's 16 rows from `first_row` of the sequence. Call `mask`, then `weigh`, then `differentiate`.
template <int N> class SoftmaxGradient {
  static_assert(N <= 32, "each value has one bit of `dropped`");

 public:
  float values[N] = {};  // the scores, and after `weigh` the weights that multiply V

  INLINE void mask(const Problem& p, const Dropout& dropout, int first_row, KeyTile tile) {
    const WorkItem& sequence = saved_item().sequence;
    if (score_form() == CAPPED_SCORES) {
#pragma unroll
      for (int i = 0; i < N; ++i) slopes[i] = values[i];
      reshape_scores(p, slopes);
    }
    if (needs_mask(tile)) apply_mask(p, sequence, first_row, tile, values);
    dropped = 0;
    if (has_dropout())
      for_each_dropped<N>(p, dropout, sequence, first_row, tile.first_key, [&](int i) { dropped |= 1u << i; });
  }

  // A huge log-sum-exp is rounded so coarsely that a weight could overflow, so weights are clamped to 1.
  INLINE void weigh(const Problem& p, const RowTerms (&terms)[2]) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = __saturatef(exp2_fast(fmaf(values[i], p.log2_unit, -terms[i / 2 % 2].log2_total)));
    if (score_form() == CAPPED_SCORES) {
#pragma unroll
      for (int i = 0; i < N; ++i) slopes[i] = values[i] * fmaf(-slopes[i], slopes[i], 1.0f);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) slopes[i] = values[i];
    }
    if (has_dropout())
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = dropped >> i & 1 ? 0.0f : values[i];
  }

  // Turns d_out V^T into the gradients of the scores.
  INLINE void differentiate(const Dropout& dropout, const RowTerms (&terms)[2], float (&gradients)[N]) const {
    if (has_dropout())
#pragma unroll
      for (int i = 0; i < N; ++i) gradients[i] *= dropped >> i & 1 ? 0.0f : dropout.keep_scale;
#pragma unroll
    for (int i = 0; i < N; ++i) gradients[i] = slopes[i] * (gradients[i] - terms[i / 2 % 2].mean_gradient);
  }

 private:
  float slopes[N];  // each weight before dropout, times the softcap's derivative
  u32 dropped;
};
