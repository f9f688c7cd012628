// A consumer warpgroup: the main loop and the epilogue for its share of dk and dv.
#pragma once

#include "../backward/results.cuh"
#include "../common/epilogue.cuh"
#include "products.cuh"
#include "softmax_gradient.cuh"

class Consumer {
 public:
  // `warp_index` counts the warps of both consumers.
  INLINE Consumer(const Problem& problem, const Gradients& gradients, const Dropout& call_dropout,
                  u32 warp_index)
      : p(problem), g(gradients), dropout(call_dropout), warp(warp_index) {}

  INLINE void run() {
#pragma unroll 1
    for (u32 items_done = 0;; ++items_done) {
      storage.item_channel().wait_until_full(items_done);
      const int order = broadcast(load_shared<int>(storage.order()));
      if (order == STOP) return;
      float dk[OWN_QK_COLUMNS / 2] = {}, dv[OWN_V_COLUMNS / 2] = {};
#pragma unroll 1
      for (bool last = order == WRITE_ZEROS; !last; ++tiles_done) last = add_tile(dk, dv) & LAST_TILE;
      const KeyItem item = saved_item();
      __syncwarp();
      storage.item_channel().release(items_done);
      tma_store_wait();
      store_keys<false>(item, dk), store_keys<true>(item, dv);
      // A deterministic call needs the next item's additions to dq to follow these. Its first barrier comes
      // between them.
      tma_store_finish();
      __syncwarp();  // or the assembler takes the whole loop for divergent
    }
  }

 private:
  static constexpr int SCORES_BARRIER = 1;  // 0 is __syncthreads'
  const Problem& p;
  const Gradients& g;
  const Dropout& dropout;
  const u32 warp;
  Storage storage;
  const u64 first_tile = matrix_descriptor(from_here(storage.base), 0);
  u32 tiles_done = 0;

  struct Scores {
    u32 weights[SCORE_ROWS / 4], gradients[SCORE_ROWS / 4];
  };

  INLINE u32 index() const { return warp / 4; }
  INLINE u32 column_group() const { return SHARES_KEYS ? index() : 0; }
  // The first of the tile's keys that the consumer has, and that the warp has.
  INLINE u32 group_key() const { return SHARES_KEYS ? 0 : index() * 64; }
  INLINE u32 warp_key() const { return (SHARES_KEYS ? warp % 4 : warp) * 16; }
  INLINE u32 staging() const { return storage.staging(warp); }

  // Each piece of dq leaves while the next product runs. Returns the tile's flags.
  INLINE u32 add_tile(float (&dk)[OWN_QK_COLUMNS / 2], float (&dv)[OWN_V_COLUMNS / 2]) const {
    const u32 use = tiles_done, own_panel = column_group() * (OWN_QK_COLUMNS / PANEL_COLUMNS);
    Operands tiles(first_tile, use);
    Scores scores;
    float dq[32];
    u32 flags, piece = index();

    storage.q_channel().wait_until_full(use);
#pragma unroll 1
    for (int row = 0; row < PASSES * SCORE_ROWS; row += SCORE_ROWS) {
      if (PASSES > 1) tiles = Operands(first_tile, use);
      flags = find_scores(tiles, row + column_group() * SCORE_ROWS, scores);
      if constexpr (!SHARES_KEYS) issue_sum_over_rows(scores.weights, tiles.d_out().down(row), dv);
    }
    fence_async_proxy();
    named_barrier_sync(SCORES_BARRIER, CONSUMERS * WARPGROUP);

    issue_sum_over_keys(tiles, piece, dq);
    const TileNote note = storage.note(use);
    if constexpr (SHARES_KEYS) {
      issue_sum_over_rows(tiles.weights(), tiles.d_out().across(own_panel), dv);
      wgmma_wait<1>(), send_dq(note, piece, dq);
      issue_sum_over_keys(tiles, piece += CONSUMERS, dq);
    }
    wgmma_wait<1>(), pin(dv);
    storage.d_out_channel().release(use);
    if constexpr (SCORE_ROWS == TILE_ROWS) issue_sum_over_rows(scores.gradients, tiles.q(), dk);
    else issue_sum_over_rows(tiles.gradients().down(group_key()), tiles.q().across(own_panel), dk);
    wgmma_wait<1>(), send_dq(note, piece, dq);
    wgmma_wait<0>(), pin(dk);
    storage.q_channel().release(use);

    // The consumers take an odd piece in turn.
    static_assert(DQ_PIECES / CONSUMERS == COLUMN_GROUPS);
    if (DQ_PIECES % CONSUMERS && use % CONSUMERS == index()) {
      issue_sum_over_keys(tiles, DQ_PIECES - 1, dq);
      wgmma_wait<0>(), send_dq(note, DQ_PIECES - 1, dq);
    }
    return flags;
  }

