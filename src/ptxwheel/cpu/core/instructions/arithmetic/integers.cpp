// Integer arithmetic.
#include "instructions/lanewise.hpp"

namespace {

using i128 = __int128;
using u128 = unsigned __int128;

enum Half : u8 { LOW, HIGH, WIDE };

Type integer_type(Binder& b, bool may_be_paired = false) {
  const Type type = b.instruction->type = b.type();
  b.expect(type.is_integer() && type.bits >= 16 && (type.count == 1 || (may_be_paired && type.bits == 16)));
  return type;
}

i128 value_of(Type type, u64 bits) {
  return type.is_signed() ? i128(i64(type.extend(bits))) : i128(type.extend(bits));
}
u64 clamp_to_s32(i128 value) { return clamp<i128>(value, INT32_MIN, INT32_MAX); }

u64 product(const Instruction& i, u64 a, u64 b) {
  const u128 whole = u128(value_of(i.type, a)) * u128(value_of(i.type, b));
  return i.mode == HIGH ? whole >> i.type.bits : whole;
}

u64 product24(const Instruction& i, u64 a, u64 b) {
  const Type narrow{i.type.kind, 24};
  return narrow.extend(a) * narrow.extend(b) >> (i.mode == HIGH ? 16 : 0);
}

template <class Compute>
u64 for_elements(const Instruction& i, Values v, Compute compute) {
  u64 result = 0;
  for (int shift = 0; shift < i.type.width(); shift += i.type.bits)
    result |= low_bits(compute(value_of(i.type, v.a >> shift), value_of(i.type, v.b >> shift)), i.type.bits)
              << shift;
  return result;
}

// add, sub and mad with the carry flag. `scalar` gives the term that the last source joins.
template <int SIGN>
void with_carry(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const u64 term = i.scalar(i, {w.get(i.operands[1], lane), w.get(i.operands[2], lane)});
    const u128 last = u128(low_bits(w.get(i.operands[i.count - 1], lane), i.type.bits)) +
                      (i.has(CARRY_IN) && has_lane(w.carry, lane));
    const u128 total = low_bits(term, i.type.bits) + SIGN * last;
    w.set(i.operands[0], lane, total);
    if (i.has(CARRY_OUT)) w.carry = (w.carry & ~(1u << lane)) | u32(total >> i.type.bits & 1) << lane;
  }
}

template <int SIGN, u32 FLAGS = 0>
void bind_sum(Binder& b) {
  Instruction& made = *b.instruction;
  const Type type = integer_type(b, true);
  made.flags |= FLAGS | (SIGN < 0 ? CANCELS : 0);
  b.operands(type, {type, type});
  if (b.flag("cc", CARRY_OUT) || FLAGS) made.run = with_carry<SIGN>, made.scalar = SCALAR(v.a);
  else if (type.count > 1) use(b, SCALAR(for_elements(i, v, [](i128 x, i128 y) { return x + SIGN * y; })));
  else if (type.bits == 32 && type.is_signed() && b.take("sat"))
    use(b, SCALAR(clamp_to_s32(i64(i32(v.a)) + SIGN * i64(i32(v.b)))));
  else use(b, type.bits == 64 ? BINARY(u64, u64, u64, a + SIGN * b) : BINARY(u32, u32, u32, a + SIGN * b));
}

// Returns the type of the result.
Type take_half(Binder& b, Type type) {
  b.instruction->mode = b.require({"lo", "hi", "wide"});
  if (b.instruction->mode == WIDE) b.expect(type.bits < 64), type.bits *= 2;
  return type;
}

void bind_product(Binder& b) {
  const Type type = integer_type(b);
  b.operands(take_half(b, type), {type, type});
  if (b.instruction->mode == LOW)
    use(b, type.bits == 64 ? BINARY(u64, u64, u64, a * b) : BINARY(u32, u32, u32, a * b));
  else if (type.bits != 32) use(b, SCALAR(product(i, v.a, v.b)));
  else if (b.instruction->mode == HIGH)
    use(b, type.is_signed() ? BINARY(i32, i32, i32, i32(i64(a) * b >> 32))
                            : BINARY(u32, u32, u32, u32(u64(a) * b >> 32)));
  else use(b, type.is_signed() ? BINARY(i64, i32, i32, i64(a) * b) : BINARY(u64, u32, u32, u64(a) * b));
}

