// The producer warp: takes work items from the scheduler, and feeds their Q, K and V to the consumers by TMA.
//
// Every lane waits on the barriers, and one acts. Electing that lane also gathers the warp, so that no lane
// can be so late to a wait that it misses its phase.
#pragma once

#include "storage.cuh"

class Producer {
 public:
  INLINE Producer(const Problem& problem, const TensorMaps& tensor_maps) : p(problem), maps(tensor_maps) {}

  INLINE void run() {
#pragma unroll 1
    for (;; ++items_sent) {
      storage.item_channel().wait_until_full(items_sent);
      if (broadcast(item().rows) <= 0) break;
      feed();
    }
    send_order(STOP);
  }

 private:
  const Problem& p;
  const TensorMaps& maps;
  Storage storage;
  u32 items_sent = 0, tiles_sent = 0, zeroed_tiles = 0;

  // Read again wherever it is needed, since this warp has few registers.
  INLINE WorkItem item() const { return load_shared<WorkItem>(storage.item(items_sent)); }

  INLINE KeyWalk<TILE_KEYS> start_walk() const {
    WorkItem own = item();
    own.key_begin = broadcast(own.key_begin), own.key_end = broadcast(own.key_end);
    return {p, own};
  }

  INLINE void ask_for_next_item() const { storage.item_channel().release(items_sent); }

  // The first K goes ahead of Q, whose buffer is free later. After that, K stays one tile ahead of V.
  INLINE void feed() {
    KeyWalk<TILE_KEYS> walk = start_walk();
    if (walk.done()) return ask_for_next_item(), send_order(WRITE_EMPTY_ROWS);
    int first_key = send_keys(walk, tiles_sent);
    send_order(ATTEND);
#pragma unroll 1
    for (bool last = false; !last; ++tiles_sent) {
      last = walk.done();
      const int next_key = last ? 0 : send_keys(walk, tiles_sent + 1);
      send_values(first_key);
      first_key = next_key;
    }
  }

  // Q comes with the order to attend.
  INLINE void send_order(Order order) const {
    const u32 full = storage.q_channel().full(items_sent);
    storage.q_channel().wait_until_free(items_sent);
    if (!elect_one()) return;
    store_shared(storage.order(), order);
    if (order != ATTEND) return mbarrier_arrive(full);
    const WorkItem own = item();
    mbarrier_arrive_expecting(full, p.tile_rows * QK_SIZE * 2);
#pragma unroll
    for (int column = 0; column < QK_SIZE; column += PANEL_COLUMNS)
      tma_load(storage.q() + column * TILE_ROWS * 2, maps.q, query_box(p, own, 0, column), full);
  }

  // Sends the walk's tile, moves on, and returns the tile's first key.
  INLINE int send_keys(KeyWalk<TILE_KEYS>& walk, u32 use) const {
    const KeyTile tile = walk.tile();
    walk.advance(p, item());
    storage.k_channel().wait_until_free(use);
    if (elect_one())
      store_shared<u32>(storage.tile_note(use), tile.first_key | tile.edge * EDGE_TILE |
                                                    tile.mixed * MIXED_TILE | walk.done() * LAST_TILE);
    load_tile<QK_SIZE>(maps.k, storage.k(use), storage.k_channel().full(use), tile.first_key);
    if (walk.done()) ask_for_next_item();
    return tile.first_key;
  }

  // A tile that overhangs the keys lands on a private barrier, so that its overhang can be zeroed first.
  INLINE void send_values(int first_key) {
    const u32 tile = storage.v(tiles_sent), full = storage.v_channel().full(tiles_sent);
    const int begin = item().key_begin - first_key, end = item().key_end - first_key;
    const bool overhangs = __any_sync(ALL_LANES, p.ragged_keys & ((begin > 0) | (end < TILE_KEYS)));
    storage.v_channel().wait_until_free(tiles_sent);
    load_tile<V_SIZE>(maps.v, tile, overhangs ? storage.zeroing_barrier() : full, first_key);
    if (!overhangs) return;
    mbarrier_wait(storage.zeroing_barrier(), zeroed_tiles++ % 2);
    zero_overhang<TILE_KEYS, V_SIZE>(tile, begin, end);
    if (elect_one()) mbarrier_arrive(full);
  }

  // A paged tile comes in pieces that each lie within one page. Each lane looks up one piece.
  template <int COLUMNS>
  INLINE void load_tile(const TensorMap& map, u32 tile, u32 barrier, int first_key) const {
    const WorkItem own = item();
    const auto load_rows = [&](int first_row, int row, int batch) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
        tma_load(tile + column * TILE_KEYS * 2 + first_row * PANEL_ROW_BYTES, map,
                 {column, own.kv_head, row, batch}, barrier);
    };
    if (elect_one()) {
      mbarrier_arrive_expecting(barrier, TILE_KEYS * COLUMNS * 2);
      if (!is_paged()) load_rows(0, own.kv_offset + first_key, own.kv_batch);
    }
    if (!is_paged()) return;

    const int own_key = first_key + lane_index() * p.tma_key_rows;
    int row = 0, page = p.paging.pages;  // outside the tensor, where TMA reads zeros
    if (own_key < min(own.key_end, first_key + TILE_KEYS))
      page = p.paging.page_of(p.block_table, own.kv_batch, own_key, row);
#pragma unroll 1
    for (int piece = 0; piece * p.tma_key_rows < TILE_KEYS; ++piece) {
      const int piece_row = __shfl_sync(ALL_LANES, row, piece),
                piece_page = __shfl_sync(ALL_LANES, page, piece);
      if (elect_one()) load_rows(piece * p.tma_key_rows, piece_row, piece_page);
    }
  }
};
