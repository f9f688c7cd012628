// The descriptors by which wgmma names its operands in shared memory.
#pragma once

#include "../ptx/hopper.cuh"
#include "swizzle.cuh"

// Names swizzled panels. `panel_bytes` matters only to an operand that is read across panels.
INLINE u64 matrix_descriptor(u32 address, u32 panel_bytes) {
  constexpr u32 EIGHT_ROWS = 8 * PANEL_ROW_BYTES / 16, SWIZZLE_128_BYTES = 1u << 30;
  return u64(EIGHT_ROWS | SWIZZLE_128_BYTES) << 32 | (address % (1 << 18) / 16 | panel_bytes / 16 << 16);
}

// Only the low word moves, so no step needs a 64-bit addition.
INLINE u64 advance_descriptor(u64 descriptor, u32 bytes) {
  return join_words(u32(descriptor) + bytes / 16, u32(descriptor >> 32));
}
