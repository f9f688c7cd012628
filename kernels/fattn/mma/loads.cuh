// Copies of Q, K and V into shared memory.
#pragma once

#include "../common/key_walk.cuh"
#include "storage.cuh"

// Eight threads copy each row. `locate(row, address)` says whether a row may be read; the others, and
// the columns from `columns` on, become zeros.
template <int ROWS, int THREADS, class Locate>
INLINE void load_tile(u32 tile, int thread, int columns, i64 column_stride, Locate locate) {
  static_assert(ROWS % (THREADS / 8) == 0);
  const int first_row = thread / 8, chunk = thread % 8;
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

// The same for a tile of keys that are all there, one stride apart. `source` is this thread's first chunk.
template <int COLUMNS> INLINE void load_whole_tile(u32 tile, const char* source, i64 row_stride) {
  constexpr int ROWS_AT_ONCE = LOADERS / 8;
  static_assert(ROWS_AT_ONCE % 8 == 0);
  const u32 destination = tile + swizzled_offset<TILE_KEYS>(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
  for (int step = 0; step < TILE_KEYS; step += ROWS_AT_ONCE, source += ROWS_AT_ONCE * row_stride)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
      copy_async(swizzled_step<TILE_KEYS>(destination, step, column / 8), source + 2 * column, true);
}

// K and V tiles pass in turn through a ring of slots, and all but the one in use are in flight.
class TileRing {
 public:
  INLINE TileRing(const Problem& problem, const KeptWork& kept, const KeyWalk<TILE_KEYS>& walk)
      : p(problem),
        work(kept),
        ahead(walk),
        k_chunk(first_chunk(p.k, p.k_strides)),
        v_chunk(first_chunk(p.v, p.v_strides)) {
#pragma unroll 1
    for (int i = 0; i < slots() - 1; ++i) fill(i * SLOT_BYTES, !v_in_k() && i % 2);
    in_use = (slots() - 1) * SLOT_BYTES;
  }

  // Each waits for the oldest tile, refills the slot that the block has just left, and returns the tile.
  INLINE u32 next_keys() { return next(!v_in_k() && slots() % 2 == 0); }
  INLINE u32 next_values() { return next(slots() % 2); }

 private:
  const Problem& p;
  const KeptWork& work;
  KeyWalk<TILE_KEYS> ahead;
  const char *k_chunk, *v_chunk;
  u32 in_use;

  INLINE const char* first_chunk(const char* tensor, const Strides& strides) const {
    const Work own = work();
    return tensor + strides.offset(own.kv_batch, own.kv_offset + threadIdx.x / 8, own.kv_head) +
           threadIdx.x % 8 * 16;
  }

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
    if ((MIN_GROUPS == MAX_GROUPS || threadIdx.x < LOADERS) && !ahead.done()) {
      const KeyTile tile = ahead.tile();
      const bool whole =
          !is_paged() && !is_strided() && !tile.edge && (values ? p.v_size == V_SIZE : p.qk_size == QK_SIZE);
      const i64 first_key = u32(tile.first_key);
      if (!whole) load_with_checks(slot_address(slot), tile.first_key, values);
      else if (values)
        load_whole_tile<V_SIZE>(slot_address(slot), v_chunk + first_key * p.v_strides.row, p.v_strides.row);
      else
        load_whole_tile<QK_SIZE>(slot_address(slot), k_chunk + first_key * p.k_strides.row, p.k_strides.row);
      if (values || v_in_k()) ahead.advance(p, work());
    }
    copy_commit();  // even when empty, so that the count of pending groups stays the same
  }

  INLINE void load_with_checks(u32 tile, int first_key, bool values) const {
    const Strides k = p.k_strides, v = p.v_strides;
    const Strides strides{values ? v.batch : k.batch, values ? v.row : k.row, values ? v.head : k.head,
                          values ? v.column : k.column};
    const char* tensor = values ? +p.v : +p.k;
    const Work own = work();
    load_tile<TILE_KEYS, LOADERS>(tile, threadIdx.x, values ? +p.v_size : +p.qk_size, strides.column,
                                  [&](int row, const char*& address) {
                                    return key_address(p, own, tensor, strides, first_key + row, address);
                                  });
  }
};
