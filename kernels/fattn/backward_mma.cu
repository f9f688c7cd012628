// The backward pass on mma.sync.
//
// A block owns a tile of keys of one KV head. It keeps that tile's dk and dv in registers, and walks over the
// tiles of rows that see it. For each, the warps divide the scores among them, and put the weights and the
// scores' gradients into shared memory. Then each warp sums its own pieces of dv, dq and dk, and adds those
// of dq to the workspace.
#include "backward/mma_loads.cuh"
#include "backward/mma_products.cuh"
#include "backward/results.cuh"
#include "backward/row_walk.cuh"
#include "backward/softmax_gradient.cuh"

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(item_keys, TILE_KEYS);
PTXWHEEL_EXPORT(tile_rows, TILE_ROWS);
PTXWHEEL_EXPORT(takes_mask, TAKES_MASK);
PTXWHEEL_EXPORT(takes_bf16, HAS_ASYNC_COPY);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(min_stages, MIN_STAGES);
PTXWHEEL_EXPORT(max_stages, MAX_STAGES);
PTXWHEEL_EXPORT(fixed_bytes, FIXED_BYTES);
PTXWHEEL_EXPORT(stage_bytes, STAGE_BYTES);

using Walk = RowWalk<TILE_ROWS, TILE_KEYS>;
using Softmax = SoftmaxGradient<SCORE_BLOCKS, SCORE_KEYS / 2>;

// Rounds a fragment of KEYS keys into the weights' tile, at `first_column` past the warp's first key.
template <int KEYS> INLINE void share_scores(int block, int first_column, const float* values) {
  const u32 thread = thread_from_here();
  const u32 row = first_score_row(thread) + lane_row(0, thread % 32);
  const u32 address =
      weight_tile() + swizzled_offset<TILE_ROWS>(row, first_score_key(thread) / 8) + thread % 4 * 4;
  u32 pairs[KEYS / 4];
  pack_pairs(values, pairs);
#pragma unroll
  for (int i = 0; i < KEYS / 4; ++i)
    store_shared(swizzled_step<TILE_ROWS>(address, 16 * block + i % 2 * 8, first_column / 8 + i / 2),
                 pairs[i]);
}

INLINE void read_terms(u32 stage, int block, RowTerms (&terms)[2]) {
  const u32 thread = thread_from_here();
  const u32 row = first_score_row(thread) + 16 * block + lane_row(0, thread % 32);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    terms[half] = load_shared<RowTerms>(terms_tile(stage) + (row + 8 * half) * sizeof(RowTerms));
}

// The assembler can put the exponentials between the instructions of the product here, unless a store to
// shared memory separates them. So the weights are stored after it if there are registers to keep them.
INLINE void share_weights_and_gradients(const Problem& p, const Dropout& dropout, u32 stage,
                                        Softmax& softmax) {
  RowTerms terms[2];
#pragma unroll
  for (int block = 0; block < SCORE_BLOCKS; ++block)
    read_terms(stage, block, terms), softmax.weigh(p, block, terms);
  if (softmax.weights_differ_from_slopes())
#pragma unroll
    for (int block = 0; block < SCORE_BLOCKS; ++block)
      share_scores<SCORE_KEYS>(block, 0, softmax.values[block]);

  // The gradients of more keys than this at once would not fit beside their weights.
  constexpr int KEYS_AT_ONCE = SCORE_KEYS < 32 ? SCORE_KEYS : 32;
#pragma unroll
  for (int key = 0; key < SCORE_KEYS; key += KEYS_AT_ONCE) {
    float gradients[SCORE_BLOCKS][KEYS_AT_ONCE / 2] = {};
    multiply_rows_by_keys<V_SIZE>(d_out_tile(stage), v_tile() + key * PANEL_ROW_BYTES, gradients);
#pragma unroll
    for (int block = 0; block < SCORE_BLOCKS; ++block) {
      if (!softmax.weights_differ_from_slopes())
        share_scores<KEYS_AT_ONCE>(block, key, softmax.values[block] + key / 2);
      read_terms(stage, block, terms);
      softmax.differentiate(dropout, block, key / 2, terms, gradients[block]);
      share_scores<KEYS_AT_ONCE>(block, TILE_KEYS + key, gradients[block]);
    }
  }
}

