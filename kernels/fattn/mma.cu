// Flash attention on mma.sync, for prefill and decode.
//
// A block takes one work: a tile of query rows, against one tile of keys at a time. It is made of
// groups, as many as the launch has threads for, and each group owns 16 x ROW_BLOCKS of the rows.
// With one warp in a group, that warp does everything for its rows. With COLUMN_WARPS of them (few rows,
// or a head too wide for one warp's registers), each scores a slice of the tile's keys, they share
// the scores, and each sums a slice of V's columns.
//
// K and V tiles pass in turn through a ring of slots, and all but the one in use are in flight.
#include "common/epilogue.cuh"
#include "common/mask.cuh"
#include "common/swizzle.cuh"

constexpr int GROUP_ROWS = 16 * ROW_BLOCKS;
constexpr int GROUP_THREADS = 32 * COLUMN_WARPS;
constexpr int LOADERS = MIN_GROUPS * GROUP_THREADS;
constexpr int WARP_KEYS = TILE_KEYS / COLUMN_WARPS;
constexpr int WARP_COLUMNS = V_SIZE / COLUMN_WARPS;
constexpr u32 SLOT_BYTES = TILE_KEYS * QK_SIZE * 2;
constexpr u32 Q_BYTES = GROUP_ROWS * QK_SIZE * 2;
constexpr u32 GROUP_BYTES = Q_BYTES + (COLUMN_WARPS > 1 ? GROUP_ROWS * TILE_KEYS * 4 : 0);
static_assert(QK_SIZE % PANEL_COLUMNS == 0 && V_SIZE <= QK_SIZE, "V takes a slot that is laid out for K");
static_assert(COLUMN_WARPS == 1 || ROW_BLOCKS == 1);
static_assert(WARP_KEYS == 8 || WARP_KEYS % 16 == 0);
static_assert(WARP_COLUMNS % 64 == 0 || WARP_COLUMNS == 32 || WARP_COLUMNS == 16);

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(group_rows, GROUP_ROWS);
PTXWHEEL_EXPORT(group_threads, GROUP_THREADS);
PTXWHEEL_EXPORT(min_groups, MIN_GROUPS);
PTXWHEEL_EXPORT(max_groups, MAX_GROUPS);
PTXWHEEL_EXPORT(max_slots, HAS_ASYNC_COPY ? 4 : 2);
PTXWHEEL_EXPORT(slot_bytes, SLOT_BYTES);
PTXWHEEL_EXPORT(group_bytes, GROUP_BYTES);

INLINE int slots() { return PTXWHEEL_CONSTANT(SLOTS); }
INLINE bool v_in_k() { return PTXWHEEL_CONSTANT(V_IN_K); }  // V is K's first columns, and is not loaded again

// Eight threads copy each row. `locate(row, address)` says whether a row may be read; the others, and
// the columns from `columns` on, become zeros.
template <int ROWS, int THREADS, class Locate>
INLINE void load_tile(u32 tile, int thread, int columns, i64 column_stride, Locate locate) {
  static_assert(ROWS % (THREADS / 8) == 0);
  const int first_row = thread / 8, chunk = thread % 8;
  const char* source;
  if (is_strided()) {
#pragma unroll 1
    for (int row = first_row; row < ROWS; row += THREADS / 8) {
      const bool readable = locate(row, source);
#pragma unroll 1
      for (int column = chunk * 8; column < QK_SIZE; column += PANEL_COLUMNS)
        store_shared(tile + swizzled_offset<ROWS>(row, column / 8),
                     readable && column < columns ? gather_chunk(source + column * column_stride, column_stride) : uint4{});
    }
    return;
  }
#pragma unroll
  for (int step = 0; step < ROWS; step += THREADS / 8) {
    const bool readable = locate(first_row + step, source);
    const u32 destination = tile + swizzled_offset<ROWS>(first_row + step % 8, chunk);
#pragma unroll
    for (int column = 0; column < QK_SIZE; column += PANEL_COLUMNS)
      copy_async(swizzled_step<ROWS>(destination, step / 8 * 8, column / 8), source + 16 * chunk + 2 * column,
                 readable && chunk * 8 + column < columns);
  }
}

