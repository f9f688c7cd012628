// 16-bit floats, and the approximate functions.
#include <cmath>

#include "internal.hpp"

namespace machine {
namespace {

float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 to_bits(float value) { return __builtin_bit_cast(u32, value); }

// To nearest, and to even on a tie.
u32 drop_bits(u32 bits, int count) { return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

struct Tables {
  float widened[2][1 << 16];

  Tables() {
    for (u32 bits = 0; bits < 1 << 16; ++bits) {
      const u32 magnitude = bits & 0x7FFF;
      const float size = magnitude >= 0x7C00 ? from_bits(0x7F800000 | magnitude << 13)
                                             : from_bits(magnitude << 13) * 0x1p112f;
      widened[false][bits] = bits >> 15 ? -size : size;
      widened[true][bits] = from_bits(bits << 16);
    }
  }
} const tables;

}  // namespace

const float* widening_table(bool bfloat) { return tables.widened[bfloat]; }
float widen(u16 bits, bool bfloat) { return tables.widened[bfloat][bits]; }

u16 narrow(float value, bool bfloat) {
  if (value != value) return 0x7FFF;
  if (bfloat) return drop_bits(to_bits(value), 16);
  const u32 sign = to_bits(value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (size >= 65520.0f) return sign | 0x7C00;
  if (size < 0x1p-14f) return sign | u32(std::nearbyint(size * 0x1p24f));
  return sign | drop_bits(to_bits(size) - (112u << 23), 13);
}

float exp2_approx(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }

// As coarse as the instruction is allowed to be: a relative error of up to 2^-11.
float tanh_approx(float x) { return x != x ? x : from_bits(drop_bits(to_bits(std::tanh(x)), 13) << 13); }

}  // namespace machine