template <u32 FLAGS>
void bind_multiply_add(Binder& b) {
  Instruction& made = *b.instruction;
  const Type type = integer_type(b), result = take_half(b, type);
  made.flags |= FLAGS;
  b.operands(result, {type, type, result});
  if (made.mode != WIDE && (b.flag("cc", CARRY_OUT) || FLAGS))
    made.run = with_carry<1>, made.scalar = SCALAR(product(i, v.a, v.b));
  else if (made.mode == HIGH && type.bits == 32 && b.take("sat"))
    use(b, SCALAR(clamp_to_s32(i64(i32(product(i, v.a, v.b))) + i32(v.c))));
  else if (made.mode == WIDE && type.bits == 32)
    use(b,
        type.is_signed() ? TERNARY(i64, i32, i64, i64(a) * b + c) : TERNARY(u64, u32, u64, u64(a) * b + c));
  else if (made.mode != LOW) use(b, SCALAR(product(i, v.a, v.b) + v.c));
  else use(b, type.bits == 64 ? TERNARY(u64, u64, u64, a * b + c) : TERNARY(u32, u32, u32, a * b + c));
}

template <bool ADDS>
void bind_product24(Binder& b) {
  const Type type = integer_type(b);
  b.instruction->mode = b.require({"lo", "hi"});
  if (ADDS) b.operands(type, {type, type, type});
  else b.operands(type, {type, type});
  if (ADDS && b.take("sat")) use(b, SCALAR(clamp_to_s32(i64(i32(product24(i, v.a, v.b))) + i32(v.c))));
  else use(b, SCALAR(product24(i, v.a, v.b) + v.c));
}

// PTX leaves division by zero to the machine. It does not trap.
template <bool REMAINDER>
u64 divide(const Instruction& i, Values v) {
  const u64 a = i.type.extend(v.a), b = i.type.extend(v.b);
  if (!b) return ~u64(0);
  if (!i.type.is_signed()) return REMAINDER ? a % b : a / b;
  if (i64(b) == -1) return REMAINDER ? 0 : -a;
  return REMAINDER ? i64(a) % i64(b) : i64(a) / i64(b);
}

void bind_plain(Binder& b, int sources, Scalar scalar) {
  const Type type = integer_type(b);
  b.operands(type, {type});
  for (int index = 2; index <= sources; ++index) b.read(index, type);
  use(b, scalar);
}

// A double holds the quotient of two words closely enough to truncate, and divides in vector code.
template <bool REMAINDER, class T>
inline T divide_words(T a, T b) {
  const double quotient = double(a) / double(b + !b);
  const u32 whole = quotient >= 0x1p31 ? i32(quotient - 0x1p31) + 0x80000000u : i32(quotient);
  return (REMAINDER ? a - whole * b : whole) | -u32(!b);
}

template <bool REMAINDER>
void bind_division(Binder& b) {
  bind_plain(b, 2, divide<REMAINDER>);
  if (const Type type = b.instruction->type; type.bits == 32)
    use(b, type.is_signed() ? BINARY(i32, i32, i32, divide_words<REMAINDER>(a, b))
                            : BINARY(u32, u32, u32, divide_words<REMAINDER>(a, b)));
}

template <bool LARGER>
void bind_extreme(Binder& b) {
  const Type type = integer_type(b, true);
  b.operands(type, {type, type});
  if (b.flag("relu", RELU) || type.bits != 32)
    use(b, SCALAR(for_elements(i, v, [&](i128 x, i128 y) {
          const i128 chosen = (x < y) == LARGER ? y : x;
          return i.has(RELU) && chosen < 0 ? 0 : chosen;
        })));
  else if (type.is_signed()) use(b, BINARY(i32, i32, i32, (a < b) == LARGER ? b : a));
  else use(b, BINARY(u32, u32, u32, (a < b) == LARGER ? b : a));
}

