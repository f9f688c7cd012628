// Feeds the mma.sync kernel from a quantised cache. The whole block expands each tile, once for all its
// rows of queries, into one slot of 16-bit values that K and V take turns in.
#pragma once

#include "../mma/storage.cuh"
#include "pairs.cuh"
#include "ring.cuh"

class ExpandingRing {
 public:
  INLINE ExpandingRing(const Problem& p, const SavedItem& saved, const KeyWalk<TILE_KEYS>& walk)
      : item(saved), ring(p, walk, slot_address(SLOT_BYTES)) {
    if (is_loader) ring.start(item());
    else copy_commit();  // its rows of Q
  }

  INLINE u32 next_keys() { return next(false); }
  INLINE u32 next_values() { return next(true); }

 private:
  const SavedItem& item;
  QuantisedRing<LOADERS / 32> ring;
  // The vote tells the assembler that a branch on this keeps the warp together.
  const bool is_loader = MIN_GROUPS == MAX_GROUPS || __any_sync(ALL_LANES, threadIdx.x < LOADERS);

  INLINE u32 next(bool values) {
    if (is_loader) ring.wait(values);
    else copy_wait<0>();
    __syncthreads();
    WITH_FORMAT(format_of(values), expand<FORMAT>(values));
    __syncthreads();
    if (is_loader) ring.refill(item(), values);
    else ring.pass();
    return slot_address(0);
  }

  // A warp takes eight rows of up to four blocks at a time. Columns past the head become zeros.
  template <Format FORMAT>
  INLINE void expand(bool values) {
    constexpr int ROW_GROUPS = TILE_KEYS / 8, BLOCKS = QK_SIZE < 128 ? 2 : 4, COLUMNS = BLOCKS * BLOCK_VALUES;
    const int size = RowShape(values).size, width = values ? V_SIZE : QK_SIZE;
    const u32 thread = thread_from_here(), part = thread % 32 / 8;
#pragma unroll 1
    for (u32 piece = thread / 32; piece < ROW_GROUPS * ((width + COLUMNS - 1) / COLUMNS);
         piece += blockDim.x / 32) {
      const u32 row = piece % ROW_GROUPS * 8 + thread % 8;
      const int first = width > COLUMNS ? piece / ROW_GROUPS * BLOCKS : 0;
      const AlongRow<FORMAT, BF16> source(ring.row_address(row, values) + first * block_bytes(FORMAT), part);
      const u32 destination = slot_address(0) + swizzled_offset<TILE_KEYS>(row, 4 * first + part);
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
        const int column = (first + block) * BLOCK_VALUES;
        if (width % COLUMNS && column >= width) break;
        const bool present = size == width || column < size;
        store_shared(swizzled_step<TILE_KEYS>(destination, 0, 4 * block),
                     present ? source.read(block) : uint4{});
      }
    }
  }
};
