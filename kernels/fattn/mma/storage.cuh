// The mma.sync kernel's tile shape, and its shared memory: the saved work item, the pipeline's slots for
// K and V, and then each group's Q and exchanged scores. A quantised cache has one slot, followed by its
// own ring.
#pragma once

#include "../common/swizzle.cuh"
#include "../common/variants.cuh"
#include "../common/work_item.cuh"
#if QUANTISED
#include "../quantised/ring.cuh"
#endif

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

// With two row blocks the sums leave few registers. The work item is then saved in shared memory, and the
// main loop reads it only for the few tiles that need it.
constexpr u32 SAVED_ITEM_BYTES = ROW_BLOCKS > 1 ? PANEL_ROW_BYTES : 0;

class SavedItem {
 public:
  INLINE SavedItem(const Problem& p, const WorkItem& item)
      : in_registers{item, p.k + p.k_strides.offset(item.kv_batch, item.kv_offset, item.kv_head),
                     p.v + p.v_strides.offset(item.kv_batch, item.kv_offset, item.kv_head)} {
    if (!SAVED_ITEM_BYTES) return;
    if (threadIdx.x == 0) store_shared(shared_base(), in_registers);
    __syncthreads();
  }

  INLINE WorkItem operator()() const {
    return SAVED_ITEM_BYTES ? load_shared<WorkItem>(shared_base()) : in_registers.item;
  }

  // The address of the sequence's first key in K or V, if the cache is not paged.
  INLINE const char* first_row(bool values) const {
    if (SAVED_ITEM_BYTES) return load_shared<const char*>(shared_base() + sizeof(WorkItem) + 8 * values);
    return values ? +in_registers.v : +in_registers.k;
  }

 private:
  struct {
    WorkItem item;
    const char *k, *v;
  } const in_registers;
  static_assert(sizeof(in_registers) <= PANEL_ROW_BYTES);
};

INLINE u32 slot_address(u32 offset) { return shared_base() + SAVED_ITEM_BYTES + offset; }
#if QUANTISED
INLINE u32 slots_bytes() { return SLOT_BYTES + quantised_ring_bytes(); }
#else
INLINE u32 slots_bytes() { return slots() * SLOT_BYTES; }
#endif
INLINE u32 group_address(int group) { return slot_address(slots_bytes()) + group * GROUP_BYTES; }
