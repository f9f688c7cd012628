// Dropout. Whether a weight is dropped follows from the seed and its (sequence, head, query, key) alone,
// so every tile shape, every split and the backward pass see the same pattern.
#pragma once

#include "fragment.cuh"
#include "work_item.cuh"

// A parameter block of the kernels that have dropout. launch/parameters.py declares the same fields.
struct Dropout {
  const char* seed_array;  // an int64 in device memory, or null
  u64 seed;
  u32 threshold;     // a weight is dropped if its 16 random bits are below this
  float keep_scale;  // 1 / (1 - the probability)
};

// The mma.sync and CUDA-core forward kernels are compiled apart for dropout. The others ask this.
INLINE bool has_dropout() { return PTXWHEEL_CONSTANT(DROPS); }

// Philox4x32 with seven rounds, the fewest with which it passes the BigCrush tests.
INLINE uint4 philox(uint4 counter, uint2 key) {
  constexpr u32 FIRST = 0xD2511F53u, SECOND = 0xCD9E8D57u;
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    counter = {__umulhi(counter.z, SECOND) ^ counter.y ^ key.x, counter.z * SECOND,
               __umulhi(counter.x, FIRST) ^ counter.w ^ key.y, counter.x * FIRST};
    key = {key.x + 0x9E3779B9u, key.y + 0xBB67AE85u};
  }
  return counter;
}

// Calls `drop(i)` for each element of a warp's fragment of N that is dropped. The fragment has 16 rows from
// `first_row` of the work item. `first_key` is a multiple of 32, or of 16 if the fragment's width is.
//
// One draw serves the eight keys that a lane holds of every 32 in a row: word w has the pair in the w-th
// eight, with the even key in its low half.
template <int N, class Drop>
INLINE void for_each_dropped(const Problem& p, const Dropout& dropout, const WorkItem& item, int first_row,
                             int first_key, Drop drop) {
  static_assert(N % 8 == 0);
  constexpr int DRAWS = (N + 8) / 16;
  const bool starts_halfway = N % 16 && first_key & 16;
  // Bits are compared in the high half of a word, where the low half cannot matter but 65,536 does not fit.
  const bool drops_all = dropout.threshold >> 16;
  const u64 seed = dropout.seed_array ? load_global<u64>(dropout.seed_array) : dropout.seed;
  const u32 lane = thread_from_here() % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_of(p, item, first_row + lane_row(half, lane));
    u32 words[4 * DRAWS];
#pragma unroll
    for (int i = 0; i < DRAWS; ++i) {
      const u32 draw = (u32(first_key) / 32 + i) * 4 + lane % 4;
      const uint4 bits =
          philox({draw, u32(row.query), u32(row.head), u32(item.batch)}, {u32(seed), u32(seed >> 32)});
      words[4 * i] = bits.x, words[4 * i + 1] = bits.y, words[4 * i + 2] = bits.z, words[4 * i + 3] = bits.w;
    }
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      const u32 word = starts_halfway ? words[j / 2 + 2] : words[j / 2];
      if (drops_all | ((j % 2 ? word : word << 16) < dropout.threshold << 16)) drop(fragment_index(half, j));
    }
  }
}

// For the forward pass, after the weights have been summed.
template <int N>
INLINE void drop_weights(const Problem& p, const Dropout& dropout, const WorkItem& item, int first_row,
                         int first_key, float (&weights)[N]) {
  for_each_dropped<N>(p, dropout, item, first_row, first_key, [&](int i) { weights[i] = 0.0f; });
}
