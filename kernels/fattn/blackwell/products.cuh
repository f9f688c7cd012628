// The warp that issues both matrix products, for each half of the rows in turn.
//
// Products run in the order of their issue. So a half's next scores may follow the product that reads its
// weights with no wait, though they share columns, and scores that are ready imply an output that is.
#pragma once

#include "storage.cuh"

// Names swizzled panels for tcgen05.mma. `panel_bytes` matters only to an operand that is read across panels.
struct MatrixDescriptor {
  u32 low;

  INLINE MatrixDescriptor(u32 address, u32 panel_bytes)
      : low(address % (1 << 18) / 16 | panel_bytes / 16 << 16) {}

  INLINE MatrixDescriptor moved(u32 bytes, u32 tiles = 0) const {
    MatrixDescriptor other = *this;
    other.low += bytes / 16 + tiles * (KV_BYTES / 16);
    return other;
  }

  INLINE u64 at(u32 offset) const {
    constexpr u32 EIGHT_ROWS = 8 * PANEL_ROW_BYTES / 16, VERSION = 1 << 14, SWIZZLE_128_BYTES = 2 << 29;
    return u64(EIGHT_ROWS | VERSION | SWIZZLE_128_BYTES) << 32 | (low + offset / 16);
  }
};

// The instruction descriptor of a product with fp32 sums.
INLINE constexpr u32 product_shape(u32 columns, bool columns_are_contiguous) {
  constexpr u32 TYPES = 1 << 4 | BF16 << 7 | BF16 << 10;
  return TYPES | columns_are_contiguous << 16 | columns / 8 << 17 | HALF_ROWS / 16 << 24;
}

class Products {
 public:
  INLINE void run() {
    storage.for_each_job([&](const Job& job) { multiply(job); });
  }

 private:
  struct Half {
    KeyRange keys;
    u32 jobs_done = 0, tiles_done = 0;
  };

  Storage storage;
  const u32 memory = storage.tensor_memory(0);
  const MatrixDescriptor panels{storage.base, 16}, values{storage.base, TILE_KEYS * PANEL_ROW_BYTES};
  Half halves[2];
  u32 tiles_done = 0;

  // While one half's softmax runs, the other half's sum and next scores do.
  INLINE void multiply(const Job& job) {
    const KeyRange keys = job.all_keys();
    if (keys.is_empty()) return;
    storage.k_channel().wait_until_full(tiles_done);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      halves[half].keys = job.halves[half].for_warp();
      if (!halves[half].keys.is_empty()) storage.q_channel(half).wait_until_full(halves[half].jobs_done);
      issue_scores(half, keys.begin, tiles_done);
    }
    release_after_products(storage.k_channel().free(tiles_done));

#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += TILE_KEYS, ++tiles_done) {
      const bool continues = !keys.ends_in_tile(key);
      storage.v_channel().wait_until_full(tiles_done);
      issue_sum(0, key);
      if (continues) storage.k_channel().wait_until_full(tiles_done + 1);
      issue_scores(0, key + TILE_KEYS, tiles_done + 1);
      issue_sum(1, key);
      release_after_products(storage.v_channel().free(tiles_done));
      issue_scores(1, key + TILE_KEYS, tiles_done + 1);
      if (continues) release_after_products(storage.k_channel().free(tiles_done + 1));
    }
  }

  INLINE static void release_after_products(u32 barrier) {
    if (elect_one()) arrive_after_products(barrier);
  }

  // scores = Q K^T
  INLINE void issue_scores(int half, int key, u32 tile) const {
    const KeyRange keys = halves[half].keys;
    if (!keys.holds(key)) return;
    const MatrixDescriptor q = panels.moved(half * Q_BYTES), k = panels.moved(Storage::K, tile % STAGES);
    fence_after_barrier();
    if (!elect_one()) return;
#pragma unroll
    for (int column = 0; column < HEAD_SIZE; column += 16)
      mma_from_shared(memory + scores_column(half), q.at(column_offset<BLOCK_ROWS>(column)),
                      k.at(column_offset<OWN_KEYS>(column)), product_shape(TILE_KEYS, false), column > 0);
    arrive_after_products(storage.scores_ready(half));
    if (keys.ends_in_tile(key)) arrive_after_products(storage.q_channel(half).free(0));
  }

  // output += weights V
  INLINE void issue_sum(int half, int key) {
    Half& own = halves[half];
    if (!own.keys.holds(key)) return;
    const bool is_first = key == own.keys.begin;
    if (is_first) storage.output_channel(half).wait_until_free(own.jobs_done);
    mbarrier_wait(storage.early_weights_ready(half), own.tiles_done % 2);
    add_values<0, EARLY_KEYS>(half, !is_first);
    mbarrier_wait(storage.late_weights_ready(half), own.tiles_done++ % 2);
    add_values<EARLY_KEYS, TILE_KEYS>(half, true);
    if (own.keys.ends_in_tile(key))
      release_after_products(storage.output_channel(half).full(own.jobs_done++));
  }

  template <int BEGIN, int END> INLINE void add_values(int half, bool has_output) const {
    const MatrixDescriptor v = values.moved(Storage::V, tiles_done % STAGES);
    fence_after_barrier();
    if (!elect_one()) return;
#pragma unroll
    for (int key = BEGIN; key < END; key += 16)
      mma_from_tensor_memory(memory + output_column(half), memory + weights_column(half) + key / 2,
                             v.at(key * PANEL_ROW_BYTES), product_shape(HEAD_SIZE, true),
                             has_output || key > BEGIN);
  }
};
