// Quantised K and V tiles pass in turn through a ring of slots, and all that are not in use are in flight.
// Each of WARPS warps copies its own run of a tile's rows, and waits only for those.
#pragma once

#include "../common/key_walk.cuh"
#include "rows.cuh"

// Rows in shared memory are an odd multiple of this apart.
constexpr int PITCH_STEP = 16;
constexpr int DECODE_K_PITCH_STEP = 32;  // there, half a warp reads 32 bytes from each of four rows of K

template <int WARPS, int K_PITCH_STEP = PITCH_STEP>
class QuantisedRing {
 public:
  static constexpr int WARP_ROWS = TILE_KEYS / WARPS;

  INLINE static u32 pitch(bool values) {
    return values && !v_in_k() ? RowShape(true).pitch(PITCH_STEP) : RowShape(false).pitch(K_PITCH_STEP);
  }

  INLINE static u32 slot_pitch() { return max(pitch(false), pitch(true)); }

  INLINE QuantisedRing(const Problem& problem, const KeyWalk<TILE_KEYS>& walk, u32 address)
      : p(problem), ahead(walk), base(address) {}

  INLINE void start(const WorkItem& item) {
#pragma unroll 1
    for (int i = 0; i < slots(); ++i) fill(item, !v_in_k() && i % 2, false);
  }

  // Of a row in the oldest tile. V's pitch may differ from K's, but a warp's rows start at the same place for
  // both, so that no warp writes where another still reads.
  INLINE u32 row_address(u32 row, bool values) const {
    return base + (slot * TILE_KEYS + row / WARP_ROWS * WARP_ROWS) * slot_pitch() +
           row % WARP_ROWS * pitch(values);
  }

  // `first` starts a warp's run.
  INLINE SharedRows<WARP_ROWS> rows_from(u32 first, bool values) const {
    return {row_address(first, values), pitch(values), WARP_ROWS * slot_pitch()};
  }

  // Waits for this warp's rows of the oldest tile.
  INLINE void wait(bool values) {
    if (slots() == 1) copy_wait<0>();
    else if (slots() == 2) copy_wait<1>();
    else if (slots() == 3) copy_wait<2>();
    else copy_wait<3>();
    __syncwarp();
    const RowShape shape(values);
    if (is_strided() || !shape.may_be_skewed()) return;
    if (lane_index() < WARP_ROWS && skewed >> slot & 1) remove_skew(shape, row_address(own_row(), values));
    __syncwarp();
  }

  // The oldest tile has been read, and its slot takes the next.
  INLINE void refill(const WorkItem& item, bool held_values) {
    fill(item, !v_in_k() && held_values != (slots() % 2), true);
  }

  // For a warp that copies nothing, in the place of `refill`.
  INLINE void pass() { slot = slot == slots() - 1 ? 0 : slot + 1; }

 private:
  const Problem& p;
  KeyWalk<TILE_KEYS> ahead;
  const u32 base;
  u32 slot = 0;
  u32 skewed = 0;    // a bit for each slot, about this lane's row
  KeyPlace place{};  // of this lane's row in the K tile that was loaded last, which serves the V tile too

  INLINE static u32 first_row() { return thread_from_here() / 32 * WARP_ROWS; }
  INLINE static u32 own_row() { return first_row() + thread_from_here() % WARP_ROWS; }

  INLINE void fill(const WorkItem& item, bool values, bool in_main_loop) {
    if (!ahead.done()) {
      const RowShape shape(values);
      const KeyTile tile = ahead.tile();
      const u32 destination = row_address(first_row(), values);
      const auto address = [&](KeyPlace at) {
        return values ? p.v + p.v_strides.offset(at.batch, at.row, item.kv_head)
                      : p.k + p.k_strides.offset(at.batch, at.row, item.kv_head);
      };
      if (in_main_loop && !is_paged() & !is_strided() & !shape.may_be_skewed() & !tile.edge) {
        const int row = item.kv_offset + tile.first_key + first_row() + thread_from_here() % 32 / 8;
        const EvenRows rows{address({item.kv_batch, row}), values ? +p.v_strides.row : +p.k_strides.row};
        copy_rows<WARP_ROWS, QK_SIZE <= 128 ? 8 : 1>(shape, destination, pitch(values), rows);
      } else {
        if (!values || !is_paged()) place = place_of_key(p, item, tile.first_key + own_row());
        const char* own = place.batch < 0 ? nullptr : address(place);
        skewed = skewed & ~(1 << slot) | (u32(reinterpret_cast<u64>(own)) / 2 & 1) << slot;
        const i64 stride = values ? +p.v_strides.column : +p.k_strides.column;
        if (is_strided()) gather_rows<WARP_ROWS>(shape, destination, pitch(values), own, stride);
        else
          copy_rows<WARP_ROWS, QK_SIZE <= 128 ? 2 : 1>(shape, destination, pitch(values), ScatteredRows{own});
      }
      if (values || v_in_k()) ahead.advance(p, item);
    }
    copy_commit();  // even when empty, so that the count of pending groups stays the same
    pass();
  }
};

INLINE u32 quantised_ring_bytes() { return slots() * TILE_KEYS * QuantisedRing<1>::slot_pitch(); }
