// As quantised_decode.cu, for heads above 256, whose output does not fit one warp's registers.
//
// A block takes one work item of up to 16 rows. Each warp owns 128 columns of Q, K and V. It sums its part of
// every score, the warps add up each other's parts, and all keep the same softmax. K's columns from 512 on
// are divided among the warps by keys.
#include "common/epilogue.cuh"
#include "common/mask.cuh"
#include "common/padding.cuh"
#include "ptx/dependent_launch.cuh"
#include "quantised/products.cuh"
#include "quantised/ring.cuh"
#include "splits/cluster.cuh"

constexpr int WARPS = 4, ROWS = 16, WARP_COLUMNS = V_SIZE / WARPS, WARP_BLOCKS = WARP_COLUMNS / BLOCK_VALUES;
constexpr int TAIL_BLOCKS = (QK_SIZE - V_SIZE) / BLOCK_VALUES, TAIL_KEYS = TILE_KEYS / WARPS;
static_assert(WARP_BLOCKS % 4 == 0, "each warp's blocks must start at a multiple of 8 bytes");
using Ring = QuantisedRing<WARPS, DECODE_K_PITCH_STEP>;

// Shared memory holds each warp's part of the scores, the tail's part, and then the ring.
constexpr u32 PART_BYTES = ROWS * TILE_KEYS * sizeof(float), PARTS_BYTES = (WARPS + 1) * PART_BYTES;

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(group_rows, ROWS);
PTXWHEEL_EXPORT(group_threads, WARPS * 32);
PTXWHEEL_EXPORT(min_groups, 1);
PTXWHEEL_EXPORT(max_groups, 1);
PTXWHEEL_EXPORT(max_slots, 4);
PTXWHEEL_EXPORT(k_pitch_step, DECODE_K_PITCH_STEP);
PTXWHEEL_EXPORT(v_pitch_step, PITCH_STEP);
PTXWHEEL_EXPORT(fixed_bytes, PARTS_BYTES);
PTXWHEEL_EXPORT(least_shared_bytes, ROWS * CLUSTER_ROW_BYTES);

// Q can be a quarter of what a block reads. So each block of a cluster reads only some of its rows, and holds
// them for the others, where the parts of the scores will be.
struct ClusterQueries {
  static constexpr int ROW_CHUNKS = QK_SIZE / 8, MOST_ROWS = ROWS / 2, THREADS = WARPS * 32;
  static constexpr u32 PITCH = 2 * QK_SIZE + 64;  // a quarter of a warp reads 64 bytes from each of two rows
  static_assert(MOST_ROWS * PITCH <= PARTS_BYTES);
  const u32 block_rows = (ROWS - 1) / u32(cluster_blocks()) + 1;

  // The whole cluster calls this.
  INLINE void publish(const Problem& p, const WorkItem& item) const {
    constexpr int STEPS = (MOST_ROWS * ROW_CHUNKS - 1) / THREADS + 1;
    const u32 first_row = rank_in_cluster() * block_rows;
    uint4 chunks[STEPS] = {};
#pragma unroll
    for (u32 step = 0, chunk = threadIdx.x; step < STEPS; ++step, chunk += THREADS)
      if (const u32 row = chunk / ROW_CHUNKS; row < block_rows)
        chunks[step] = load_query_chunk(p, item, first_row + row, chunk % ROW_CHUNKS * 8);
#pragma unroll
    for (u32 step = 0, chunk = threadIdx.x; step < STEPS; ++step, chunk += THREADS)
      if (const u32 row = chunk / ROW_CHUNKS; row < block_rows)
        store_shared(address(row, chunk % ROW_CHUNKS * 8), chunks[step]);
    sync_cluster();
  }

  INLINE uint4 load(u32 row, int column) const {
    return load_from_block(row / block_rows, address(row % block_rows, column));
  }

  INLINE static u32 address(int row, int column) { return shared_base() + row * PITCH + 2 * column; }
};

INLINE Blocks own_blocks(bool values) {
  const int first = threadIdx.x / 32 * WARP_BLOCKS, all = RowShape(values).blocks();
  return {first, all >= WARPS * WARP_BLOCKS ? WARP_BLOCKS : all - first};
}

INLINE Blocks tail_blocks() { return {WARPS * WARP_BLOCKS, RowShape(false).blocks() - WARPS * WARP_BLOCKS}; }

