// Turns a quantised row in shared memory into pairs of 16-bit floats, as tensor cores take them.
// Each value is rounded once. No integer conversion is used, because those run at a quarter of the rate.
#pragma once

#include "../ptx/packed.cuh"
#include "formats.cuh"

// Runs a statement in which a JIT-time format is the C++ constant FORMAT.
#define IF_FORMAT(format, NAME, ...) \
  if (constexpr Format FORMAT = NAME; (format) == FORMAT) __VA_ARGS__
#define WITH_FORMAT(format, ...)                                                       \
  IF_FORMAT(format, Q8_0, __VA_ARGS__);                                                \
  else IF_FORMAT(format, Q4_0, __VA_ARGS__); else IF_FORMAT(format, FP8, __VA_ARGS__); \
  else IF_FORMAT(PLAIN, PLAIN, __VA_ARGS__)

// Where q4_0 becomes fp16 for a bf16 query, it is divided by this, so that no scale can make it overflow.
constexpr float Q4_0_HEADROOM = BF16 ? 8.0f : 1.0f;

// Holds the scales of a pair's first and second value.
template <Format FORMAT, bool BFLOAT>
class Dequantiser {
 public:
  INLINE Dequantiser(u32 first_block, u32 second_block) {
    if constexpr (FORMAT == Q8_0 || FORMAT == Q4_0)
      first = load_shared<u16>(first_block), second = load_shared<u16>(second_block);
  }

  // The word's four bytes are two pairs. For q4_0, the low half of each byte counts.
  INLINE uint2 apply(u32 word) const {
    if constexpr (FORMAT == FP8) return {e4m3_pair<BFLOAT, 0>(word), e4m3_pair<BFLOAT, 1>(word)};
    word = FORMAT == Q8_0 ? word ^ 0x80808080 : word & 0x0F0F0F0F;
    return {unsigned_pair(word, 0), unsigned_pair(word, 1)};
  }

 private:
  static constexpr u32 ZERO = FORMAT == Q8_0 ? 128 : 8;  // the unsigned byte that stands for 0
  u16 first = 0, second = 0;

  // A byte is put into the fraction of a power of two that is so large that it counts in units.
  INLINE u32 unsigned_pair(u32 word, int which) const {
    if constexpr (BFLOAT) {
      const auto widen = [&](int byte, u16 scale_bits) {
        const float scale = f16_to_float(scale_bits);
        const float shifted = __uint_as_float(permute_bytes(word, 0x47000000, 0x7404 | byte << 4));
        return fmaf(shifted, scale, -float(32768 + ZERO) * scale);  // the second product is exact
      };
      return pack_bf16(widen(2 * which, first), widen(2 * which + 1, second));
    } else {
      constexpr u32 POWER =
          FORMAT == Q4_0 && Q4_0_HEADROOM > 1 ? 0x58 : 0x64;  // the high byte of 128 or 1024
      constexpr u32 ONES = 0x3C003C00, OFFSETS = (0x8000 | POWER << 8 | ZERO) * 0x10001;
      const u32 integers =
          fma_pair<false>(permute_bytes(word, POWER, which ? 0x4342 : 0x4140), ONES, OFFSETS);
      return fma_pair<false>(integers, first | u32(second) << 16, MINUS_ZEROS);
    }
  }
};

// Values 8 x `part` to 8 x `part` + 7 of each block of a row, for `part` from 0 to 3. `row` is a multiple
// of 8.
template <Format FORMAT, bool BFLOAT>
class AlongRow {
 public:
  // Past `from_here`, each address is one of these two and a constant.
  INLINE AlongRow(u32 row, u32 part)
      : blocks(from_here(row)),
        own(from_here(row + (FORMAT == PLAIN ? 16 * part : 8 * (FORMAT == Q4_0 ? part % 2 : part)))),
        shift(FORMAT == Q4_0 ? part / 2 * 4 : 0) {}

  // `block` is a constant, so that the compiler knows where the block starts within eight bytes.
  INLINE uint4 read(int block) const {
    const u32 start = block * block_bytes(FORMAT);
    if constexpr (FORMAT == PLAIN) return load_shared<uint4>(own + start);
    const u32 offset = start + (FORMAT == FP8 ? 0 : BLOCK_SCALE_BYTES), skew = offset % 8;
    const uint2 near = load_shared_pair(own + offset - skew);
    const uint2 far = skew ? load_shared_pair(own + offset - skew + 8) : uint2{};
    const u32 words[4] = {near.x, near.y, far.x, far.y};
    const Dequantiser<FORMAT, BFLOAT> dequantiser(blocks + start, blocks + start);
    uint2 pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32* from = words + skew / 4 + i;
      pairs[i] = dequantiser.apply((skew % 4 ? permute_bytes(from[0], from[1], 0x5432) : from[0]) >> shift);
    }
    return {pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y};
  }

 private:
  const u32 blocks, own, shift;
};

// Pairs of the same column in two rows, for each block's columns 2 x `unit`, the next, and those 16 later.
template <Format FORMAT, bool BFLOAT>
class AcrossRows {
 public:
  // `own` is the first row's address plus `unit_offset`.
  INLINE AcrossRows(u32 row, u32 own, u32 pitch)
      : blocks{u32(from_here(row)), u32(from_here(row + pitch))},
        units{u32(from_here(own)), u32(from_here(own + pitch))} {}

  INLINE static u32 unit_offset(u32 unit) { return unit * (FORMAT == PLAIN ? 4 : 2); }

  INLINE uint4 read(int block) const {
    const u32 start = block * block_bytes(FORMAT);
    const Dequantiser<FORMAT, BFLOAT> dequantiser(blocks[0] + start, blocks[1] + start);
    uint2 pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (FORMAT == PLAIN) {
        const u32 first = load_shared<u32>(units[0] + start + 32 * i);
        const u32 second = load_shared<u32>(units[1] + start + 32 * i);
        pairs[i] = {permute_bytes(first, second, 0x5410), permute_bytes(first, second, 0x7632)};
      } else {
        const u32 offset = start + (FORMAT == FP8 ? 0 : BLOCK_SCALE_BYTES) + (FORMAT == Q4_0 ? 0 : 16 * i);
        const u32 word =
            permute_bytes(load_shared<u16>(units[0] + offset), load_shared<u16>(units[1] + offset), 0x5140);
        pairs[i] = dequantiser.apply(FORMAT == Q4_0 ? word >> 4 * i : word);
      }
    }
    return {pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y};
  }

 private:
  const u32 blocks[2], units[2];
};
