// The mma.sync kernel's tile shape, and its shared memory: the stash, the slots, then each group's own.
#pragma once

#include "../common/swizzle.cuh"
#include "../common/work.cuh"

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

INLINE int slots() { return PTXWHEEL_CONSTANT(SLOTS); }
INLINE bool v_in_k() { return PTXWHEEL_CONSTANT(V_IN_K); }  // V is K's first columns, and is not loaded again

// With two row blocks the sums leave few registers. The work then waits in shared memory, and the main
// loop reads it only for the odd tile that needs it.
constexpr u32 STASH_BYTES = ROW_BLOCKS > 1 ? PANEL_ROW_BYTES : 0;
static_assert(sizeof(Work) <= PANEL_ROW_BYTES);

class KeptWork {
 public:
  INLINE explicit KeptWork(const Work& work) : in_registers(work) {
    if (!STASH_BYTES) return;
    if (threadIdx.x == 0) store_shared(shared_base(), work);
    __syncthreads();
  }

  INLINE Work operator()() const { return STASH_BYTES ? load_shared<Work>(shared_base()) : in_registers; }

 private:
  const Work in_registers;
};

INLINE u32 slot_address(u32 offset) { return shared_base() + STASH_BYTES + offset; }
INLINE u32 group_address(int group) { return slot_address(slots() * SLOT_BYTES) + group * GROUP_BYTES; }