// dp4a and dp2a. `mode` is the first byte of b that takes part.
template <int TERMS>
void bind_dot_product(Binder& b) {
  if (TERMS == 2) b.instruction->mode = 2 * b.require({"lo", "hi"});
  b.instruction->type = {b.type().kind, 32 / TERMS}, b.instruction->source_type = {b.type().kind, 8};
  b.operands(B32, {B32, B32, B32});
  use(b, Scalar([](const Instruction& i, Values v) {
        for (int term = 0; term < TERMS; ++term)
          v.c += i.type.extend(v.a >> term * i.type.bits) * i.source_type.extend(v.b >> 8 * (term + i.mode));
        return v.c;
      }));
}

// The video instructions on two or four elements, as the SIMD intrinsics use them: with no selectors.
enum Video : u8 { V_ADD, V_SUB, V_AVERAGE, V_DIFFERENCE, V_MIN, V_MAX, V_COMPARE };

u64 video(const Instruction& i, Values v) {
  const Type result{Kind(i.displacement), i.type.bits};
  u64 packed = 0, total = v.c;
  for (int shift = 0; shift < 32; shift += result.bits) {
    const i64 x = i.type.extend(v.a >> shift), y = i.source_type.extend(v.b >> shift);
    const i64 outcomes[] = {x + y,  x - y,  (x + y + (x + y >= 0)) >> 1, llabs(x - y), min(x, y), max(x, y),
                            x == y, x != y, x<y, x <= y, x> y,           x >= y};
    i64 value = outcomes[i.mode];
    const i64 span = i64(1) << (result.bits - result.is_signed());
    if (i.has(SATURATE)) value = clamp(value, result.is_signed() ? -span : 0, span - 1);
    packed |= low_bits(value, result.bits) << shift, total += value;
  }
  return i.has(HAS_COUNT) ? total : packed;
}

void bind_video(Binder& b, int operation, u8 bits) {
  Instruction& made = *b.instruction;
  made.displacement = i64(operation == V_COMPARE ? Kind::UNSIGNED : b.type().kind);
  made.type = {b.type().kind, bits}, made.source_type = {b.type().kind, bits};
  made.mode = operation + (operation == V_COMPARE ? b.require({"eq", "ne", "lt", "le", "gt", "ge"}) : 0);
  b.flag("sat", SATURATE) || b.flag("add", HAS_COUNT);
  b.operands(B32, {B32, B32, B32});
  use(b, video);
}

}  // namespace

#define VIDEO(name, operation)                                   \
  {name "2", [](Binder& b) { bind_video(b, operation, 16); }}, { \
    name "4", [](Binder& b) { bind_video(b, operation, 8); }     \
  }

const Opcode INTEGER_OPCODES[] = {
    {"add", bind_sum<1>},
    {"sub", bind_sum<-1>},
    {"addc", bind_sum<1, CARRY_IN>},
    {"subc", bind_sum<-1, CARRY_IN>},
    {"mul", bind_product},
    {"mad", bind_multiply_add<0>},
    {"madc", bind_multiply_add<CARRY_IN>},
    {"mul24", bind_product24<false>},
    {"mad24", bind_product24<true>},
    {"div", bind_division<false>},
    {"rem", bind_division<true>},
    {"neg", [](Binder& b) { bind_plain(b, 1, SCALAR(-v.a)); }},
    {"abs", [](Binder& b) { bind_plain(b, 1, SCALAR(value_of(i.type, v.a) < 0 ? -v.a : v.a)); }},
    {"sad",
     [](Binder& b) {
       bind_plain(b, 3,
                  SCALAR(v.c + (value_of(i.type, v.a) < value_of(i.type, v.b) ? v.b - v.a : v.a - v.b)));
     }},
    {"min", bind_extreme<false>},
    {"max", bind_extreme<true>},
    {"dp4a", bind_dot_product<4>},
    {"dp2a", bind_dot_product<2>},
    VIDEO("vadd", V_ADD),
    VIDEO("vsub", V_SUB),
    VIDEO("vavrg", V_AVERAGE),
    VIDEO("vabsdiff", V_DIFFERENCE),
    VIDEO("vmin", V_MIN),
    VIDEO("vmax", V_MAX),
    VIDEO("vset", V_COMPARE),
    {},
};