INLINE u32 part_address(int part) { return shared_base() + part * PART_BYTES + 16 * lane_index(); }

INLINE void add_parts(float (&scores)[TILE_KEYS / 2]) {
  read_fragment(part_address(0), scores);
#pragma unroll
  for (int part = 1; part <= WARPS; ++part) {
    if (part == WARPS && tail_blocks().count <= 0) break;
    float more[TILE_KEYS / 2];
    read_fragment(part_address(part), more);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) scores[i] += more[i];
  }
}

// Of every 16 columns, a lane has four neighbours from `sum_values`, and needs two of each eight.
INLINE void restore_column_order(float (&output)[WARP_COLUMNS / 2]) {
  const int quarter = lane_index() % 4;
#pragma unroll
  for (int i = 0; i < WARP_COLUMNS / 2; i += 8) {
    float ordered[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float* pair = output + i + j % 2 * 4 + j / 2 % 2 * 2;
      const int owner = j / 4 * 2 + quarter / 2;
      const float first = __shfl_sync(ALL_LANES, pair[0], owner, 4),
                  second = __shfl_sync(ALL_LANES, pair[1], owner, 4);
      ordered[j] = quarter % 2 ? second : first;
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) output[i + j] = ordered[j];
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    attention(const GRID_CONSTANT Problem p, const GRID_CONSTANT CacheScales scales) {
  if (p.partials) allow_next_kernel();
  if (!write_uncovered_tokens(p) || p.work_items == 0) return;
  const WorkItem item = locate_share_of_item(p, ROWS);
  if (item.rows <= 0) return;
  const int warp = threadIdx.x / 32;

  KeyWalk<TILE_KEYS> walk(p, item);
  Ring ring(p, walk, shared_base() + PARTS_BYTES);
  ring.start(item);
  const float k_factor = remaining_factor(scales, false, item);
  const bool in_cluster = cluster_blocks() > 1;
  const ClusterQueries shared_q;
  if (in_cluster) shared_q.publish(p, item);
  const auto load_q = [&](int row, int column) {
    return in_cluster ? shared_q.load(row, column) : load_query_chunk(p, item, row, column);
  };
  const Queries<WARP_BLOCKS> q(own_blocks(false), k_factor, load_q);
  const Queries<TAIL_BLOCKS> tail_q(tail_blocks(), k_factor, load_q);
  if (in_cluster) sync_cluster();
  Softmax softmax{!multiplies_in_bf16(format_of(true))};
  float output[WARP_COLUMNS / 2] = {};

#pragma unroll 1
  for (; !walk.done(); walk.advance(p, item)) {
    ring.wait(false);
    __syncthreads();
    float scores[TILE_KEYS / 2] = {};
    WITH_FORMAT(format_of(false), score_keys<FORMAT>(q, ring.rows_from(0, false), scores));
    share_fragment(part_address(warp), scores);
    if (tail_blocks().count > 0) {
      float tail[TAIL_KEYS / 2] = {};
      WITH_FORMAT(format_of(false),
                  score_keys<FORMAT>(tail_q, ring.rows_from(warp * TAIL_KEYS, false), tail));
      share_fragment(part_address(WARPS) + warp * TAIL_KEYS * ROWS * sizeof(float), tail);
    }
    __syncthreads();
    if (!v_in_k()) ring.refill(item, false);

    add_parts(scores);
    if (needs_mask(walk.tile())) apply_mask(p, item, 0, walk.tile(), scores);
    if (__any_sync(ALL_LANES, softmax.find_largest(p, scores)))
      softmax.raise_maximum(p, scores), softmax.rescale_output(output);
    softmax.exponentiate(p, scores);

    if (!v_in_k()) ring.wait(true), __syncthreads();
    WITH_FORMAT(format_of(true),
                sum_values<FORMAT>(scores, own_blocks(true), ring.rows_from(0, true), output));
    __syncthreads();
    ring.refill(item, true);
  }

  restore_column_order(output);
  scale_fragment(output, remaining_factor(scales, true, item));
  if (in_cluster) return merge_in_cluster(p, item, 0, warp * WARP_COLUMNS, softmax, output);
  normalise_rows(p, item, 0, warp == 0, softmax, output);
  store_rows(p, item, 0, warp * WARP_COLUMNS, output);
}
