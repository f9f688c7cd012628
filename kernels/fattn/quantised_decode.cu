// Flash attention for a few rows of queries over a quantised cache, on mma.sync.
//
// A block takes one work item of up to 16 rows. Each warp owns a quarter of every tile's keys: it copies
// them, dequantises them in registers, and keeps a softmax and an output of its own. So the warps meet only
// at the end, where each adds up a quarter of the columns.
#include "common/epilogue.cuh"
#include "common/mask.cuh"
#include "common/padding.cuh"
#include "ptx/dependent_launch.cuh"
#include "quantised/products.cuh"
#include "quantised/ring.cuh"
#include "splits/cluster.cuh"

constexpr int WARPS = 4, ROWS = 16, WARP_KEYS = TILE_KEYS / WARPS, WARP_COLUMNS = V_SIZE / WARPS;
using Ring = QuantisedRing<WARPS, DECODE_K_PITCH_STEP>;

// At the end, the ring's memory holds each lane's totals, and then eight rows of each warp's output.
constexpr u32 TOTALS_BYTES = WARPS * 32 * sizeof(float4), OUTPUT_PITCH = (V_SIZE + 8) * sizeof(float);
static_assert(ROWS * CLUSTER_ROW_BYTES <= WARPS * 8 * OUTPUT_PITCH, "a cluster's merge follows in its place");

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(group_rows, ROWS);
PTXWHEEL_EXPORT(group_threads, WARPS * 32);
PTXWHEEL_EXPORT(min_groups, 1);
PTXWHEEL_EXPORT(max_groups, 1);
PTXWHEEL_EXPORT(min_slots, HAS_ASYNC_COPY ? 2 : 1);
PTXWHEEL_EXPORT(max_slots, HAS_ASYNC_COPY ? 4 : 1);
PTXWHEEL_EXPORT(k_pitch_step, DECODE_K_PITCH_STEP);
PTXWHEEL_EXPORT(v_pitch_step, PITCH_STEP);
PTXWHEEL_EXPORT(least_shared_bytes, TOTALS_BYTES + WARPS * 8 * OUTPUT_PITCH);

// Gives every warp the largest of their maxima and the sum of their sums, and sets the factors that bring
// its output to that maximum.
INLINE void join_totals(const Problem& p, Softmax& softmax) {
  store_shared(shared_base() + threadIdx.x * sizeof(float4),
               float4{softmax.maximum[0], softmax.maximum[1], softmax.sum[0], softmax.sum[1]});
  __syncthreads();
  float4 totals[WARPS];
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp)
    totals[warp] = load_shared<float4>(shared_base() + (warp * 32 + lane_index()) * sizeof(float4));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float maximum = LOWEST_SCORE, sum = 0.0f;
    const auto factor = [&](float own) { return exp2_fast((own - maximum) * p.log2_unit); };
#pragma unroll
    for (const float4 each : totals) maximum = fmaxf(maximum, half ? each.y : each.x);
#pragma unroll
    for (const float4 each : totals) sum += half ? each.w * factor(each.y) : each.z * factor(each.x);
    softmax.rescale[half] = factor(softmax.maximum[half]);
    softmax.maximum[half] = maximum, softmax.sum[half] = sum;
  }
}

// Adds up this warp's columns of all the warps' outputs, for eight rows, and restores the columns' order.
INLINE void join_outputs(int half, const float (&output)[V_SIZE / 2], float (&joined)[WARP_COLUMNS / 2]) {
  const u32 warp = threadIdx.x / 32, row = shared_base() + TOTALS_BYTES + lane_row(0) * OUTPUT_PITCH;
#pragma unroll
  for (int i = 0; i < V_SIZE / 2; i += 8) {
    const float *even = output + i + 2 * half, *odd = even + 4;
    store_shared(row + warp * 8 * OUTPUT_PITCH + (2 * i + 2 * lane_column()) * sizeof(float),
                 float4{even[0], odd[0], even[1], odd[1]});
  }
  __syncthreads();
#pragma unroll
  for (int other = 0; other < WARPS; ++other)
#pragma unroll
    for (int j = 0; j < WARP_COLUMNS / 4; j += 2) {
      const int column = warp * WARP_COLUMNS + lane_column() + fragment_column(j);
      const float2 pair = load_shared<float2>(row + other * 8 * OUTPUT_PITCH + column * sizeof(float));
      joined[fragment_index(half, j)] += pair.x, joined[fragment_index(half, j + 1)] += pair.y;
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    attention(const GRID_CONSTANT Problem p, const GRID_CONSTANT CacheScales scales) {
  if (p.partials) allow_next_kernel();
  if (!write_uncovered_tokens(p) || p.work_items == 0) return;
  const WorkItem item = locate_share_of_item(p, ROWS);
  if (item.rows <= 0) return;
  const int warp = threadIdx.x / 32, first_key = warp * WARP_KEYS;

  KeyWalk<TILE_KEYS> walk(p, item);
  Ring ring(p, walk, shared_base());
  ring.start(item);
  const Blocks k_blocks{0, RowShape(false).blocks()}, v_blocks{0, RowShape(true).blocks()};
  const auto load_q = [&](int row, int column) { return load_query_chunk(p, item, row, column); };
  const Queries<QK_SIZE / BLOCK_VALUES> q(k_blocks, remaining_factor(scales, false, item), load_q);
  Softmax softmax{!multiplies_in_bf16(format_of(true))};
  float output[V_SIZE / 2] = {};

#pragma unroll 1
  for (; !walk.done(); walk.advance(p, item)) {
    ring.wait(false);
    float scores[WARP_KEYS / 2] = {};
    WITH_FORMAT(format_of(false), score_keys<FORMAT>(q, ring.rows_from(first_key, false), scores));
    if (!v_in_k()) __syncwarp(), ring.refill(item, false);

    KeyTile tile = walk.tile();
    tile.first_key += first_key;
    if (needs_mask(tile)) apply_mask(p, item, 0, tile, scores);
    if (__any_sync(ALL_LANES, softmax.find_largest(p, scores)))
      softmax.raise_maximum(p, scores), softmax.rescale_output(output);
    softmax.exponentiate(p, scores);

    if (!v_in_k()) ring.wait(true);
    WITH_FORMAT(format_of(true),
                sum_values<FORMAT>(scores, v_blocks, ring.rows_from(first_key, true), output));
    __syncwarp();
    ring.refill(item, true);
  }
  copy_wait<0>();
  __syncthreads();

  join_totals(p, softmax);
  softmax.rescale_output(output);
  float joined[WARP_COLUMNS / 2] = {};
  join_outputs(0, output, joined);
  if (item.rows > 8) __syncthreads(), join_outputs(1, output, joined);
  scale_fragment(joined, remaining_factor(scales, true, item));
  if (cluster_blocks() > 1) return merge_in_cluster(p, item, 0, warp * WARP_COLUMNS, softmax, joined);
  normalise_rows(p, item, 0, warp == 0, softmax, joined);
  store_rows(p, item, 0, warp * WARP_COLUMNS, joined);
}