  // Works out the weights and the scores' gradients from the tile's `row` on, and shares what others need.
  INLINE u32 find_scores(Operands tiles, u32 row, Scores& scores) const {
    const u32 use = tiles_done;
    float weights[SCORE_ROWS / 2], gradients[SCORE_ROWS / 2];
    issue_keys_by_rows<QK_SIZE>(tiles.k().down(group_key()), tiles.q().down(row), weights);
    storage.d_out_channel().wait_until_full(use);
    issue_keys_by_rows<V_SIZE>(tiles.v().down(group_key()), tiles.d_out().down(row), gradients);
    const u32 flags = broadcast(storage.note(use).flags);
    // Waiting again for a barrier that is complete is the cheapest branch.
    TransposedSoftmaxGradient(p, dropout, storage.note(use), storage.terms(use), row, warp_key())
        .run(flags, weights, gradients, [&] { storage.q_channel().wait_until_full(use); });
    pack_fragment(weights, scores.weights), pack_fragment(gradients, scores.gradients);
    if (SHARES_KEYS) store_pairs<TILE_KEYS>(storage.weights(use), warp_key(), row, scores.weights);
    store_pairs<TILE_KEYS>(storage.gradients(use), warp_key(), row, scores.gradients);
    return flags;
  }

  // Stores a rounded fragment at a row and column of a tile of ROWS rows.
  template <int ROWS, int N>
  static INLINE void store_pairs(u32 tile, u32 row, u32 column, const u32 (&pairs)[N]) {
    const u32 lane = lane_index();
    const u32 own = tile + swizzled_offset<ROWS>(row + lane % 16, column / 8 + lane / 16);
#pragma unroll
    for (int i = 0; i < N; i += 4)
      store_matrices(swizzled_step<ROWS>(own, 0, i / 2),
                     {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
  }

  // Each warp stages and adds its own block of rows, so this needs no barrier.
  INLINE void send_dq(const TileNote& note, u32 piece, float (&dq)[32]) const {
    const u32 block = DQ_PANELS > 1 ? warp % 4 : warp, panel = DQ_PANELS > 1 ? piece : 0;
    float4* const own = shared_pointer<float4>(staging()) + lane_index();
    pin(dq);
    tma_store_wait();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; i += 4) own[8 * i] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    fence_async_proxy();
    __syncwarp();
    if (!elect_one() || int(block * BLOCK_ROWS) >= note.rows) return;
    bulk_add(note.dq_sums + (block * DQ_PANELS + panel) * STAGING_BYTES, staging(), STAGING_BYTES);
    tma_store_commit();
  }

  template <bool VALUES, int N> INLINE void store_keys(const KeyItem& item, float (&sums)[N]) const {
    const KeyResult<VALUES> result(p, g, item);
    const int first_column = column_group() * 2 * N, columns = result.columns - first_column;
    const int keys = item.stored_keys - warp_key(), lane = thread_from_here() % 32;
    scale_fragment(sums, result.scale);
    if (p.splits > 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_partial_row(result.partial(result.offset(warp_key() + lane_row(half, lane), first_column)),
                          lane_row(half, lane) < keys ? columns : 0, half, sums);
      return;
    }
    // Panels pass through the halves of the staging buffer in turn, so that each store fills whole lines.
    char* const own = result.rounded(result.offset(warp_key() + lane / 8, first_column + lane % 8 * 8));
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < 2 * N / PANEL_COLUMNS; ++panel) {
      const u32 staged = staging() + panel % 2 * (STAGING_BYTES / 2);
      u32 pairs[PANEL_COLUMNS / 4];
#pragma unroll
      for (int i = 0; i < 16; ++i) pairs[i] = pack(sums[32 * panel + 2 * i], sums[32 * panel + 2 * i + 1]);
      store_pairs<16>(staged, 0, 0, pairs);
      __syncwarp();
#pragma unroll
      for (int key = 0; key < 16; key += 4) {
        const uint4 chunk = load_shared<uint4>(staged + swizzled_offset<16>(key + lane / 8, lane % 8));
        if (key + lane / 8 < keys && panel * PANEL_COLUMNS + lane % 8 * 8 < columns)
          store_global(own + key * result.key_stride + 2 * panel * PANEL_COLUMNS, chunk);
      }
    }
  }
};
