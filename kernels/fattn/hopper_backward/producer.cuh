// The producer warp: finds the block's work items, and feeds their K, V, Q and d_out to the consumers by TMA.
//
// Every lane waits on the barriers, and one acts. Electing that lane also gathers the warp, so that no lane
// can be so late to a wait that it misses its phase.
#pragma once

#include "../backward/row_walk.cuh"
#include "storage.cuh"

class Producer {
 public:
  INLINE Producer(const Problem& problem, const Gradients& gradients, const TensorMaps& tensor_maps)
      : p(problem), g(gradients), maps(tensor_maps) {}

  // An item is claimed and located while the consumers finish the last one's tiles, and is loaded while they
  // store its results.
  INLINE void run() {
#pragma unroll 1
    for (int index = blockIdx.x; index < p.work_items; index = next_item_index(p, index))
#pragma unroll 1
      for (int turn = 0; may_have_item(p, g, turn) && locate(index, turn); ++turn) {
        storage.item_channel().wait_until_free(items_sent++);
        static_assert(ITEM_BYTES == 4 * 32);
        const u32 word = shared_base() + 4 * lane_index();
        store_shared(word, load_shared<u32>(word + ITEM_BYTES));
        __syncwarp();
        feed();
      }
    storage.item_channel().wait_until_free(items_sent);
    send_order(STOP);
  }

 private:
  using Walk = RowWalk<TILE_ROWS, TILE_KEYS>;
  const Problem& p;
  const Gradients& g;
  const TensorMaps& maps;
  Storage storage;
  u32 items_sent = 0, tiles_sent = 0, zeroed_tiles = 0;

  // Puts the item behind the saved one, and returns whether it has any keys. No other block reads those, so
  // they are brought into the L2 cache.
  INLINE bool locate(int index, int turn) const {
    KeyItem& next = *shared_pointer<KeyItem>(shared_base() + ITEM_BYTES);
    __syncwarp();
    if (elect_one()) {
      next = locate_key_item<TILE_KEYS>(p, g, index, turn);
      if (items_sent && next.row_begin < next.row_end) {
        prefetch_tile<QK_SIZE>(maps.k, key_box(next));
        prefetch_tile<V_SIZE>(maps.v, key_box(next));
      }
    }
    __syncwarp();
    return __any_sync(ALL_LANES, next.stored_keys > 0);
  }

  // The heads are the inner loop, so that the blocks of a sequence read the same rows at about the same time.
  INLINE void feed() {
    Walk walk(p);
    if (walk.done()) return send_order(WRITE_ZEROS);
    send_keys();
#pragma unroll 1
    for (bool last = false; !last;) {
      const int first_row = walk.first_row();
      const KeyTile tile = Walk::tile(first_row, walk.is_mixed());
      walk.advance(p);
      last = walk.done();
#pragma unroll 1
      for (int head = 0; head < p.group; ++head, ++tiles_sent)
        send_rows(first_row, head,
                  tile.edge * EDGE_TILE | tile.mixed * MIXED_TILE | (last & head + 1 == p.group) * LAST_TILE);
    }
  }

  INLINE void send_order(Order order) const {
    if (elect_one()) store_shared(storage.order(), order), mbarrier_arrive(storage.item_channel().full(0));
  }

  INLINE void send_keys() {
    const WorkItem& own = saved_item().sequence;
    const int first_key = saved_item().first_key;
    const int begin = own.key_begin - first_key, end = own.key_end - first_key;
    const bool overhangs = __any_sync(ALL_LANES, p.ragged_keys & ((begin > 0) | (end < TILE_KEYS)));
    const u32 full = storage.item_channel().full(0), barrier = overhangs ? storage.zeroing_barrier() : full;
    if (elect_one()) {
      const Box box = key_box(saved_item());
      store_shared(storage.order(), DIFFERENTIATE);
      mbarrier_arrive_expecting(barrier, K_BYTES + V_BYTES);
      load_tile<TILE_KEYS, QK_SIZE>(storage.k(), maps.k, box, barrier);
      load_tile<TILE_KEYS, V_SIZE>(storage.v(), maps.v, box, barrier);
    }
    if (overhangs) trim<TILE_KEYS, QK_SIZE + V_SIZE>(storage.k(), begin, end, full);  // V's panels follow K's
  }

