// cvt, between all types and with every rounding mode.
#include <math.h>

#include "instructions/lanewise.hpp"
#include "numbers.hpp"

namespace {

u64 clamp_integer(Type to, __int128 value) {
  const __int128 span = __int128(1) << (to.bits - to.is_signed());
  return clamp<__int128>(value, to.is_signed() ? -span : 0, span - 1);
}

u64 integer_to_integer(const Instruction& i, Values v) {
  const u64 value = i.source_type.extend(v.a);
  if (!i.has(SATURATE)) return i.type.extend(value);
  return clamp_integer(i.type, i.source_type.is_signed() ? __int128(i64(value)) : __int128(value));
}

u64 integer_to_float(const Instruction& i, Values v) {
  const u64 value = i.source_type.extend(v.a);
  // Each half is exact in double, so only their sum rounds.
  const volatile double high = (i.source_type.is_signed() ? double(i32(value >> 32)) : double(value >> 32)) *
                               0x1p32,
                        low = u32(value);
  if (i.type.kind != Kind::F64 || !value) return finish_float(i, sum_to_odd(high, low, Rounding::NEAREST));
  const HostRounding mode(i.rounding);
  const volatile double sum = high + low;
  return finish_float(i, sum);
}

// .ftz concerns only the side that is f32.
double source_value(const Instruction& i, u64 bits) {
  const Kind kind = i.source_type.kind;
  const double value = widen(i.mode && kind == Kind::F32 ? flushed(u32(bits), kind) : bits, kind);
  if (!i.has(INTEGRAL)) return value;
  return i.rounding == Rounding::ZERO   ? trunc(value)
         : i.rounding == Rounding::DOWN ? floor(value)
         : i.rounding == Rounding::UP   ? ceil(value)
                                        : nearbyint(value);
}

u64 float_to_integer(const Instruction& i, Values v) {
  const double value = source_value(i, v.a);
  if (value != value)
    return i.type.bits == 64 || i.source_type.kind == Kind::F64 ? i.type.extend(u64(1) << (i.type.bits - 1))
                                                                : 0;
  return clamp_integer(i.type, __int128(clamp(value, -0x1p65, 0x1p65)));
}

// A pair comes from a pair, or from two sources of which the first goes to the upper half.
u64 float_to_float(const Instruction& i, Values v) {
  const u64 low = finish_float(i, source_value(i, i.count == 3 ? v.b : v.a));
  if (i.type.count == 1) return low;
  return finish_float(i, source_value(i, i.count == 3 ? v.a : v.a >> i.source_type.bits)) << i.type.bits |
         low;
}

// The most common conversions, where the registers are no wider than the types.
Handler fast_conversion(const Instruction& i) {
  const Type to = i.type, from = i.source_type;
  if (i.flags || i.mode || i.rounding != Rounding::NEAREST) return nullptr;
  if (to.is_integer() && from.is_integer()) {
    if (to.bits == 64 && from.bits == 32) return from.is_signed() ? UNARY(i64, i32, a) : UNARY(u64, u32, a);
    if (to.bits == 32 && from.bits == 64) return UNARY(u32, u64, u32(a));
    if (min(to.bits, from.bits) == 16 && max(to.bits, from.bits) == 32)
      return (to.bits == 16 ? to : from).is_signed() ? UNARY(i32, u32, i16(a)) : UNARY(u32, u32, u16(a));
  }
  if (to.kind == Kind::F32 && from.kind == Kind::SIGNED && from.bits == 32)
    return UNARY(float, i32, float(a));
  if (to.kind == Kind::F32 && from.kind == Kind::F16) return UNARY(float, u32, canonical(half_to_float(a)));
  if (to.kind == Kind::F32 && from.kind == Kind::BF16)
    return UNARY(float, u32, canonical(bfloat_to_float(a)));
  if (from.kind != Kind::F32) return nullptr;
  if (to.kind == Kind::F16)
    return to.count == 1 ? UNARY(u32, float, float_to_half(a))
                         : BINARY(u32, float, float, float_to_half(a) << 16 | float_to_half(b));
  if (to.kind == Kind::BF16)
    return to.count == 1 ? UNARY(u32, float, float_to_bfloat(a))
                         : BINARY(u32, float, float, float_to_bfloat(a) << 16 | float_to_bfloat(b));
  return nullptr;
}

void bind_convert(Binder& b) {
  Instruction& i = *b.instruction;
  const Type to = i.type = b.type(), from = i.source_type = b.type();
  b.expect(to.bits >= 8 && from.bits >= 8 && from.count <= to.count &&
           (to.count == 1 || (to.is_float() && from.is_float())));
  if (const int integral = b.choose({"rni", "rzi", "rmi", "rpi"}); integral >= 0)
    i.rounding = Rounding(integral), i.flags |= INTEGRAL;
  else b.rounding();
  if (from.is_float() && to.is_integer() && !i.has(INTEGRAL)) b.invalid("it does not say how to round");
  b.flag("sat", SATURATE), b.flag("satfinite", FINITE), b.flag("relu", RELU);
  if ((i.mode = b.take("ftz")) && to.kind == Kind::F32) i.flags |= FLUSH;

  const size_t first = b.function->operands.size(), sources = to.count > from.count ? 2 : 1;
  b.write(b.operand(0), to, true);
  for (size_t index = 1; index <= sources; ++index) b.read(b.operand(index), from, true);
  if (from.is_integer()) use(b, to.is_integer() ? integer_to_integer : integer_to_float);
  else use(b, to.is_integer() ? float_to_integer : float_to_float);

  bool snug = true;
  for (size_t index = 0; index <= sources; ++index)
    snug &= (b.function->operands[first + index].bytes == 8) == ((index ? from : to).width() == 64);
  if (const Handler fast = snug ? fast_conversion(i) : nullptr) use(b, fast);
  if (to.is_integer() && from.is_integer() && !i.has(SATURATE)) i.flags |= MOVES_BITS;
}

void bind_pack(Binder& b) {
  const Type to = b.instruction->type = b.type();
  b.expect(b.take("sat") && b.take("s32") && to.is_integer() && to.bits <= 16);
  if (b.take("b32")) b.operands(B32, {B32, B32, B32});
  else b.operands(B32, {B32, B32});
  use(b, Scalar([](const Instruction& i, Values v) {
        const auto packed = [&](u64 value) {
          return low_bits(clamp_integer(i.type, i32(value)), i.type.bits);
        };
        return (v.c << i.type.bits | packed(v.a)) << i.type.bits | packed(v.b);
      }));
}

}  // namespace

const Opcode CONVERSION_OPCODES[] = {{"cvt", bind_convert}, {"cvt.pack", bind_pack}, {}};
