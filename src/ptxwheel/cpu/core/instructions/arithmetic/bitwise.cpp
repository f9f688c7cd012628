// Logic, shifts and bit fields.
#include "instructions/lanewise.hpp"

namespace {

Type bit_type(Binder& b, int least_bits = 16, int most_bits = 64) {
  const Type type = b.instruction->type = b.type();
  b.expect(type.is_integer() && type.count == 1 && type.bits >= least_bits && type.bits <= most_bits);
  return type;
}

template <char OPERATOR, class T>
T logic(T a, T b) {
  return OPERATOR == '&' ? a & b : OPERATOR == '|' ? a | b : OPERATOR == '^' ? a ^ b : ~a;
}

template <char OPERATOR>
void predicate_logic(Warp& w, const Instruction& i, u32 lanes) {
  w.set_mask(i.operands[0], logic<OPERATOR>(w.mask(i.operands[1]), w.mask(i.operands[2])), lanes);
}

template <char OPERATOR>
void bind_logic(Binder& b) {
  const Type type = b.take("pred") ? PRED : bit_type(b);
  b.operands(type, {type});
  b.read(OPERATOR == '~' ? 1 : 2, type);
  if (type.bits == 1) use(b, predicate_logic<OPERATOR>);
  else if (type.bits == 64) use(b, BINARY(u64, u64, u64, logic<OPERATOR>(a, b)));
  else use(b, BINARY(u32, u32, u32, logic<OPERATOR>(a, b)));
}

void bind_shift_left(Binder& b) {
  const Type type = bit_type(b);
  b.operands(type, {type, B32});
  use(b, type.bits == 64 ? BINARY(u64, u64, u32, b < 64 ? a << (b & 63) : 0)
                         : BINARY(u32, u32, u32, b < 32 ? a << (b & 31) : 0));
}

u64 shift_right(const Instruction& i, Values v) {
  if (i.type.is_signed()) return i64(i.type.extend(v.a)) >> min<u64>(v.b, 63);
  return v.b < 64 ? i.type.extend(v.a) >> v.b : 0;
}

void bind_shift_right(Binder& b) {
  const Type type = bit_type(b);
  b.operands(type, {type, B32});
  if (type.bits == 16) use(b, shift_right);
  else if (type.bits == 64)
    use(b, type.is_signed() ? BINARY(i64, i64, u32, a >> (b < 63 ? b : 63))
                            : BINARY(u64, u64, u32, b < 64 ? a >> (b & 63) : 0));
  else if (type.is_signed()) use(b, BINARY(i32, i32, u32, a >> (b < 31 ? b : 31)));
  else use(b, BINARY(u32, u32, u32, b < 32 ? a >> (b & 31) : 0));
}

// A count that `.clamp` limits to 32, or of which `.wrap` takes the low bits.
u32 limited(const Instruction& i, u64 count) { return i.has(SATURATE) ? min<u64>(count, 32) : count & 31; }

void take_limit(Binder& b) {
  bit_type(b, 32, 32);
  b.expect(b.flag("clamp", SATURATE) || b.take("wrap"));
}

void bind_funnel_shift(Binder& b) {
  take_limit(b);
  b.operands(B32, {B32, B32, B32});
  if (b.require({"l", "r"})) use(b, SCALAR((v.b << 32 | v.a) >> limited(i, v.c)));
  else use(b, SCALAR((v.b << 32 | v.a) << limited(i, v.c) >> 32));
}

u64 extract_field(const Instruction& i, Values v) {
  const int start = v.b & 0xFF, length = v.c & 0xFF;
  if (!length) return 0;
  const Type field{i.type.kind, u8(min(length, 64))};
  return field.extend(shift_right(i, {v.a, u64(start)}));
}

u64 insert_field(const Instruction& i, Values v) {
  const int start = v.c & 0xFF, length = v.d & 0xFF;
  if (start >= i.type.bits) return v.b;
  const u64 mask = low_bits(~u64(0), length) << start;
  return (v.b & ~mask) | (v.a << start & mask);
}

int leading_zeros(u64 value, int bits) {
  return low_bits(value, bits) ? __builtin_clzll(value << (64 - bits)) : bits;
}

u64 find_top_bit(const Instruction& i, Values v) {
  const bool negative = i.type.is_signed() && i64(i.type.extend(v.a)) < 0;
  const int zeros = leading_zeros(negative ? ~v.a : v.a, i.type.bits);
  return zeros == i.type.bits ? ~u64(0) : i.mode ? zeros : i.type.bits - 1 - zeros;
}

u64 reverse_bits(const Instruction& i, Values v) {
  u64 reversed = 0;
  for (int bit = 0; bit < i.type.bits; ++bit) reversed = reversed << 1 | (v.a >> bit & 1);
  return reversed;
}

u64 find_nth_bit(const Instruction&, Values v) {
  const i64 wanted = i32(v.c);
  if (!wanted) return v.b < 32 && v.a >> v.b & 1 ? v.b : ~u64(0);
  i64 left = llabs(wanted);
  for (i64 bit = v.b; bit >= 0 && bit < 32; bit += wanted > 0 ? 1 : -1)
    if (v.a >> bit & 1 && !--left) return bit;
  return ~u64(0);
}

u64 look_up(const Instruction&, Values v) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row)
    if (v.d >> row & 1) result |= (row & 4 ? v.a : ~v.a) & (row & 2 ? v.b : ~v.b) & (row & 1 ? v.c : ~v.c);
  return result;
}

