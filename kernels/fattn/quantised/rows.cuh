// Copies rows of a quantised cache into shared memory, byte for byte.
//
// Rows such as q8_0's 136 bytes are not 16-byte aligned, so they move in the widest units that divide their
// length. Formats and head sizes are JIT-time constants, and so is all that follows from them here.
#pragma once

#include "../common/problem.cuh"
#include "../ptx/packed.cuh"
#include "formats.cuh"

// check/formats.py works out the same pitch.
struct RowShape {
  int format, size;

  INLINE explicit RowShape(bool values)
      : format(format_of(values)),
        size(values ? min(PTXWHEEL_CONSTANT(V_HEAD), V_SIZE) : min(PTXWHEEL_CONSTANT(K_HEAD), QK_SIZE)) {}

  INLINE int bytes() const { return u32(size * block_bytes(format)) / BLOCK_VALUES; }
  INLINE int blocks() const { return u32(size + BLOCK_VALUES - 1) / BLOCK_VALUES; }
  INLINE int whole_block_bytes() const { return blocks() * block_bytes(format); }

  // With an odd number of blocks, a row may start in the middle of a word.
  INLINE bool may_be_skewed() const { return bytes() & 2; }

  // An odd multiple of `step`, so that neighbouring rows start in different banks.
  INLINE u32 pitch(int step) const { return (u32(whole_block_bytes() + step - 1) / step | 1) * step; }
};

// Rows in shared memory. They are `pitch` apart within each run of RUN, and the runs `run_pitch`.
template <int RUN>
struct SharedRows {
  u32 first, pitch, run_pitch;

  INLINE u32 offset(u32 row) const { return row / RUN * run_pitch + row % RUN * pitch; }
};

// `read` is 0, BYTES, or 2 for the end of a row that fills half of its last word.
template <int BYTES>
INLINE void copy_unit(bool wanted, u32 destination, const char* source, int read) {
#if __CUDA_ARCH__ >= 800
  cp_async_if<BYTES>(wanted, destination, source, read);
#else
  if (!wanted) return;
  if constexpr (BYTES == 16) store_shared(destination, read ? load_global<uint4>(source) : uint4{});
  else if constexpr (BYTES == 8) store_shared(destination, read ? load_global<uint2>(source) : uint2{});
  else store_shared(destination, read == 4 ? load_global<u32>(source) : read ? load_global<u16>(source) : 0u);
#endif
}

// Where a warp's rows are. Lane i has the address of row i, or null for a row that becomes zeros.
struct ScatteredRows {
  const char* own;

  INLINE bool locate(int step, const char*& row) const {
    row = shuffle_address(own, step + thread_from_here() % 32 / 8);
    return row != nullptr;
  }
};

// Rows that are all there, one stride apart. `next` starts at row lane / 8.
struct EvenRows {
  const char* next;
  i64 stride;

  INLINE bool locate(int, const char*& row) {
    row = next, next += 4 * stride;
    return true;
  }
};

// Eight lanes copy each row, a run of eight units at a time. A skewed row is copied from the word in which it
// starts.
template <int ROWS, int UNIT, int UNROLL, class Rows>
INLINE void copy_rows_by(RowShape shape, u32 first, u32 pitch, Rows rows) {
  constexpr int RUN = 8 * UNIT, MOST_BYTES = QK_SIZE / BLOCK_VALUES * block_bytes(UNIT == 16 ? PLAIN : Q8_0);
  const u32 lane = thread_from_here() % 32, lane_offset = lane % 8 * UNIT;
  const int whole_runs = u32(shape.bytes()) / RUN, rest = whole_runs * RUN;
  u32 destination = first + lane / 8 * pitch + lane_offset;
#pragma unroll UNROLL
  for (int step = 0; step < ROWS; step += 4, destination += 4 * pitch) {
    const char* row;
    const bool readable = rows.locate(step, row), skews = UNIT == 4 && shape.may_be_skewed();
    const int skew = skews ? reinterpret_cast<u64>(row) & 2 : 0;
    const char* source = row - skew + lane_offset;
#pragma unroll
    for (int run = 0; run < MOST_BYTES / RUN; ++run)
      copy_unit<UNIT>(run < whole_runs, destination + run * RUN, source + run * RUN, readable ? UNIT : 0);
    const int left = shape.bytes() + skew - rest - int(lane_offset);
    const bool pads = shape.bytes() != shape.whole_block_bytes();
    const int read = skews ? min(left, UNIT) : !pads || left > 0 ? UNIT : 0;
    if (rest != shape.whole_block_bytes())
      copy_unit<UNIT>(rest + lane_offset < shape.whole_block_bytes(), destination + rest, source + rest,
                      readable ? read : 0);
  }
}

// A warp copies ROWS rows to `first` and on. The rest of a row's last block becomes zeros.
template <int ROWS, int UNROLL, class Rows>
INLINE void copy_rows(RowShape shape, u32 first, u32 pitch, Rows rows) {
  static_assert(ROWS % 4 == 0 && ROWS <= 32);
  if (shape.bytes() % 16 == 0) copy_rows_by<ROWS, 16, UNROLL>(shape, first, pitch, rows);
  else if (shape.bytes() % 8 == 0) copy_rows_by<ROWS, 8, UNROLL>(shape, first, pitch, rows);
  else copy_rows_by<ROWS, 4, UNROLL>(shape, first, pitch, rows);
}

// The same for rows at any address and stride. Lane i gives row i's address as `own`.
template <int ROWS>
INLINE void gather_rows(RowShape shape, u32 first, u32 pitch, const char* own, i64 stride) {
#pragma unroll 1
  for (int row = 0; row < ROWS; ++row) {
    const char* source = shuffle_address(own, row);
#pragma unroll 1
    for (int byte = lane_index(); byte < shape.whole_block_bytes(); byte += 32) {
      const i64 offset = shape.format == PLAIN ? byte / 2 * stride + byte % 2 : byte * stride;
      const u8 value = source && byte < shape.bytes() ? load_global<u8>(source + offset) : 0;
      store_shared(first + row * pitch + byte, value);
    }
  }
}

// Moves a row that has landed two bytes late to its place.
INLINE void remove_skew(RowShape shape, u32 row) {
  uint4 chunk = load_shared<uint4>(row);
#pragma unroll 1
  for (int offset = 0; offset < shape.bytes(); offset += 16) {
    const uint4 next = offset + 16 < shape.bytes() + 2 ? load_shared<uint4>(row + offset + 16) : uint4{};
    store_shared(row + offset,
                 uint4{permute_bytes(chunk.x, chunk.y, 0x5432), permute_bytes(chunk.y, chunk.z, 0x5432),
                       permute_bytes(chunk.z, chunk.w, 0x5432), permute_bytes(chunk.w, next.x, 0x5432)});
    chunk = next;
  }
}
