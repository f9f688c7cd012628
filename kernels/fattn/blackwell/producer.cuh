// The scheduler warp, which finds the block's jobs, and the producer warp, which loads them by TMA.
//
// Every lane waits on the barriers, and one acts. Electing that lane also gathers the warp, so that no lane
// can be so late to a wait that it misses its phase.
#pragma once

#include "storage.cuh"

class Scheduler {
 public:
  INLINE Scheduler(const Problem& problem, const TensorMaps& tensor_maps) : p(problem), maps(tensor_maps) {}

  INLINE void run(int work_items) {
    int index = first_item_index<BLOCKS>(p);
#pragma unroll 1
    for (; index < work_items; index = next_item_index<BLOCKS>(p, index)) {
      const WorkItem item = locate_dealt_item<TILE_KEYS>(p, index);
      if (broadcast(item.rows) <= 0) continue;
      offer({item, {keys_of_half(item, 0), keys_of_half(item, 1)}});
      // Q's buffers are busy until the last job's final scores, so Q waits in the L2 cache.
      if (jobs_offered > 0 && elect_one()) prefetch_queries(item);
      // An item is claimed as late as possible, so that the last ones go to the blocks that finish first.
      mbarrier_wait(storage.job_wanted(), jobs_offered++ % 2);
    }
    offer({});
  }

 private:
  const Problem& p;
  const TensorMaps& maps;
  Storage storage;
  u32 jobs_offered = 0;

  INLINE KeyRange keys_of_half(const WorkItem& item, int half) const {
    const int first_row = half * HALF_ROWS;
    const int first = item.position + row_of(p, item, first_row).query;
    const int last = item.position + row_of(p, item, first_row + HALF_ROWS - 1).query;
    const int end = first_row < item.rows ? min(item.key_end, last + p.window_right + 1) : -1;
    return KeyRange::covering(max(item.key_begin, first - p.window_left), end);
  }

  INLINE void offer(const Job& job) const {
    storage.job_channel().wait_until_free(jobs_offered);
    if (!elect_one()) return;
    const u32 place = storage.job(jobs_offered), full = storage.job_channel().full(jobs_offered);
    store_shared(place, job);
    mbarrier_arrive(full);
    if constexpr (BLOCKS == 2) {
      mbarrier_arrive_expecting({1, full}, sizeof(Job));
#pragma unroll
      for (u32 byte = 0; byte < sizeof(Job); byte += 16)
        store_async({1, place + byte}, load_shared<uint4>(place + byte), {1, full});
    }
  }

  INLINE void prefetch_queries(const WorkItem& item) const {
#pragma unroll 1
    for (int row = 0; row < item.rows; row += BLOCK_ROWS)
#pragma unroll
      for (int column = 0; column < HEAD_SIZE; column += PANEL_COLUMNS)
        tma_prefetch(maps.q, query_box(p, item, row, column));
  }
};

class Producer {
 public:
  INLINE Producer(const Problem& problem, const TensorMaps& tensor_maps) : p(problem), maps(tensor_maps) {}

  INLINE void run() {
    if (elect_one()) {
      prefetch_tensor_map(maps.k), prefetch_tensor_map(maps.q), prefetch_tensor_map(maps.v);
      if (p.tma_output) prefetch_tensor_map(maps.out);
    }
    storage.for_each_job([&](const Job& job) { feed(job); });
    // The last V is released last, and that arrival must find the block's memory still there.
    storage.v_channel().wait_until_free(tiles_sent + STAGES - 1);
  }

 private:
  const Problem& p;
  const TensorMaps& maps;
  Storage storage;
  u32 tiles_sent = 0, zeroed_tiles = 0, halves_sent[2] = {};

  // In the order in which the products need them. The first K goes ahead of Q, whose buffers are free later.
  INLINE void feed(const Job& job) {
    const KeyRange keys = job.all_keys();
    if (keys.is_empty()) ask_for_next_job();
    const int head = broadcast(job.item.kv_head), batch = broadcast(job.item.kv_batch);
    const int first_row = broadcast(job.item.kv_offset), first_key = broadcast(job.item.key_begin);
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += TILE_KEYS, ++tiles_sent) {
      send_keys({0, head, first_row + key + own_rank() * OWN_KEYS, batch});
      if (keys.ends_in_tile(key)) ask_for_next_job();
      if (key == keys.begin) send_queries(job, 0), send_queries(job, 1);
      send_values({own_rank() * OWN_COLUMNS, head, first_row + key, batch}, first_key - key, keys.end - key);
    }
  }

  INLINE void ask_for_next_job() const {
    if (own_rank() == LEADER && elect_one()) mbarrier_arrive(storage.job_wanted());
  }

  INLINE void send_queries(const Job& job, int half) {
    if (job.halves[half].for_warp().is_empty()) return;
    storage.q_channel(half).wait_until_free(halves_sent[half]++);
    load<BLOCK_ROWS, HEAD_SIZE, BLOCK_ROWS>(maps.q, query_box(p, job.item, first_own_row(half), 0),
                                            storage.q(half), at_leader(storage.q_channel(half).full(0)));
  }

  INLINE void send_keys(Box box) const {
    storage.k_channel().wait_until_free(tiles_sent);
    load<OWN_KEYS, HEAD_SIZE, OWN_KEYS>(maps.k, box, storage.k(tiles_sent),
                                        at_leader(storage.k_channel().full(tiles_sent)));
  }

  // A tile that overhangs the keys lands on a private barrier, so that its overhang can be zeroed first.
  INLINE void send_values(Box box, int begin, int end) {
    const ClusterAddress full = at_leader(storage.v_channel().full(tiles_sent));
    const ClusterAddress landed(own_rank(), storage.zeroing_barrier());
    const bool overhangs = __any_sync(ALL_LANES, p.ragged_keys & ((begin > 0) | (end < TILE_KEYS)));
    storage.v_channel().wait_until_free(tiles_sent);
    load<TILE_KEYS, OWN_COLUMNS, OWN_KEYS>(maps.v, box, storage.v(tiles_sent), overhangs ? landed : full);
    if (!overhangs) return;
    mbarrier_wait(storage.zeroing_barrier(), zeroed_tiles++ % 2);
    zero_overhang<TILE_KEYS, OWN_COLUMNS>(storage.v(tiles_sent), begin, end);
    if (elect_one()) mbarrier_arrive(full);
  }

  template <int ROWS, int COLUMNS, int BOX_ROWS>
  INLINE static void load(const TensorMap& map, Box first, u32 tile, ClusterAddress barrier) {
    if (!elect_one()) return;
    mbarrier_arrive_expecting(barrier, ROWS * COLUMNS * 2);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
#pragma unroll
      for (int row = 0; row < ROWS; row += BOX_ROWS)
        tma_load(tile + column_offset<ROWS>(column) + row * PANEL_ROW_BYTES, map,
                 {first.column + column, first.head, first.row + row, first.batch}, barrier);
  }
};
