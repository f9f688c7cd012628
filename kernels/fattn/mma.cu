// Flash attention on mma.sync, for prefill and decode.
//
// A block takes one work item: a tile of query rows, against one tile of keys at a time. The block is made
// of groups of warps, as many as the launch has threads for, and each group owns 16 x ROW_BLOCKS rows.
// With one warp in a group, that warp does everything for its rows. With COLUMN_WARPS of them (for few
// rows, or a head too wide for one warp's registers), each warp scores a slice of the tile's keys, they
// exchange the scores, and each sums a slice of V's columns.
#include "common/epilogue.cuh"
#include "common/mask.cuh"
#include "common/padding.cuh"
#include "common/variants.cuh"
#include "mma/loads.cuh"
#include "mma/products.cuh"
#if QUANTISED
#include "quantised/expansion.cuh"
#endif

// Only a decode is short enough to gain from clusters, or from starting the merge early. Leaving their
// instructions out of the prefill tiles lets 8.0 to 9.0 share their PTX.
#define IN_CLUSTERS (MIN_GROUPS == 1 && __CUDA_ARCH__ >= 800)
#if IN_CLUSTERS
#include "ptx/dependent_launch.cuh"
#include "splits/cluster.cuh"
static_assert(MAX_GROUPS * GROUP_ROWS * CLUSTER_ROW_BYTES <= 2 * SLOT_BYTES + MAX_GROUPS * GROUP_BYTES,
              "the merge takes the place of the slots and of Q");
#else
INLINE void allow_next_kernel() {}
INLINE WorkItem locate_share_of_item(const Problem& p, int rows) {
  return locate_block_item<TILE_KEYS>(p, rows);
}
#endif

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(takes_mask, TAKES_MASK);
PTXWHEEL_EXPORT(group_rows, GROUP_ROWS);
PTXWHEEL_EXPORT(group_threads, GROUP_THREADS);
PTXWHEEL_EXPORT(min_groups, MIN_GROUPS);
PTXWHEEL_EXPORT(max_groups, MAX_GROUPS);
#if QUANTISED
PTXWHEEL_EXPORT(min_slots, 1);
PTXWHEEL_EXPORT(max_slots, !HAS_ASYNC_COPY ? 1 : MIN_GROUPS == 1 ? 4 : 2);
PTXWHEEL_EXPORT(k_pitch_step, PITCH_STEP);
PTXWHEEL_EXPORT(v_pitch_step, PITCH_STEP);
#else
PTXWHEEL_EXPORT(max_slots, HAS_ASYNC_COPY ? 4 : 2);
PTXWHEEL_EXPORT(slot_bytes, SLOT_BYTES);
#endif
PTXWHEEL_EXPORT(group_bytes, GROUP_BYTES);
PTXWHEEL_EXPORT(fixed_bytes, SAVED_ITEM_BYTES + QUANTISED * SLOT_BYTES);

extern "C" __global__ void __launch_bounds__(MAX_GROUPS * GROUP_THREADS, 1)
    attention(const GRID_CONSTANT Problem p VARIANT_PARAMETER) {
  const int groups = MIN_GROUPS == MAX_GROUPS ? MIN_GROUPS : blockDim.x / GROUP_THREADS;
  if (p.partials) allow_next_kernel();
  if (!write_uncovered_tokens(p) || p.work_items == 0) return;
  const WorkItem located = locate_share_of_item(p, groups * GROUP_ROWS);
  if (located.rows <= 0) return;
  const int group = threadIdx.x / GROUP_THREADS, slice = threadIdx.x / 32 % COLUMN_WARPS;
  const int first_row = group * GROUP_ROWS;
  const u32 q_tile = group_address(group);

  // Q lands together with the first K tile.
  load_tile<GROUP_ROWS, GROUP_THREADS>(q_tile, threadIdx.x, p.qk_size, p.q_strides.column,
                                       [&](int row, const char*& address) {
                                         return query_address(p, located, first_row + row, address);
                                       });
  const SavedItem item(p, located);
  KeyWalk<TILE_KEYS> walk(p, located);
#if QUANTISED
  ExpandingRing ring(p, item, walk);
#else
  TileRing ring(p, item, walk);
#endif
  Softmax softmax[ROW_BLOCKS];
  float output[ROW_BLOCKS][WARP_COLUMNS / 2] = {};

#pragma unroll 1
  for (; !walk.done(); walk.advance(p, item())) {
    const u32 k_tile = ring.next_keys();
    float scores[ROW_BLOCKS][WARP_KEYS / 2] = {};
    score_keys(q_tile, k_tile, slice * WARP_KEYS, scores);
#if QUANTISED
    if (format_of(false) == FP8) {
      const float k_scale = scales.k.of(item().batch, item().kv_head);
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) scale_fragment(scores[m], k_scale);
    }
#endif
    KeyTile tile = walk.tile();
    tile.first_key += slice * WARP_KEYS;
    if (needs_mask(tile)) {
      const int group_row = thread_from_here() / GROUP_THREADS * GROUP_ROWS;
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) apply_mask(p, item(), group_row + 16 * m, tile, scores[m]);
    }

    // The barrier that V needs also publishes the scores.
    const u32 shared_scores = q_tile + Q_BYTES + 16 * lane_index();
    if constexpr (COLUMN_WARPS > 1) share_fragment(shared_scores + slice * WARP_KEYS * 64, scores[0]);
    u32 v_tile = k_tile;
    if (!v_in_k()) v_tile = ring.next_values();
    else if (COLUMN_WARPS > 1) __syncthreads();
#if COLUMN_WARPS > 1
    float row_scores[1][TILE_KEYS / 2];
    read_fragment(shared_scores, row_scores[0]);
#else
    auto& row_scores = scores;
#endif

    bool needs_raising = false;
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m) needs_raising |= softmax[m].find_largest(p, row_scores[m]);
    const bool raises = __any_sync(ALL_LANES, needs_raising);
    if (raises)
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) softmax[m].raise_maximum(p, row_scores[m]);
    // The weights are packed before the output is rescaled, or two row blocks would spill registers.
    u32 weights[ROW_BLOCKS][TILE_KEYS / 4];
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m) {
      softmax[m].exponentiate(p, row_scores[m]);
#if DROPOUT
      drop_weights(p, dropout, item(), first_row + 16 * m, walk.tile().first_key, row_scores[m]);
#endif
      pack_fragment(row_scores[m], weights[m]);
    }
    if (raises)
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) softmax[m].rescale_output(output[m]);
    sum_values(v_tile, slice * WARP_COLUMNS, weights, output);
  }
  copy_wait<0>();  // Q is still in flight if there was no tile

  const WorkItem done = item();
#if IN_CLUSTERS
  static_assert(ROW_BLOCKS == 1 && !DROPOUT && !QUANTISED);
  if (cluster_blocks() > 1)
    return merge_in_cluster(p, done, first_row, slice * WARP_COLUMNS, softmax[0], output[0]);
#endif
#pragma unroll
  for (int m = 0; m < ROW_BLOCKS; ++m) {
#if DROPOUT
    scale_fragment(output[m], dropout.keep_scale);
#elif QUANTISED
    if (format_of(true) == FP8) scale_fragment(output[m], scales.of(true, done.batch, done.kv_head));
#endif
    normalise_rows(p, done, first_row + 16 * m, slice == 0, softmax[m], output[m]);
    store_rows(p, done, first_row + 16 * m, slice * WARP_COLUMNS, output[m]);
  }
}
