// What backward/softmax_gradient.cuh does, for transposed scores. The sums of the two products become the
// weights and the scores' gradients in place, so that no option takes more registers.
#pragma once

#include "storage.cuh"
#include "transposed_mask.cuh"

// Issue the products into `scores` and `gradients`, construct this, and call `run`, which waits for them.
class TransposedSoftmaxGradient {
  static constexpr int N = SCORE_ROWS / 2;
  static_assert(N <= 32 || !TAKES_MASK, "each value has one bit of `dropped`");

 public:
  // The fragment starts at `first_row` and `first_key` of the tile. `terms` are those of the tile.
  INLINE TransposedSoftmaxGradient(const Problem& problem, const Dropout& call_dropout,
                                   const TileNote& tile_note, u32 terms, int first_row, int first_key)
      : p(problem), dropout(call_dropout), note(tile_note), row(first_row), key(first_key),
        own_terms(shared_pointer<float4>(terms + first_row * sizeof(RowTerms)) + thread_from_here() % 4) {
    if (drops()) dropped.draw(p, dropout, saved_item().sequence, corner());
  }

  // The assembler moves a wgmma wait up to the last branch, which `branch` has to be.
  template <class Branch>
  INLINE void run(u32 flags, float (&scores)[N], float (&gradients)[N], Branch branch) const {
    wgmma_wait<1>(), pin(scores);
    reshape_scores(p, scores);
    // The softcap's derivative goes into the gradients before masking overwrites the capped scores.
    if (score_form() == CAPPED_SCORES) {
      pin(scores), branch(), centre(gradients);
#pragma unroll
      for (int i = 0; i < N; ++i) gradients[i] *= fmaf(-scores[i], scores[i], 1.0f);
    }
    if (has_alibi() || flags & (EDGE_TILE | MIXED_TILE)) {
      const bool edge = flags & EDGE_TILE, mixed = flags & MIXED_TILE;
      apply_transposed_mask(p, saved_item().sequence, corner(), edge, mixed, scores);
      if (edge && __any_sync(ALL_LANES, note.row_maxima != nullptr)) subtract_maxima(scores);
    }
    add_terms(scores, p.log2_unit, own_terms, 1.0f);
    exponentiate_weights(scores);
    if (score_form() != CAPPED_SCORES) pin(scores), branch(), centre(gradients);
#pragma unroll
    for (int i = 0; i < N; ++i) gradients[i] *= scores[i];
    pin(gradients);
    if (drops())
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = dropped[i] ? 0.0f : scores[i];
  }

 private:
  const Problem& p;
  const Dropout& dropout;
  const TileNote& note;
  const int row, key;
  const float4* const own_terms;  // a block has four totals, and then four means
  DroppedBits<N> dropped;

  static INLINE bool drops() { return TAKES_MASK && has_dropout(); }
  INLINE Corner corner() const { return {note.head, note.first_query + row, saved_item().first_key + key}; }

  // For the fragment's i-th value, from the terms of the lane's four rows in that block.
  static INLINE float term_of(float4 four, int i) {
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
  }

  // values = values x factor + their rows' terms x gain
  static INLINE void add_terms(float (&values)[N], float factor, const float4* terms, float gain) {
#pragma unroll
    for (int block = 0; block < N / 8; ++block) {
      const float4 four = terms[8 * block];
#pragma unroll
      for (int i = 8 * block; i < 8 * block + 8; ++i)
        values[i] = fmaf(values[i], factor, gain * term_of(four, i));
    }
  }

  INLINE void subtract_maxima(float (&scores)[N]) const {
    const char* own = note.row_maxima + row * sizeof(float) + thread_from_here() % 4 * 16;
#pragma unroll
    for (int block = 0; block < N / 8; ++block) {
      if (__all_sync(ALL_LANES, row + block * BLOCK_ROWS >= note.rows)) return;
      const float4 maxima = load_global<float4>(own + block * BLOCK_ROWS * sizeof(float));
#pragma unroll
      for (int i = 8 * block; i < 8 * block + 8; ++i) scores[i] -= term_of(maxima, i);
    }
  }

  // Waits for V d_out^T, and takes each row's mean from it. The weights carry their own gain, which this
  // trades for the gradients'.
  INLINE void centre(float (&gradients)[N]) const {
    const float gain = is_bf16() ? 1.0f : saved_item().gradient_gain * inverse_power(weight_gain());
    wgmma_wait<0>(), pin(gradients);
    if (drops())
#pragma unroll
      for (int i = 0; i < N; ++i) gradients[i] *= dropped[i] ? 0.0f : dropout.keep_scale;
    add_terms(gradients, gain, own_terms + 4, gain);
  }
};
