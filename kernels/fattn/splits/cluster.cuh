// A decode whose blocks are launched in clusters, along the grid's z. A cluster takes one work item, divides
// its keys among its blocks, and merges their results through shared memory, in the order of their ranks.
//
// The GPU starts a cluster's blocks together, so they can wait for each other whatever else is resident.
#pragma once

#include "../common/epilogue.cuh"
#include "../ptx/cluster.cuh"
#include "partial.cuh"

// In shared memory a row's fp32 sums are followed by its totals. The pitch keeps four rows on distinct banks.
constexpr u32 CLUSTER_SUMS_BYTES = V_SIZE * sizeof(float), CLUSTER_ROW_BYTES = CLUSTER_SUMS_BYTES + 32;
constexpr int BLOCKS_IN_FLIGHT = 4;

INLINE WorkItem locate_share_of_item(const Problem& p, int tile_rows) {
  return locate_block_item<TILE_KEYS>(p, tile_rows, {rank_in_cluster(), cluster_blocks()});
}

template <int N>
INLINE void publish_rows(const WorkItem& item, int first_row, int first_column, const Softmax& softmax,
                         const float (&output)[N]) {
  const float gain = softmax.inverse_gain();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = shared_base() + (first_row + lane_row(half)) * CLUSTER_ROW_BYTES;
#pragma unroll
    for (int j = 0; j < N / 2; j += 2) {
      const float* pair = output + fragment_index(half, j);
      store_shared(row + (first_column + lane_column() + fragment_column(j)) * sizeof(float),
                   float2{pair[0] * gain, pair[1] * gain});
    }
    const float sum = softmax.row_sum(half) * (item.is_invalid() ? NOT_A_NUMBER : gain);
    if (first_column + lane_column() == 0)
      store_shared(row + CLUSTER_SUMS_BYTES, float4{softmax.maximum[half], sum, 0.0f, 0.0f});
  }
}

INLINE float4 load_floats_from_block(int rank, u32 address) {
  const uint4 bits = load_from_block(rank, address);
  return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)};
}

INLINE Partial merge_blocks(const Problem& p, int tile_row, int column) {
  const u32 row = shared_base() + tile_row * CLUSTER_ROW_BYTES;
  Partial merged;
#pragma unroll 1
  for (int first = 0; first < cluster_blocks(); first += BLOCKS_IN_FLIGHT) {
    Partial partials[BLOCKS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < BLOCKS_IN_FLIGHT; ++i)
      if (first + i < cluster_blocks()) {
        const float4 total = load_floats_from_block(first + i, row + CLUSTER_SUMS_BYTES);
        partials[i] = {load_floats_from_block(first + i, row + column * sizeof(float)), {total.x, total.y}};
      }
#pragma unroll
    for (int i = 0; i < BLOCKS_IN_FLIGHT; ++i) merged.add(p, partials[i]);
  }
  return merged;
}

// The whole cluster calls this in the place of the epilogue, with no copy in flight. It overwrites
// CLUSTER_ROW_BYTES of shared memory for each row of the tile. A row with more splits than one cluster has
// blocks leaves one partial result for each cluster.
template <int N>
INLINE void merge_in_cluster(const Problem& p, const WorkItem& item, int first_row, int first_column,
                             const Softmax& softmax, const float (&output)[N]) {
  __syncthreads();
  publish_rows(item, first_row, first_column, softmax, output);
  sync_cluster();
  const u32 chunks = item.rows * (V_SIZE / 4), threads = cluster_blocks() * blockDim.x;
#pragma unroll 1
  for (u32 chunk = rank_in_cluster() * blockDim.x + threadIdx.x; chunk < chunks; chunk += threads) {
    const int tile_row = chunk / (V_SIZE / 4), column = chunk % (V_SIZE / 4) * 4;
    if (column >= p.v_size) continue;
    const Partial merged = merge_blocks(p, tile_row, column);
    const Row row = row_of(p, item, tile_row);
    if (p.partials) {
      const i64 index = output_row_index(p, item, row);
      store_global(partial_output(p, item.split, index) + column, merged.output);
      if (column == 0) store_global(partial_total(p, item.split, index), merged.total);
    } else {
      merged.store_as_output(p, item.batch, item.first_token + row.query, row.head, column);
    }
  }
  sync_cluster();  // a block's shared memory ends with it
}