class TileRing {
 public:
  INLINE TileRing(const Problem& p, const Work& work, const KeyWalk<TILE_KEYS>& walk) : ahead(walk) {
#pragma unroll 1
    for (int i = 0; i < slots() - 1; ++i) fill(p, work, i * SLOT_BYTES, !v_in_k() && i % 2);
    in_use = (slots() - 1) * SLOT_BYTES;
  }

  // Each waits for the oldest tile, refills the slot that the block has just left, and returns the tile.
  INLINE u32 next_keys(const Problem& p, const Work& work) { return next(p, work, !v_in_k() && slots() % 2 == 0); }
  INLINE u32 next_values(const Problem& p, const Work& work) { return next(p, work, slots() % 2); }

 private:
  KeyWalk<TILE_KEYS> ahead;
  u32 in_use;

  INLINE u32 next(const Problem& p, const Work& work, bool refill_with_values) {
    if (slots() == 2) copy_wait<0>();
    else if (slots() == 3) copy_wait<1>();
    else copy_wait<2>();
    __syncthreads();
    fill(p, work, in_use, refill_with_values);
    in_use = in_use == (slots() - 1) * SLOT_BYTES ? 0 : in_use + SLOT_BYTES;
    return shared_base() + in_use;
  }

  INLINE void fill(const Problem& p, const Work& work, u32 slot, bool values) {
    if ((MIN_GROUPS == MAX_GROUPS || threadIdx.x < LOADERS) && !ahead.done()) {
      const Strides k = p.k_strides, v = p.v_strides;
      const Strides strides{values ? v.batch : k.batch, values ? v.row : k.row, values ? v.head : k.head,
                            values ? v.column : k.column};
      const char* tensor = values ? +p.v : +p.k;
      const int first_key = ahead.tile().first_key;
      load_tile<TILE_KEYS, LOADERS>(shared_base() + slot, threadIdx.x, values ? +p.v_size : +p.qk_size, strides.column,
                                    [&](int row, const char*& address) {
                                      return key_address(p, work, tensor, strides, first_key + row, address);
                                    });
      if (values || v_in_k()) ahead.advance(p, work);
    }
    copy_commit();  // even when empty, so that the count of pending groups stays the same
  }
};

