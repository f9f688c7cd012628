// Reads a quantised cache from global memory as fp32, for the kernel on CUDA cores.
#pragma once

#include "formats.cuh"

// An e4m3's bits, moved to fp16's places, are 2^-8 of its value.
INLINE float e4m3_to_float(u32 byte) {
  const u32 magnitude = byte & 0x7F;
  return f16_to_float(u16(magnitude == 0x7F ? 0x7FFF : (byte & 0x80) << 8 | magnitude << 7)) * 256.0f;
}

// `stride` is between a row's bytes. A row that is not `strided` starts at an even address.
INLINE u32 load_two_bytes(const char* row, int offset, i64 stride, bool strided) {
  if (!strided) return load_global<u16>(row + offset);
  return load_global<u8>(row + offset * stride) | u32(load_global<u8>(row + (offset + 1) * stride)) << 8;
}

// The eight values from `column` on. The eight lanes that read a row's 64 columns call this together, and
// so does the rest of their warp. A null row gives zeros.
INLINE void load_eight_floats(int format, const char* row, int column, i64 stride, bool strided,
                              float (&values)[8]) {
  const int in_block = column % BLOCK_VALUES, block = column / BLOCK_VALUES * block_bytes(format);
  float scale = 0.0f;
  if (format != FP8) {
    const u32 bits = row && in_block == 0 ? load_two_bytes(row, block, stride, strided) : 0;
    scale = f16_to_float(u16(__shfl_sync(ALL_LANES, bits, 0, 4)));
  }
  if (format == Q4_0) {
    // Each of a block's four lanes reads four bytes, and they then trade.
    const int offset = block + BLOCK_SCALE_BYTES + in_block / 2;
    const u32 own = row ? load_two_bytes(row, offset, stride, strided) |
                              load_two_bytes(row, offset + 2, stride, strided) << 16
                        : 0;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const u32 word = __shfl_sync(ALL_LANES, own, (in_block + i) % 16 / 4, 4) >> in_block / 16 * 4;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = float(int(word >> 8 * j & 15) - 8) * scale;
    }
    return;
  }
  const int offset = block + (format == Q8_0 ? BLOCK_SCALE_BYTES : 0) + in_block;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const u32 pair = row ? load_two_bytes(row, offset + i, stride, strided) : 0;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const u32 byte = pair >> 8 * j & 0xFF;
      values[i + j] = format == FP8 ? e4m3_to_float(byte) : float((signed char)byte) * scale;
    }
  }
}
