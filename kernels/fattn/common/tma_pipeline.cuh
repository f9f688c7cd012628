// What the kernels on TMA share: their tensor maps, the channels between their warps, and the order in
// which a persistent block takes work items.
#pragma once

#include "../ptx/hopper.cuh"
#include "swizzle.cuh"
#include "work_item.cuh"

constexpr int WARPGROUP = 128;

struct TensorMaps {
  TensorMap q, k, v, out;
};

// The box of Q or of the output that starts at this row of a tile. A box spans the packed heads of its
// queries, so it fills consecutive rows of the tile.
INLINE Box query_box(const Problem& p, const WorkItem& item, int tile_row, int column) {
  const Row row = row_of(p, item, tile_row);
  return {column, row.head, item.first_token + row.query, p.cu_seqlens_q ? 0 : item.batch};
}

template <int ROWS> INLINE constexpr u32 column_offset(int column) {
  return column / PANEL_COLUMNS * ROWS * PANEL_ROW_BYTES + column % PANEL_COLUMNS * 2;
}

// Of a value that all lanes share. It tells the assembler that branches on it keep the warp together.
INLINE int broadcast(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// A buffer that is filled and emptied again and again, after so many arrivals. `use` counts the fills.
template <int COPIES, int READERS, int WRITERS = 1> struct Channel {
  u32 barriers;

  INLINE u32 full(u32 use) const { return barriers + use % COPIES * 16; }
  INLINE u32 free(u32 use) const { return full(use) + 8; }
  INLINE void wait_until_full(u32 use) const { mbarrier_wait(full(use), use / COPIES % 2); }
  INLINE void wait_until_free(u32 use) const { mbarrier_wait(free(use), (use / COPIES + 1) % 2); }

  INLINE void release(u32 use) const {
    if (lane_index() == 0) mbarrier_arrive(free(use));
  }

  INLINE void init() const {
#pragma unroll
    for (int copy = 0; copy < COPIES; ++copy)
      mbarrier_init(full(copy), WRITERS), mbarrier_init(free(copy), READERS);
  }
};

// Items of equal length, or pairs of equal length, are dealt in turn. Others come from a shared counter.
// CLUSTER blocks work on each together.
template <int CLUSTER = 1> INLINE int first_item_index(const Problem& p) {
  return blockIdx.x / CLUSTER * (1 + p.pairs_tiles);
}

template <int CLUSTER = 1> INLINE int next_item_index(const Problem& p, int index) {
  const u32 clusters = gridDim.x / CLUSTER;
  if (p.pairs_tiles) return index % 2 ? index - 1 + 2 * clusters : index + 1;
  if (!p.next_item) return index + clusters;
  return clusters + broadcast(lane_index() == 0 ? atomicAdd(p.next_item, 1u) : 0u);
}

template <int KEYS> INLINE WorkItem locate_dealt_item(const Problem& p, int index) {
  const RowTile tile = p.pairs_tiles ? tile_in_pairs(p, index) : tile_in_sections(p, index);
  return locate_item<KEYS>(p, tile, p.tile_rows);
}

// TMA cannot stop at a length that only the device knows, and a weight of 0 does not cancel a NaN. So a warp
// zeroes the rows of a V tile that lie outside `begin` to `end`, once the tile has landed.
template <int ROWS, int COLUMNS> INLINE void zero_overhang(u32 tile, int begin, int end) {
  const int lane = thread_from_here() % 32;
#pragma unroll 1
  for (int rows = 0; rows < ROWS; rows += 4)
    if (const int row = rows + lane / 8; row < begin || row >= end)
#pragma unroll
      for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
        store_shared(tile + swizzled_offset<ROWS>(row, column / 8 + lane % 8), uint4{});
  fence_async_proxy();
  __syncwarp();
}
