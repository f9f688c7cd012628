// The scheduler warp: claims and locates the block's next work item while the producer finishes the last.
#pragma once

#include "storage.cuh"

class Scheduler {
 public:
  INLINE Scheduler(const Problem& problem, const TensorMaps& tensor_maps) : p(problem), maps(tensor_maps) {}

  INLINE void run() {
    if (elect_one()) {
      prefetch_tensor_map(maps.k), prefetch_tensor_map(maps.q), prefetch_tensor_map(maps.v);
      if (STAGED_OUTPUT && p.tma_output) prefetch_tensor_map(maps.out);
    }
#pragma unroll 1
    for (int index = first_item_index(p); index < p.work_items; index = next_item_index(p, index)) {
      WorkItem item = locate_dealt_item<TILE_KEYS>(p, index);
      if (broadcast(item.rows) <= 0) continue;
      if (is_paged() && __any_sync(ALL_LANES, lacks_page(p, item, lane_index(), 32))) item.invalidate();
      if (elect_one()) offer(item), prefetch_queries(item);
      // An item is claimed as late as possible, so that the last ones go to the blocks that finish first.
      storage.item_channel().wait_until_free(++items_offered);
    }
    if (elect_one()) offer({});  // an item with no rows ends the block
  }

 private:
  const Problem& p;
  const TensorMaps& maps;
  Storage storage;
  u32 items_offered = 0;

  INLINE void offer(const WorkItem& item) const {
    store_shared(storage.item(items_offered), item);
    mbarrier_arrive(storage.item_channel().full(0));
  }

  // Q's one buffer is busy until the last item's final scores, so Q waits in the L2 cache.
  INLINE void prefetch_queries(const WorkItem& item) const {
    if (items_offered == 0) return;
#pragma unroll
    for (int column = 0; column < QK_SIZE; column += PANEL_COLUMNS)
      tma_prefetch(maps.q, query_box(p, item, 0, column));
  }
};