INLINE void add_tile_to_dq(const Gradients& g, int first_row) {
#pragma unroll 1
  for (int column = 0; column < QK_SIZE; column += DQ_COLUMNS) {
    WarpShare<TILE_ROWS, DQ_COLUMNS> dq;
    sum_over_keys(column, dq);
    const u32 thread = thread_from_here();
#pragma unroll
    for (int block = 0; block < dq.BLOCKS; ++block)
      add_to_dq<dq.COLUMN_STEP>(g, first_row, dq.first_row(thread) + block * dq.ROW_STEP,
                                column + dq.first_column(thread), dq.sums[block]);
  }
}

template <bool VALUES, int SIZE>
INLINE void store_share(const Problem& p, const Gradients& g, const WarpShare<TILE_KEYS, SIZE>& share) {
  using Share = WarpShare<TILE_KEYS, SIZE>;
  using Result = KeyGradients<TILE_KEYS, SIZE, THREADS>;
  static_assert(ITEM_BYTES + Result::BYTES <= FIXED_BYTES + MIN_STAGES * STAGE_BYTES);
  const u32 thread = thread_from_here();
#pragma unroll
  for (int block = 0; block < Share::BLOCKS; ++block)
    Result::template collect<Share::COLUMN_STEP>(Share::first_row(thread) + block * Share::ROW_STEP,
                                                 Share::first_column(thread), share.sums[block]);
  Result::template store<VALUES>(p, g, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    backward(const GRID_CONSTANT Problem p, const GRID_CONSTANT Gradients g,
             const GRID_CONSTANT Dropout dropout) {
#pragma unroll 1
  for (int turn = 0; begin_item<TILE_KEYS>(p, g, turn); turn = saved_item().turn + 1) {
    WarpShare<TILE_KEYS, QK_SIZE> dk;
    WarpShare<TILE_KEYS, V_SIZE> dv;
    Walk walk(p);
    u32 stage = 0;
    bool more = !walk.done();
    if (more) load_keys_and_values(p), load_stage(p, g, stage, walk.first_row(), true);

#pragma unroll 1
    while (more) {
      const int first_row = walk.first_row();
      const bool mixed = walk.is_mixed();
      walk.advance(p);
      more = !walk.done();
      copy_wait<0>();
      __syncthreads();
      if (SCORE_WARPS == WARPS || __any_sync(ALL_LANES, threadIdx.x < 32 * SCORE_WARPS)) {
        const u32 thread = thread_from_here();
        const int own_row = first_row + first_score_row(thread);
        Softmax softmax(p, dropout, own_row, saved_item().first_key + first_score_key(thread));
        multiply_rows_by_keys<QK_SIZE>(q_tile(stage), k_tile(), softmax.values);
        // Copies follow a product with no branch, so that their addresses are worked out while it runs.
        if (stages() == 2) load_stage(p, g, STAGE_BYTES - stage, walk.first_row(), more);
        KeyTile tile = Walk::tile(first_row, mixed);
        tile.first_key += first_score_key(thread);
        softmax.mask(p, own_row, tile);
        share_weights_and_gradients(p, dropout, stage, softmax);
      } else if (stages() == 2) {
        load_stage(p, g, STAGE_BYTES - stage, walk.first_row(), more);
      }
      __syncthreads();

      // With two stages, the last product hides the additions to dq. With one, dq's product hides the copies.
      sum_over_rows(0, d_out_tile(stage), dv);
      if (stages() == 1) {
        sum_over_rows(TILE_KEYS, q_tile(stage), dk);
        __syncthreads();
        load_stage(p, g, stage, walk.first_row(), more);
      }
      add_tile_to_dq(g, first_row);
      if (stages() == 2) {
        sum_over_rows(TILE_KEYS, q_tile(stage), dk);
        stage = STAGE_BYTES - stage;
      }
    }
    copy_wait<0>();
    __syncthreads();
    store_share<false>(p, g, dk);
    store_share<true>(p, g, dv);
  }
}
