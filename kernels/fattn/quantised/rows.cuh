// Copies rows of a quantised cache into shared memory, byte for byte.
//
// Rows such as q8_0's 136 bytes are not 16-byte aligned, so they move in the widest units that divide their
// length. Formats and head sizes are JIT-time constants, and so is all that follows from them here.
#pragma once

#include "../ptx/packed.cuh"
#include "../common/problem.cuh"
#include "formats.cuh"

// check/formats.py works out the same pitch.
struct RowShape {
  int format, size;

  INLINE explicit RowShape(bool values)
      : format(format_of(values)),
        size(values ? min(PTXWHEEL_CONSTANT(V_HEAD), V_SIZE) : min(PTXWHEEL_CONSTANT(K_HEAD), QK_SIZE)) {}

  INLINE int bytes() const { return size * block_bytes(format) / BLOCK_VALUES; }
  INLINE int whole_block_bytes() const { return (size + BLOCK_VALUES - 1) / BLOCK_VALUES * block_bytes(format); }

  // With an odd number of blocks, a row may start in the middle of a word.
  INLINE bool may_be_skewed() const { return bytes() % 4; }

  // An odd multiple of `step`, so that neighbouring rows start in different banks.
  INLINE u32 pitch(int step) const { return ((whole_block_bytes() + step - 1) / step | 1) * step; }
};

// `read` is 0, BYTES, or 2 for the end of a row that fills half of its last word.
template <int BYTES> INLINE void copy_unit(u32 destination, const char* source, int read) {
#if __CUDA_ARCH__ >= 800
  cp_async_part<BYTES>(destination, source, read);
#else
  if constexpr (BYTES == 16) store_shared(destination, read ? load_global<uint4>(source) : uint4{});
  else if constexpr (BYTES == 8) store_shared(destination, read ? load_global<uint2>(source) : uint2{});
  else store_shared(destination, read == 4 ? load_global<u32>(source) : read ? load_global<u16>(source) : 0u);
#endif
}

// Eight lanes copy each row. A skewed row is copied from the word in which it starts.
template <int ROWS, int UNIT> INLINE void copy_rows_by(RowShape shape, u32 first, u32 pitch, const char* own) {
  constexpr int MOST_BYTES = QK_SIZE / BLOCK_VALUES * block_bytes(UNIT == 16 ? PLAIN : Q8_0);
  const int lane = thread_from_here() % 32, lane_offset = lane % 8 * UNIT;
#pragma unroll(QK_SIZE <= 128 ? 4 : 2)
  for (int step = 0; step < ROWS; step += 4) {
    const int row = step + lane / 8;
    const char* source = shuffle_address(own, row);
    const int skew = UNIT == 4 && shape.may_be_skewed() ? reinterpret_cast<u64>(source) & 2 : 0;
#pragma unroll
    for (int offset = 0; offset < MOST_BYTES; offset += 8 * UNIT) {
      if (offset >= shape.whole_block_bytes()) break;
      const int left = shape.bytes() + skew - offset - lane_offset;
      const bool all_read = offset + 8 * UNIT <= shape.bytes();
      const int read = all_read ? UNIT : shape.may_be_skewed() ? min(left, UNIT) : left > 0 ? UNIT : 0;
      if (offset + 8 * UNIT <= shape.whole_block_bytes() || offset + lane_offset < shape.whole_block_bytes())
        copy_unit<UNIT>(first + row * pitch + lane_offset + offset, source - skew + lane_offset + offset,
                        source ? read : 0);
    }
  }
}

// For rows at any address and stride.
template <int ROWS> INLINE void gather_rows(RowShape shape, u32 first, u32 pitch, const char* own, i64 stride) {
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

// A warp copies ROWS rows, and lane i gives row i's address as `own`. A null row becomes zeros, as does the
// rest of a row's last block.
template <int ROWS> INLINE void copy_rows(RowShape shape, u32 first, u32 pitch, const char* own, i64 stride) {
  static_assert(ROWS % 4 == 0 && ROWS <= 32);
  if (is_strided()) gather_rows<ROWS>(shape, first, pitch, own, stride);
  else if (shape.bytes() % 16 == 0) copy_rows_by<ROWS, 16>(shape, first, pitch, own);
  else if (shape.bytes() % 8 == 0) copy_rows_by<ROWS, 8>(shape, first, pitch, own);
  else copy_rows_by<ROWS, 4>(shape, first, pitch, own);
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
