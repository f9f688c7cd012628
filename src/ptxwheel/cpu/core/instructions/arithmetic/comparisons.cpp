// setp and set, and the instructions that select by their outcome.
#include "instructions/lanewise.hpp"
#include "numbers.hpp"

namespace {

// A comparison is the set of relations for which it holds.
enum Relation : u8 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T>
inline u32 relation(T a, T b) {
  return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}

template <class T>
u32 compare_all(const Warp& w, const Instruction& i) {
  const T *a = w.lanes_of<T>(i.operands[2]), *b = w.lanes_of<T>(i.operands[3]);
  const auto where = [&](auto test) {
    u32 holds = 0;
    for (u32 lane = 0; lane < LANES; ++lane) holds |= u32(test(a[lane], b[lane])) << lane;
    return holds;
  };
  // Most comparisons are one relation, or its opposite.
  const bool negated = T(0.5) ? i.mode & UNORDERED : i.mode & (i.mode - 1);
  const u32 wanted = (negated ? ~i.mode : i.mode) & (LESS | EQUAL | GREATER);
  if (wanted & GREATER) swap(a, b);
  u32 holds = wanted & EQUAL ? where([](T x, T y) { return x == y; }) : 0;
  if (wanted & (LESS | GREATER)) holds |= where([](T x, T y) { return x < y; });
  if (wanted & LESS && wanted & GREATER) holds |= where([](T x, T y) { return x > y; });
  return negated ? ~holds : holds;
}

u32 compare(const Warp& w, const Instruction& i, u32 lanes, int shift) {
  const Type type = i.type;
  if (type.bits == 32 && type.is_integer())
    return type.is_signed() ? compare_all<i32>(w, i) : compare_all<u32>(w, i);
  if (type.bits == 64 && type.is_integer())
    return type.is_signed() ? compare_all<i64>(w, i) : compare_all<u64>(w, i);
  if (type.kind == Kind::F32 && !i.has(FLUSH)) return compare_all<float>(w, i);
  const auto value = [&](int operand, int lane) -> double {
    const u64 bits = type.extend(w.get(i.operands[operand], lane) >> shift);
    return type.is_integer() ? i64(bits) : widen(i.has(FLUSH) ? flushed(bits, type.kind) : bits, type.kind);
  };
  u32 holds = 0;
  FOR_LANES(lane, lanes) holds |= u32((relation(value(2, lane), value(3, lane)) & i.mode) != 0) << lane;
  return holds;
}

u32 combined(const Warp& w, const Instruction& i, u32 holds) {
  const u32 other = w.mask(i.operands[4]);
  return i.elements == 0 ? holds & other : i.elements == 1 ? holds | other : holds ^ other;
}

// The second result is the opposite of the first, or for a pair, the outcome of the upper halves.
void set_predicates(Warp& w, const Instruction& i, u32 lanes) {
  const u32 holds = compare(w, i, lanes, 0);
  const u32 first = combined(w, i, holds),
            second = combined(w, i, i.type.count > 1 ? compare(w, i, lanes, i.type.bits) : ~holds);
  w.set_mask(i.operands[0], first, lanes), w.set_mask(i.operands[1], second, lanes);
}

void set_value(Warp& w, const Instruction& i, u32 lanes) {
  const Type result = i.source_type;
  const int bits = result.width() / i.type.count;
  const u64 truth = result.is_float() ? narrow(1.0, result.kind) : low_bits(~u64(0), bits);
  const u32 low = combined(w, i, compare(w, i, lanes, 0));
  const u32 high = i.type.count > 1 ? combined(w, i, compare(w, i, lanes, i.type.bits)) : 0;
  FOR_LANES(lane, lanes)
    w.set(i.operands[0], lane,
          (has_lane(low, lane) ? truth : 0) | (has_lane(high, lane) ? truth << bits : 0));
}

void bind_comparison(Binder& b) {
  constexpr u8 L = LESS, E = EQUAL, G = GREATER, U = UNORDERED;
  static const u8 RELATIONS[] = {E,     L | G, L,         L | E, G,         G | E, L,         L | E,     G,
                                 G | E, U | E, U | L | G, U | L, U | L | E, U | G, U | G | E, L | E | G, U};
  Instruction& i = *b.instruction;
  i.mode = RELATIONS[b.require({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ", "neu",
                                "ltu", "leu", "gtu", "geu", "num", "nan"})];
  i.type = b.type(), i.flags |= COMPARES;
  b.expect(i.type.bits >= 16 && (i.type.count == 1 || (i.type.is_float() && i.type.bits == 16)));
  b.flag("ftz", FLUSH);
  b.read(1, i.type), b.read(2, i.type);
  const int operation = b.choose({"and", "or", "xor"});
  i.elements = max(operation, 0);
  if (operation < 0) b.read_constant(1, PRED);
  else b.read(3, PRED);
}

template <class T>
void select(Warp& w, const Instruction& i, u32 lanes) {
  const T *a = w.lanes_of<T>(i.operands[1]), *b = w.lanes_of<T>(i.operands[2]);
  const u32 chosen = w.mask(i.operands[3]);
  alignas(64) T results[LANES];
  for (int lane = 0; lane < LANES; ++lane) {
    const T mask = -T(chosen >> lane & 1);
    results[lane] = (a[lane] & mask) | (b[lane] & ~mask);
  }
  put(w, i.operands[0], results, lanes);
}

Type selected_type(Binder& b) {
  const Type type = b.type();
  b.expect(type.width() >= 16);
  return type;
}

}  // namespace

const Opcode COMPARISON_OPCODES[] = {
    {"setp", [](Binder& b) { b.write_pair(0, PRED), bind_comparison(b), use(b, set_predicates); }},
    {"set",
     [](Binder& b) {
       b.write(size_t(0), b.instruction->source_type = selected_type(b)), b.write_nowhere(PRED);
       bind_comparison(b), use(b, set_value);
     }},
    {"selp",
     [](Binder& b) {
       const Type type = selected_type(b);
       b.operands(type, {type, type, PRED});
       b.instruction->flags |= MOVES_BITS, use(b, type.width() == 64 ? select<u64> : select<u32>);
     }},
    {"slct",
     [](Binder& b) {
       const Type type = selected_type(b), test = b.type();
       b.expect(test.width() == 32), b.flag("ftz", FLUSH);
       b.operands(type, {type, type, test});
       if (test.is_integer()) use(b, SCALAR(i32(v.c) >= 0 ? v.a : v.b));
       else use(b, SCALAR(widen(i.has(FLUSH) ? flushed(v.c, Kind::F32) : v.c, Kind::F32) >= 0 ? v.a : v.b));
     }},
    {},
};