// scores = Q K^T for the warp's keys, which start at `first_key` of the tile.
INLINE void score_keys(u32 q_tile, u32 k_tile, int first_key, float (&scores)[ROW_BLOCKS][WARP_KEYS / 2]) {
  const int lane = lane_index();
  const u32 q_rows = q_tile + swizzled_offset<GROUP_ROWS>(lane % 16, lane / 16);
  u32 q[ROW_BLOCKS][4], k[4];
  if constexpr (WARP_KEYS == 8) {
    // A single sum would make every product wait for the one before.
    const u32 k_rows = swizzled_offset<TILE_KEYS>(first_key + lane % 8, lane / 8);
    float odd_steps[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < QK_SIZE / 8; chunk += 4) {
      load_matrices(k, k_tile + swizzled_step<TILE_KEYS>(k_rows, 0, chunk));
      load_matrices(q[0], swizzled_step<GROUP_ROWS>(q_rows, 0, chunk));
      mma<BF16>(scores[0], q[0], k[0], k[1]);
      load_matrices(q[0], swizzled_step<GROUP_ROWS>(q_rows, 0, chunk + 2));
      mma<BF16>(odd_steps, q[0], k[2], k[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[0][i] += odd_steps[i];
  } else {
    const u32 k_rows = swizzled_offset<TILE_KEYS>(first_key + lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < QK_SIZE / 8; chunk += 2) {
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) load_matrices(q[m], swizzled_step<GROUP_ROWS>(q_rows, 16 * m, chunk));
#pragma unroll
      for (int key = 0; key < WARP_KEYS; key += 16) {
        load_matrices(k, k_tile + swizzled_step<TILE_KEYS>(k_rows, key, chunk));
#pragma unroll
        for (int m = 0; m < ROW_BLOCKS; ++m) {
          mma<BF16>(scores[m] + key / 2, q[m], k[0], k[1]);
          mma<BF16>(scores[m] + key / 2 + 4, q[m], k[2], k[3]);
        }
      }
    }
  }
}

// output += weights V for the warp's columns.
INLINE void sum_values(u32 v_tile, int first_column, const u32 (&weights)[ROW_BLOCKS][TILE_KEYS / 4],
                       float (&output)[ROW_BLOCKS][WARP_COLUMNS / 2]) {
  const u32 v_rows = swizzled_offset<TILE_KEYS>(lane_index() % 16, first_column / 8 + lane_index() / 16);
#pragma unroll
  for (int key = 0; key < TILE_KEYS; key += 16)
#pragma unroll
    for (int chunk = 0; chunk < WARP_COLUMNS / 8; chunk += 2) {
      u32 v[4];
      load_matrices_transposed(v, v_tile + swizzled_step<TILE_KEYS>(v_rows, key, chunk));
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) {
        mma<BF16>(output[m] + 4 * chunk, weights[m] + key / 4, v[0], v[1]);
        mma<BF16>(output[m] + 4 * chunk + 4, weights[m] + key / 4, v[2], v[3]);
      }
    }
}

extern "C" __global__ void __launch_bounds__(MAX_GROUPS * GROUP_THREADS, 1) attention(const GRID_CONSTANT Problem p) {
  const int groups = MIN_GROUPS == MAX_GROUPS ? MIN_GROUPS : blockDim.x / GROUP_THREADS;
  const Work work = locate_work<TILE_KEYS>(p, blockIdx.x, groups * GROUP_ROWS);
  if (work.rows <= 0) return;
  const int group = threadIdx.x / GROUP_THREADS, slice = threadIdx.x / 32 % COLUMN_WARPS;
  const int first_row = group * GROUP_ROWS;
  const u32 q_tile = shared_base() + slots() * SLOT_BYTES + group * GROUP_BYTES;

  // Q lands together with the first K tile.
  load_tile<GROUP_ROWS, GROUP_THREADS>(q_tile, threadIdx.x % GROUP_THREADS, p.qk_size, p.q_strides.column,
                                       [&](int row, const char*& address) {
                                         return query_address(p, work, first_row + row, address);
                                       });
  KeyWalk<TILE_KEYS> walk(p, work);
  TileRing ring(p, work, walk);
  Softmax softmax[ROW_BLOCKS];
  float output[ROW_BLOCKS][WARP_COLUMNS / 2] = {};

#pragma unroll 1
  for (; !walk.done(); walk.advance(p, work)) {
    const u32 k_tile = ring.next_keys(p, work);
    float scores[ROW_BLOCKS][WARP_KEYS / 2] = {};
    score_keys(q_tile, k_tile, slice * WARP_KEYS, scores);
    KeyTile tile = walk.tile();
    tile.first_key += slice * WARP_KEYS;
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m) apply_mask(p, work, first_row + 16 * m, tile, scores[m]);

    // The barrier that V needs also publishes the scores.
    const u32 shared_scores = q_tile + Q_BYTES + 16 * lane_index();
    if constexpr (COLUMN_WARPS > 1) share_fragment(shared_scores + slice * WARP_KEYS * 64, scores[0]);
    u32 v_tile = k_tile;
    if (!v_in_k()) v_tile = ring.next_values(p, work);
    else if (COLUMN_WARPS > 1) __syncthreads();

    u32 weights[ROW_BLOCKS][TILE_KEYS / 4];
#pragma unroll
    for (int m = 0; m < ROW_BLOCKS; ++m) {
#if COLUMN_WARPS > 1
      float row_scores[TILE_KEYS / 2];
      read_fragment(shared_scores, row_scores);
#else
      auto& row_scores = scores[m];
#endif
      softmax[m].weigh(p, row_scores);
      softmax[m].rescale_output(output[m]);
      pack_fragment(row_scores, weights[m]);
    }
    sum_values(v_tile, slice * WARP_COLUMNS, weights, output);
  }
  copy_wait<0>();  // Q is still in flight if there was no tile

#pragma unroll
  for (int m = 0; m < ROW_BLOCKS; ++m) {
    normalise_rows(p, work, first_row + 16 * m, slice == 0, softmax[m], output[m]);
    store_rows(p, work, first_row + 16 * m, slice * WARP_COLUMNS, output[m]);
  }
}
