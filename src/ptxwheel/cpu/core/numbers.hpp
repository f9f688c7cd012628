// Conversions between floating-point formats. A NaN becomes the format's canonical one, as on a GPU.
#pragma once

#include "module/module.hpp"

// The next three are free of branches, so that loops over lanes become vector code.
inline float half_to_float(u32 half) {
  const u32 magnitude = (half & 0x7FFF) << 13, exponent = magnitude >> 23;
  const u32 normal = magnitude + (exponent == 31 ? 224u << 23 : 112u << 23);
  const u32 subnormal = bits_as<u32>(bits_as<float>(magnitude + (113u << 23)) - 0x1p-14f);
  return bits_as<float>((exponent ? normal : subnormal) | (half & 0x8000) << 16);
}

inline u32 float_to_half(float value) {
  const u32 bits = bits_as<u32>(value), magnitude = bits & 0x7FFFFFFF;
  // Adding a half lets the host round a subnormal's last place.
  const u32 subnormal = bits_as<u32>(bits_as<float>(magnitude) + 0.5f) - bits_as<u32>(0.5f);
  const u32 normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const u32 finite = magnitude < 113u << 23 ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return magnitude > 0x7F800000 ? 0x7FFF : finite | (bits >> 16 & 0x8000);
}

inline u32 float_to_bfloat(float value) {
  const u32 bits = bits_as<u32>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float bfloat_to_float(u32 bits) { return bits_as<float>(bits << 16); }
inline float canonical(float value) { return value != value ? bits_as<float>(0x7FFFFFFFu) : value; }

// C's own macros give any int for true.
inline bool has_sign(double value) { return __builtin_signbit(value); }
inline bool is_infinite(double value) { return __builtin_isinf(value); }
inline bool is_finite(double value) { return __builtin_isfinite(value); }

double widen(u64 bits, Kind kind);
// With `finite`, what is too large becomes the largest value and not infinity.
u64 narrow(double value, Kind kind, Rounding rounding = Rounding::NEAREST, bool finite = false);
// A subnormal becomes a zero of its sign.
u64 flushed(u64 bits, Kind kind);
// a + b with an inexact result rounded to odd, which makes a second rounding to a narrow format exact.
double sum_to_odd(double a, double b, Rounding rounding);
// Applies the instruction's .relu, .sat, rounding, .satfinite and .ftz.
u64 finish_float(const Instruction& instruction, double value);

// The host's rounding mode, for as long as this lives. Only volatile operands keep arithmetic inside.
class HostRounding {
 public:
  explicit HostRounding(Rounding rounding);
  ~HostRounding();

 private:
  const bool changed;
};