u64 permute(const Instruction& i, Values v) {
  static const u16 SELECTORS[][4] = {
      {0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123}, {0x0000, 0x1111, 0x2222, 0x3333},
      {0x3210, 0x3211, 0x3222, 0x3333}, {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232},
  };
  const u64 bytes = v.b << 32 | v.a, selectors = i.mode ? SELECTORS[i.mode - 1][v.c & 3] : v.c;
  u64 result = 0;
  for (int place = 0; place < 4; ++place) {
    const u32 selector = selectors >> 4 * place;
    const i8 byte = bytes >> 8 * (selector & 7);
    result |= u64(u8(selector & 8 ? byte >> 7 : byte)) << 8 * place;
  }
  return result;
}

void bind_count(Binder& b, Scalar scalar) { b.operands(B32, {bit_type(b, 32)}), use(b, scalar); }

void bind_unary_bits(Binder& b, Scalar scalar) {
  const Type type = bit_type(b);
  b.operands(type, {type}), use(b, scalar);
}

void bind_field(Binder& b, bool inserts) {
  const Type type = bit_type(b, 32);
  if (inserts) b.operands(type, {type, type, B32, B32}), use(b, insert_field);
  else b.operands(type, {type, B32, B32}), use(b, extract_field);
  if (!inserts && type.bits == 32 && !type.is_signed())
    use(b, TERNARY(u32, u32, u32, (b & 0xE0 ? 0 : a >> (b & 31)) & (c & 0xE0 ? ~0u : (1u << (c & 31)) - 1)));
}

}  // namespace

const Opcode BITWISE_OPCODES[] = {
    {"and", bind_logic<'&'>},
    {"or", bind_logic<'|'>},
    {"xor", bind_logic<'^'>},
    {"not", bind_logic<'~'>},
    {"cnot", [](Binder& b) { bind_unary_bits(b, SCALAR(!i.type.extend(v.a))); }},
    {"brev", [](Binder& b) { bind_unary_bits(b, reverse_bits); }},
    {"shl", bind_shift_left},
    {"shr", bind_shift_right},
    {"shf", bind_funnel_shift},
    {"bfe", [](Binder& b) { bind_field(b, false); }},
    {"bfi", [](Binder& b) { bind_field(b, true); }},
    {"popc", [](Binder& b) { bind_count(b, SCALAR(__builtin_popcountll(v.a))); }},
    {"clz", [](Binder& b) { bind_count(b, SCALAR(leading_zeros(v.a, i.type.bits))); }},
    {"bfind", [](Binder& b) { b.instruction->mode = b.take("shiftamt"), bind_count(b, find_top_bit); }},
    {"fns", [](Binder& b) { b.operands(bit_type(b, 32, 32), {B32, B32, B32}), use(b, find_nth_bit); }},
    {"lop3", [](Binder& b) { b.operands(bit_type(b, 32, 32), {B32, B32, B32, B32}), use(b, look_up); }},
    {"prmt",
     [](Binder& b) {
       b.instruction->mode = b.choose({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"}) + 1;
       b.operands(bit_type(b, 32, 32), {B32, B32, B32}), use(b, permute);
     }},
    {"bmsk",
     [](Binder& b) {
       take_limit(b), b.operands(B32, {B32, B32});
       use(b, SCALAR(low_bits(~u64(0), limited(i, v.b)) << limited(i, v.a)));
     }},
    {"szext",
     [](Binder& b) {
       take_limit(b), b.operands(B32, {B32, B32});
       use(b, SCALAR(extract_field(i, {v.a, 0, limited(i, v.b)})));
     }},
    {},
};