  // Rows past the sequence's end are all zeros, so they add nothing to any gradient and need no masking.
  // `head` counts from the first of the group.
  INLINE void send_rows(int first_row, int head, u32 flags) {
    const KeyItem& item = saved_item();
    const u32 use = tiles_sent;
    const int rows = min(broadcast(item.sequence.rows - first_row), TILE_ROWS);
    const bool overhangs = p.cu_seqlens_q && rows < TILE_ROWS;
    const u32 terms_bytes = u32(rows + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_TERMS_BYTES;
    const auto box = [&] {
      const WorkItem& own = item.sequence;
      return Box{0, own.first_head + head, own.first_token + first_row, p.cu_seqlens_q ? 0 : own.batch};
    };

    storage.q_channel().wait_until_free(use);
    if (rows < TILE_ROWS) zero_terms(storage.terms(use), terms_bytes);
    if (elect_one()) {
      const u32 barrier = overhangs ? storage.zeroing_barrier() : storage.q_channel().full(use);
      const u64 block = head * g.row_blocks + u32(first_row) / BLOCK_ROWS;
      const Box first = box();
      const char* terms = item.row_terms + block * BLOCK_TERMS_BYTES;
      const char* maxima = item.row_maxima ? item.row_maxima + block * (BLOCK_ROWS * sizeof(float)) : nullptr;
      char* dq_sums = item.dq_sums + block * g.dq_block_bytes;
      storage.note(use) = {dq_sums, item.row_end - first_row, flags, first_row, first.head, maxima};
      mbarrier_arrive_expecting(barrier, Q_BYTES + terms_bytes);
      load_tile<TILE_ROWS, QK_SIZE>(storage.q(use), maps.q, first, barrier);
      bulk_load(storage.terms(use), terms, terms_bytes, barrier);
    }
    if (overhangs) trim<TILE_ROWS, QK_SIZE>(storage.q(use), 0, rows, storage.q_channel().full(use));

    storage.d_out_channel().wait_until_free(use);
    if (elect_one()) {
      const u32 barrier = overhangs ? storage.zeroing_barrier() : storage.d_out_channel().full(use);
      mbarrier_arrive_expecting(barrier, D_OUT_BYTES);
      load_tile<TILE_ROWS, V_SIZE>(storage.d_out(use), maps.out, box(), barrier);
    }
    if (overhangs) trim<TILE_ROWS, V_SIZE>(storage.d_out(use), 0, rows, storage.d_out_channel().full(use));
  }

  // TMA reads zeros past a tensor's end, but other rows past a sequence's. A tile that overhangs so lands on
  // a private barrier, and is handed on once those rows are zeros.
  template <int ROWS, int COLUMNS> INLINE void trim(u32 tile, int begin, int end, u32 full) {
    mbarrier_wait(storage.zeroing_barrier(), zeroed_tiles++ % 2);
    zero_overhang<ROWS, COLUMNS>(tile, begin, end);
    if (elect_one()) mbarrier_arrive(full);
  }

  static INLINE void zero_terms(u32 terms, u32 first_byte) {
#pragma unroll 1
    for (u32 byte = first_byte + 16 * lane_index(); byte < TERMS_BYTES; byte += 16 * 32)
      store_shared(terms + byte, uint4{});
    fence_async_proxy();
    __syncwarp();
  }

  static INLINE Box key_box(const KeyItem& item) {
    return {0, item.sequence.kv_head, item.sequence.kv_offset + item.first_key, item.sequence.kv_batch};
  }

  template <int COLUMNS> static INLINE void prefetch_tile(const TensorMap& map, Box box) {
#pragma unroll
    for (box.column = 0; box.column < COLUMNS; box.column += PANEL_COLUMNS) tma_prefetch(map, box);
  }

  template <int ROWS, int COLUMNS>
  static INLINE void load_tile(u32 tile, const TensorMap& map, Box box, u32 barrier) {
#pragma unroll
    for (box.column = 0; box.column < COLUMNS; box.column += PANEL_COLUMNS)
      tma_load(tile + column_offset<ROWS>(box.column), map, box, barrier);
  }
};
