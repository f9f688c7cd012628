// A softmax warp: each thread turns one row's scores into weights, which go back to tensor memory.
//
// The rules are those of common/softmax.cuh. A thread holds a whole row here, so it needs no shuffle.
#pragma once

#include "../common/softmax.cuh"
#include "storage.cuh"

// On 10.0 the unit that takes exponentials is as busy as the tensor cores. On 10.3 it is twice as fast.
INLINE bool uses_polynomial() { return PTXWHEEL_CONSTANT(POLYNOMIAL); }

// 2^x for x below 128, to within 9e-5 of itself, and exactly 0 from -127 down. It takes NaN for -127.
INLINE void exp2_by_polynomial(float& x, float& y) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves a number's whole part in the low bits
  const Pair clamped(fmaxf(x, -127.0f), fmaxf(y, -127.0f));
  const Pair whole = add_rounding_down(clamped, ROUNDER), fraction = clamped - (whole - ROUNDER);
  const Pair slope = multiply_add(multiply_add(fraction, 0.07706717f, 0.22764485f), fraction, 0.6951168f);
  float whole_x, whole_y;
  whole.unpack(whole_x, whole_y);
  multiply_add(slope, fraction, 1.0f).unpack(x, y);
  x = __uint_as_float(__float_as_uint(x) + (__float_as_uint(whole_x) << 23));
  y = __uint_as_float(__float_as_uint(y) + (__float_as_uint(whole_y) << 23));
}

class SoftmaxWarp {
 public:
  INLINE SoftmaxWarp(const Problem& problem, int warp)
      : p(problem), half(warp / 4), lanes(Storage().tensor_memory(warp)) {}

  INLINE void run() {
    storage.for_each_job([&](const Job& job) { attend(job); });
  }

 private:
  using Scores = float[TILE_KEYS];
  static constexpr int CHUNK = 32;  // keys that are loaded, masked and stored together

  const Problem& p;
  const int half;
  const u32 lanes;
  const Softmax rules{};
  Storage storage;
  u32 jobs_done = 0, tiles_done = 0;
  float maximum, sum;

