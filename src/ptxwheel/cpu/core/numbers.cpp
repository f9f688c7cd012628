#include "numbers.hpp"

#include <fenv.h>
#include <math.h>

namespace {

struct Layout {
  int exponent_bits, fraction_bits, unused_bits;

  int magnitude_bits() const { return exponent_bits + fraction_bits; }
};

Layout layout_of(Kind kind) {
  switch (kind) {
    case Kind::F16:
      return {5, 10, 0};
    case Kind::BF16:
      return {8, 7, 0};
    case Kind::TF32:
      return {8, 10, 13};
    case Kind::E4M3:
      return {4, 3, 0};
    case Kind::E5M2:
      return {5, 2, 0};
    case Kind::F64:
      return {11, 52, 0};
    default:
      return {8, 23, 0};
  }
}

}  // namespace

double widen(u64 bits, Kind kind) {
  switch (kind) {
    case Kind::F16:
      return half_to_float(bits);
    case Kind::BF16:
      return bfloat_to_float(bits);
    case Kind::TF32:
      return bits_as<float>(u32(bits) & ~0x1FFFu);
    case Kind::E5M2:
      return half_to_float(bits << 8);
    case Kind::E4M3:
      return (bits & 0x7F) == 0x7F ? NAN : 256 * half_to_float((bits & 0x80) << 8 | (bits & 0x7F) << 7);
    case Kind::F64:
      return bits_as<double>(bits);
    default:
      return bits_as<float>(u32(bits));
  }
}

u64 narrow(double value, Kind kind, Rounding rounding, bool finite) {
  const u64 bits = bits_as<u64>(value);
  if (kind == Kind::F64) return bits;
  const Layout layout = layout_of(kind);
  const u64 all_ones = low_bits(~u64(0), layout.magnitude_bits());
  if (value != value) return all_ones << layout.unused_bits;

  const bool negative = bits >> 63;
  const int least_exponent = 2 - (1 << (layout.exponent_bits - 1)), exponent = int(bits >> 52 & 0x7FF) - 1023;
  const u64 significand = low_bits(bits, 52) | u64(exponent > -1023) << 52;
  const int shift = min(52 - layout.fraction_bits + max(least_exponent - exponent, 0), 63);
  const u64 rest = low_bits(significand, shift), half = u64(1) << (shift - 1);
  u64 code = (u64(max(exponent - least_exponent, 0)) << layout.fraction_bits) + (significand >> shift);

  const bool inwards = rounding == Rounding::ZERO || rounding == (negative ? Rounding::UP : Rounding::DOWN);
  if (rounding == Rounding::NEAREST) code += rest > half || (rest == half && code & 1);
  else if (rounding == Rounding::AWAY) code += rest >= half;
  else code += rest && !inwards;

  // e4m3 has no infinity, and uses all but the last of those codes for numbers.
  const u64 infinity =
      kind == Kind::E4M3 ? all_ones : all_ones >> layout.fraction_bits << layout.fraction_bits;
  if (code >= infinity) code = infinity - (finite || (inwards && !is_infinite(value)));
  return (u64(negative) << layout.magnitude_bits() | code) << layout.unused_bits;
}

u64 flushed(u64 bits, Kind kind) {
  const Layout layout = layout_of(kind);
  const int fraction_bits = layout.fraction_bits + layout.unused_bits;
  return low_bits(bits >> fraction_bits, layout.exponent_bits) ? bits
                                                               : bits >> fraction_bits << fraction_bits;
}

double sum_to_odd(double a, double b, Rounding rounding) {
  const double sum = a + b;
  if (sum == 0) return rounding == Rounding::DOWN && (has_sign(a) || has_sign(b)) ? -0.0 : sum;
  const double of_b = sum - a, error = (a - (sum - of_b)) + (b - of_b);
  if (!is_finite(sum) || error == 0 || bits_as<u64>(sum) & 1) return sum;
  return bits_as<double>(bits_as<u64>(sum) + ((error > 0) == (sum > 0) ? 1 : -1));
}

u64 finish_float(const Instruction& i, double value) {
  if (i.has(RELU) && value <= 0) value = 0;
  if (i.has(SATURATE)) value = value > 1 ? 1 : value > 0 ? value : 0;
  const u64 bits = narrow(value, i.type.kind, i.rounding, i.has(FINITE));
  return i.has(FLUSH) ? flushed(bits, i.type.kind) : bits;
}

HostRounding::HostRounding(Rounding rounding) : changed(rounding != Rounding::NEAREST) {
  if (changed)
    fesetround(rounding == Rounding::ZERO   ? FE_TOWARDZERO
               : rounding == Rounding::DOWN ? FE_DOWNWARD
                                            : FE_UPWARD);
}

HostRounding::~HostRounding() {
  if (changed) fesetround(FE_TONEAREST);
}
