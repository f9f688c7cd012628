// The producer warp: claims work items, and feeds their Q, K and V to the consumers by TMA.
//
// Every lane waits on the barriers, and one acts. Electing it also gathers the warp, so that no lane can
// be so late to a wait that it misses its phase.
#pragma once

#include "storage.cuh"

class Producer {
 public:
  INLINE Producer(const Problem& problem, const TensorMaps& tensor_maps) : p(problem), maps(tensor_maps) {}

  INLINE void run() {
#pragma unroll 1
    for (int index = blockIdx.x; index < p.work_items; index = next_index(index)) {
      const WorkItem item = locate_item<TILE_KEYS>(p, index, TILE_ROWS);
      if (item.rows > 0) feed(item);
    }
    storage.q_channel().wait_until_free(items_sent);
    if (elect_one()) send_order(STOP);
  }

 private:
  const Problem& p;
  const TensorMaps& maps;
  Storage storage;
  u32 items_sent = 0, tiles_sent = 0, zeroed_tiles = 0;

  // Work items of equal length are dealt in turn; others go to whichever block is free first.
  INLINE int next_index(int index) const {
    if (!p.next_item) return index + gridDim.x;
    return gridDim.x + __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(p.next_item, 1u) : 0u, 0);
  }

  // The first K goes ahead of Q, whose buffer is free later. After it, K stays one tile ahead of V.
  INLINE void feed(const WorkItem& item) {
    KeyWalk<TILE_KEYS> walk(p, item);
    if (walk.done()) return send_item(item, WRITE_EMPTY_ROWS);
    int first_key = send_keys(item, walk, tiles_sent);
    send_item(item, ATTEND);
#pragma unroll 1
    for (bool last = false; !last; ++tiles_sent) {
      last = walk.done();
      const int next_key = last ? 0 : send_keys(item, walk, tiles_sent + 1);
      send_values(item, first_key);
      first_key = next_key;
    }
  }

  INLINE void send_order(Order order) const {
    store_shared(storage.order(), order);
    if (order == ATTEND) mbarrier_arrive_expecting(storage.q_channel().full(0), Q_BYTES);
    else mbarrier_arrive(storage.q_channel().full(0));
  }

  INLINE void send_item(const WorkItem& item, Order order) {
    storage.q_channel().wait_until_free(items_sent);
    if (elect_one()) {
      store_shared(storage.item(items_sent), item);
      send_order(order);
      if (order == ATTEND)
#pragma unroll
        for (int column = 0; column < QK_SIZE; column += PANEL_COLUMNS)
          tma_load(storage.q() + column * TILE_ROWS * 2, maps.q, storage.q_channel().full(0), column,
                   item.first_token + item.first_row, item.first_head, p.cu_seqlens_q ? 0 : item.batch);
    }
    ++items_sent;
  }

  // Sends the walk's tile, moves on, and returns the tile's first key.
  INLINE int send_keys(const WorkItem& item, KeyWalk<TILE_KEYS>& walk, u32 use) const {
    const KeyTile tile = walk.tile();
    walk.advance(p, item);
    storage.k_channel().wait_until_free(use);
    if (elect_one())
      store_shared<u32>(storage.tile_note(use), tile.first_key | tile.edge * EDGE_TILE |
                                                    tile.mixed * MIXED_TILE | walk.done() * LAST_TILE);
    load_tile<QK_SIZE>(item, maps.k, storage.k(use), storage.k_channel().full(use), tile.first_key);
    return tile.first_key;
  }

  // TMA cannot stop at a length that only the device knows, and a weight of 0 does not cancel a NaN.
  // So a V tile that overhangs the keys lands on a private barrier, and its overhang is zeroed first.
  INLINE void send_values(const WorkItem& item, int first_key) {
    const u32 tile = storage.v(tiles_sent), full = storage.v_channel().full(tiles_sent);
    const bool overhangs =
        p.ragged_keys && (first_key < item.key_begin || first_key + TILE_KEYS > item.key_end);
    storage.v_channel().wait_until_free(tiles_sent);
    load_tile<V_SIZE>(item, maps.v, tile, overhangs ? storage.zeroing_barrier() : full, first_key);
    if (!overhangs) return;
    mbarrier_wait(storage.zeroing_barrier(), zeroed_tiles++ % 2);
#pragma unroll 1
    for (int row = lane_index() / 8; row < TILE_KEYS; row += 4)
      if (first_key + row < item.key_begin || first_key + row >= item.key_end)
#pragma unroll
        for (int column = 0; column < V_SIZE; column += PANEL_COLUMNS)
          store_shared(tile + swizzled_offset<TILE_KEYS>(row, column / 8 + lane_index() % 8), uint4{});
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) mbarrier_arrive(full);
  }

  // A paged tile comes in pieces that each lie within one page. Each lane looks up one piece.
  template <int COLUMNS>
  INLINE void load_tile(const WorkItem& item, const TensorMap& map, u32 tile, u32 barrier,
                        int first_key) const {
    const auto load_rows = [&](int first_row, int row, int batch) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
        tma_load(tile + column * TILE_KEYS * 2 + first_row * PANEL_ROW_BYTES, map, barrier, column, row,
                 item.kv_head, batch);
    };
    if (elect_one()) {
      mbarrier_arrive_expecting(barrier, TILE_KEYS * COLUMNS * 2);
      if (!is_paged()) load_rows(0, item.kv_offset + first_key, item.kv_batch);
    }
    if (!is_paged()) return;

    const int own_key = first_key + lane_index() * p.tma_key_rows;
    int row = 0, page = p.paging.pages;  // outside the tensor, where TMA reads zeros
    if (own_key < min(item.key_end, first_key + TILE_KEYS))
      page = p.paging.page_of(p.block_table, item.kv_batch, own_key, row);
#pragma unroll 1
    for (int piece = 0; piece * p.tma_key_rows < TILE_KEYS; ++piece) {
      const int piece_row = __shfl_sync(ALL_LANES, row, piece),
                piece_page = __shfl_sync(ALL_LANES, page, piece);
      if (elect_one()) load_rows(piece * p.tma_key_rows, piece_row, piece_page);
    }
  }
};