  INLINE void attend(const Job& job) {
    const KeyRange keys = job.halves[half].for_warp();
    if (keys.is_empty()) return;
    const Row row = row_of(p, job.item, first_own_row(half) + threadIdx.x % WARPGROUP);
    const int position = job.item.position + row.query;
    const int begin = has_lower_bound() ? max(job.item.key_begin, position - p.window_left) : 0;
    const int end = min(job.item.key_end, position + p.window_right + 1);
    maximum = LOWEST_SCORE, sum = 0.0f;
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += TILE_KEYS) {
      Scores scores;
      load_scores(scores);
      if (__any_sync(ALL_LANES, (has_lower_bound() & (key < begin)) | (key + TILE_KEYS > end)))
        hide_out_of_bounds(begin - key, end - key, scores);
      const float largest = largest_score(scores);
      float offset = rules.offset_of(p, maximum);
      const bool fits = fmaf(largest, p.log2_unit, -offset) <= rules.largest_log2_weight();
      if (__any_sync(ALL_LANES, !fits | (fabsf(offset) > LARGEST_FUSED_OFFSET)))
        raise_maximum(largest, key > keys.begin, offset, scores);
      sum += store_weights(scores, offset, __any_sync(ALL_LANES, key + EARLY_KEYS < end));
    }
    storage.output_channel(half).wait_until_free(jobs_done);
    store_shared(storage.total(half), float2{maximum, sum});
    mbarrier_arrive(storage.output_channel(half).full(jobs_done++));
  }

  INLINE void load_scores(Scores& scores) {
    mbarrier_wait(storage.scores_ready(half), tiles_done++ % 2);
    fence_after_barrier();
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += CHUNK)
      load_32_columns(lanes + scores_column(half) + key, scores + key);
    wait_for_tensor_loads();
    pin(scores);
  }

  // The assembler turns a word of bits into predicates several at a time, with no comparisons.
  INLINE static void hide_out_of_bounds(int begin, int end, Scores& scores) {
    const auto from = [](int key) { return __funnelshift_lc(0, ALL_LANES, max(key, 0)); };
#pragma unroll
    for (int first = 0; first < TILE_KEYS; first += CHUNK) {
      const u32 hidden = from(end - first) | (has_lower_bound() ? ~from(begin - first) : 0);
#pragma unroll
      for (int key = 0; key < CHUNK; ++key)
        if (hidden & 1u << key) scores[first + key] = MINUS_INFINITY;
    }
  }

  INLINE static float largest_score(const Scores& scores) {
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int key = 4; key < TILE_KEYS; key += 2)
      largest[key / 2 % 4] = largest_of(largest[key / 2 % 4], scores[key], scores[key + 1]);
    return largest_of(largest_of(largest[0], largest[1], largest[2]), largest[3], largest[3]);
  }

  // Rare after the first tile. Each row's result depends on that row alone, whichever brought the warp here.
  INLINE void raise_maximum(float largest, bool has_output, float& offset, Scores& scores) {
    const float excess = fabsf(offset) > LARGEST_FUSED_OFFSET
                             ? (largest - maximum) * p.log2_unit + rules.log2_gain()
                             : fmaf(largest, p.log2_unit, -offset);
    const bool rises = excess > rules.largest_log2_weight();
    const float rescale = rises ? exp2_fast((maximum - largest) * p.log2_unit) : 1.0f;
    if (rises) maximum = largest;
    // The polynomial would lose a NaN, and so also the one that an infinite score makes.
    sum = largest <= -LOWEST_SCORE ? sum * rescale : NOT_A_NUMBER;
    offset = rules.offset_of(p, maximum);
    if (const bool is_large = fabsf(offset) > LARGEST_FUSED_OFFSET; __any_sync(ALL_LANES, is_large)) {
      const Pair amount = is_large ? maximum : 0.0f;
      if (is_large) offset = -rules.log2_gain();
#pragma unroll
      for (int key = 0; key < TILE_KEYS; key += 2)
        (Pair(scores[key], scores[key + 1]) - amount).unpack(scores[key], scores[key + 1]);
    }
    if (has_output && __any_sync(ALL_LANES, rescale != 1.0f)) rescale_output(rescale);
  }

  // No product touches this half's output between its scores and its weights.
  INLINE void rescale_output(float factor) const {
#pragma unroll 1
    for (u32 column = output_column(half); column < output_column(half) + HEAD_SIZE; column += 32) {
      float sums[32];
      u32 bits[32];
      load_scaled_columns(lanes + column, factor, sums);
#pragma unroll
      for (int i = 0; i < 32; ++i) bits[i] = __float_as_uint(sums[i]);
      store_16_columns(lanes + column, bits), store_16_columns(lanes + column + 16, bits + 16);
    }
  }

  // Returns the weights' sum. A tile's are added up first, or a large sum would swallow small ones singly.
  INLINE float store_weights(const Scores& scores, float offset, bool sees_late_keys) const {
    Pair sums = store_chunk<0>(scores, offset);
    sums = sums + store_chunk<CHUNK>(scores, offset);
    sums = sums + store_chunk<2 * CHUNK>(scores, offset);
    announce(storage.early_weights_ready(half));
    // The branch also keeps the assembler from taking the late exponentials ahead of that announcement.
    static_assert(EARLY_KEYS == 3 * CHUNK && TILE_KEYS == 4 * CHUNK);
    const u32 zeros[CHUNK / 2] = {};
    if (sees_late_keys) sums = sums + store_chunk<EARLY_KEYS>(scores, offset);
    else store_16_columns(lanes + weights_column(half) + EARLY_KEYS / 2, zeros);
    announce(storage.late_weights_ready(half));
    float x, y;
    sums.unpack(x, y);
    return x + y;
  }

  template <int FIRST> INLINE Pair store_chunk(const Scores& scores, float offset) const {
    u32 weights[CHUNK / 2];
    Pair sums;
#pragma unroll
    for (int i = 0; i < CHUNK; i += 2) {
      float x, y;
      multiply_add(Pair(scores[FIRST + i], scores[FIRST + i + 1]), p.log2_unit, -offset).unpack(x, y);
      if (FIRST > 0 && FIRST < EARLY_KEYS && i >= 24 && uses_polynomial()) exp2_by_polynomial(x, y);
      else x = exp2_fast(x), y = exp2_fast(y);
      weights[i / 2] = pack(x, y);
      sums = i == 0 ? Pair(x, y) : sums + Pair(x, y);
    }
    store_16_columns(lanes + weights_column(half) + FIRST / 2, weights);
    return sums;
  }

  INLINE static void announce(u32 barrier) {
    wait_for_tensor_stores();
    fence_before_barrier();
    __syncwarp();
    if (elect_one()) mbarrier_arrive(at_leader(barrier));
  }
};
