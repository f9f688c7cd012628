// Copies of Q, K and V into shared memory.
#pragma once

#include "../common/key_walk.cuh"
#include "storage.cuh"

// Eight threads copy each row. `locate(row, address)` says whether a row may be read; the others, and
// the columns from `columns` on, become zeros.
template <int ROWS, int THREADS, class Locate>
INLINE void load_tile(u32 tile, u32 thread, int columns, i64 column_stride, Locate locate) {
  static_assert(ROWS % (THREADS / 8) == 0);
  const int first_row = thread % THREADS / 8, chunk = thread % 8;
  const char* source;
  if (is_strided()) {
#pragma unroll 1
    for (int row = first_row; row < ROWS; row += THREADS / 8) {
      const bool readable = locate(row, source);
#pragma unroll 1
      for (int column = chunk * 8; column < QK_SIZE; column += PANEL_COLUMNS)
        store_shared(tile + swizzled_offset<ROWS>(row, column / 8),
                     readable && column < columns
                         ? gather_chunk(source + column * column_stride, column_stride)
                         : uint4{});
    }
    return;
  }
#pragma unroll
  for (int step = 0; step < ROWS; step += THREADS / 8) {
    const bool readable = locate(first_row + step, source);
    const u32 destination = tile + swizzled_offset<ROWS>(first_row + step % 8, chunk);
#pragma unroll
    for (int column = 0; column < QK_SIZE; column += PANEL_COLUMNS)
      copy_async(swizzled_step<ROWS>(destination, step / 8 * 8, column / 8), source + 16 * chunk + 2 * column,
                 readable && chunk * 8 + column < columns);
  }
}

// A thread's chunk of one key in each panel, at offsets that the instruction holds.
template <int PANELS, int PANEL = 0> INLINE void copy_panels(u32 destination, const char* source) {
  copy_async<PANEL * TILE_KEYS * PANEL_ROW_BYTES, PANEL * PANEL_ROW_BYTES>(destination, source, true);
  if constexpr (PANEL + 1 < PANELS) copy_panels<PANELS, PANEL + 1>(destination, source);
}

// As `load_tile`, for a tile of keys that are all there, one stride apart.
template <int COLUMNS>
INLINE void load_whole_tile(u32 tile, const char* first_row, int first_key, i64 row_stride) {
  const char* source = first_row + (first_key + threadIdx.x / 8) * row_stride + threadIdx.x % 8 * 16;
  constexpr int ROWS_AT_ONCE = LOADERS / 8;
  static_assert(ROWS_AT_ONCE % 8 == 0);
  const u32 destination = tile + swizzled_offset<TILE_KEYS>(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
  for (int step = 0; step < TILE_KEYS; step += ROWS_AT_ONCE, source += ROWS_AT_ONCE * row_stride)
    copy_panels<COLUMNS / PANEL_COLUMNS>(destination + step * PANEL_ROW_BYTES, source);
}

// K and V tiles pass in turn through a ring of slots, and all but the one in use are in flight.
class TileRing {
 public:
  INLINE TileRing(const Problem& problem, const SavedItem& saved, const KeyWalk<TILE_KEYS>& walk)
      : p(problem), item(saved), ahead(walk) {
#pragma unroll 1
    for (int i = 0; i < slots() - 1; ++i) fill(i * SLOT_BYTES, !v_in_k() && i % 2);
    in_use = (slots() - 1) * SLOT_BYTES;
  }

  // These wait for the oldest tile, refill the slot that the block has just left, and return the tile.
  INLINE u32 next_keys() { return next(!v_in_k() && slots() % 2 == 0); }
  INLINE u32 next_values() { return next(slots() % 2); }

 private:
  const Problem& p;
  const SavedItem& item;
  KeyWalk<TILE_KEYS> ahead;
  // The vote tells the assembler that a branch on this keeps the warp together.
  const bool is_loader = MIN_GROUPS == MAX_GROUPS || __any_sync(ALL_LANES, threadIdx.x < LOADERS);
  u32 in_use;
  KeyPlace place{};  // of this lane's row in the K tile that was loaded last, which serves the V tile too

  INLINE u32 next(bool refill_with_values) {
    if (slots() == 2) copy_wait<0>();
    else if (slots() == 3) copy_wait<1>();
    else copy_wait<2>();
    __syncthreads();
    fill(in_use, refill_with_values);
    in_use = in_use == (slots() - 1) * SLOT_BYTES ? 0 : in_use + SLOT_BYTES;
    return slot_address(in_use);
  }

  INLINE void fill(u32 slot, bool values) {
    if (is_loader && !ahead.done()) {
      const KeyTile tile = ahead.tile();
      const bool whole =
          !is_paged() & !is_strided() & !tile.edge & (values ? p.v_size == V_SIZE : p.qk_size == QK_SIZE);
      if (!whole) load_with_checks(slot_address(slot), tile.first_key, values);
      else if (values)
        load_whole_tile<V_SIZE>(slot_address(slot), item.first_row(true), tile.first_key, p.v_strides.row);
      else
        load_whole_tile<QK_SIZE>(slot_address(slot), item.first_row(false), tile.first_key, p.k_strides.row);
      if (values || v_in_k()) ahead.advance(p, item());
    }
    copy_commit();  // even when empty, so that the count of pending groups stays the same
  }

  // In a paged cache, each lane looks up one of the rows that its warp copies, and hands on the address.
  // Other tiles do without, because a linker makes slower code of a loop that has shuffles in its branches.
  INLINE void load_with_checks(u32 tile, int first_key, bool values) {
    constexpr int ROWS_AT_ONCE = LOADERS / 8;
    static_assert(TILE_KEYS <= LOADERS);
    const Strides k = p.k_strides, v = p.v_strides;
    const Strides strides{values ? v.batch : k.batch, values ? v.row : k.row, values ? v.head : k.head,
                          values ? v.column : k.column};
    const char* tensor = values ? +p.v : +p.k;
    const WorkItem own = item();
    const u32 thread = thread_from_here();
    const int own_row = thread % 32 / 4 * ROWS_AT_ONCE + thread / 32 * 4 + thread % 4;
    if (is_paged() && !values) place = place_of_key(p, own, first_key + own_row);
    const char* own_address = key_address(tensor, strides, place, own.kv_head);
    const auto locate = [&](u32 row, const char*& address) {
      address = is_paged() ? shuffle_address(own_address, row / ROWS_AT_ONCE * 4 + row % 4)
                           : key_address(tensor, strides, place_of_key(p, own, first_key + row), own.kv_head);
      return address != nullptr;
    };
    load_tile<TILE_KEYS, LOADERS>(tile, thread, values ? +p.v_size : +p.qk_size, strides.column, locate);
  }
};
