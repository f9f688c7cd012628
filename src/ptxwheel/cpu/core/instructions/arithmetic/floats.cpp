// Floating-point arithmetic. Types narrower than f64 are computed in double, in such a way that only the
// last step rounds. An approximate instruction gets a nearly exact result, which is within what PTX allows.
#include <math.h>

#include "instructions/lanewise.hpp"
#include "numbers.hpp"

namespace {

using Real = decltype(Instruction::real);
#define REAL(expression) \
  Real([](const Instruction& i, double a, double b, double c) -> double { return expression; })

void in_reals(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    u64 result = 0;
    for (int shift = 0; shift < i.type.width(); shift += i.type.bits) {
      double sources[3] = {};
      for (int index = 1; index < i.count; ++index) {
        const Type type = index + 1 < i.count ? i.source_type : i.type;
        const u64 bits = low_bits(w.get(i.operands[index], lane) >> shift, type.bits);
        sources[index - 1] = widen(i.has(FLUSH) ? flushed(bits, type.kind) : bits, type.kind);
      }
      result |= finish_float(i, i.real(i, sources[0], sources[1], sources[2])) << shift;
    }
    w.set(i.operands[0], lane, result);
  }
}

// In f64 the host rounds. A narrower product is exact in double, and a quotient or root is near enough.
template <class Compute>
double rounded(const Instruction& i, double a, double b, double c, Compute compute) {
  const HostRounding mode(i.type.kind == Kind::F64 ? i.rounding : Rounding::NEAREST);
  const volatile double x = a, y = b, z = c, result = compute(x, y, z);
  return result;
}

#define ROUNDED(expression) REAL(rounded(i, a, b, c, [](double a, double b, double c) { return expression; }))

double fused(const Instruction& i, double a, double b, double c) {
  return i.type.kind == Kind::F64 ? ROUNDED(fma(a, b, c))(i, a, b, c) : sum_to_odd(a * b, c, i.rounding);
}

Type float_type(Binder& b) {
  const Type type = b.instruction->type = b.type();
  b.expect(type.kind == Kind::F16 || type.kind == Kind::BF16 || type.kind == Kind::F32 ||
           type.kind == Kind::F64);
  b.flag("ftz", FLUSH);
  return type;
}

// `plain` serves f32 with no modifier that matters, and `flushing` serves it with .ftz alone.
void bind_real(Binder& b, size_t sources, Real real, Handler plain = nullptr, Handler flushing = nullptr) {
  Instruction& i = *b.instruction;
  // In mixed precision, as of `fma.f32.bf16`, all sources but the last are of the second type.
  const Type type = float_type(b), narrower = b.optional_type();
  b.expect(!narrower.bits ||
           (type.kind == Kind::F32 && type.count == 1 && narrower.is_float() && narrower.width() == 16));
  i.source_type = narrower.bits ? narrower : type;
  b.write(size_t(0), type);
  for (size_t index = 1; index <= sources; ++index) b.read(index, index < sources ? i.source_type : type);
  const bool simple = i.source_type.kind == Kind::F32 && type.count == 1 && i.rounding == Rounding::NEAREST;
  i.real = real, i.run = !simple ? nullptr : !i.flags ? plain : i.flags == FLUSH ? flushing : nullptr;
  if (!i.run) i.run = in_reals;
}

inline float flush(float x, u32 kept_of_tiny = 1u << 31) {
  return bits_as<float>(bits_as<u32>(x) & (bits_as<u32>(x) & 0x7F800000 ? ~0u : kept_of_tiny));
}

#define FLOATS(SOURCES, expression)                                         \
  IN_ALL_LANES(float, float, float, float, SOURCES, canonical(expression)), \
      IN_ALL_LANES(float, float, float, float, SOURCES,                     \
                   (a = flush(a), b = flush(b), c = flush(c), flush(canonical(expression))))

// A warp's f32x2 are 64 floats in a row. The host rounds them, as they are never computed in double.
template <class Compute>
inline void in_pairs(Warp& w, const Instruction& i, u32 lanes, Compute compute) {
  const float *a = w.lanes_of<float>(i.operands[1]), *b = w.lanes_of<float>(i.operands[2]),
              *c = w.lanes_of<float>(i.operands[i.count - 1]);
  const u32 kept_of_tiny = i.has(FLUSH) ? 1u << 31 : ~0u;
  alignas(64) u64 pairs[LANES];
  INDEPENDENT_LANES
  for (int index = 0; index < 2 * LANES; ++index)
    reinterpret_cast<float*>(pairs)[index] =
        flush(canonical(compute(flush(a[index], kept_of_tiny), flush(b[index], kept_of_tiny),
                                flush(c[index], kept_of_tiny))),
              kept_of_tiny);
  put(w, i.operands[0], pairs, lanes);
}

#define PAIRS(expression)                                                        \
  Handler([](Warp& w, const Instruction& i, u32 lanes) {                         \
    in_pairs(w, i, lanes, [](float a, float b, float c) { return expression; }); \
  })

void use_for_pairs(Binder& b, Handler pairs) {
  Instruction& i = *b.instruction;
  if (i.type.kind != Kind::F32 || i.type.count != 2 || i.flags & ~FLUSH) return;
  i.finish = pairs;
  if (i.rounding == Rounding::NEAREST) return use(b, pairs);
  use(b, Handler([](Warp& w, const Instruction& i, u32 lanes) {
        const HostRounding mode(i.rounding);
        i.finish(w, i, lanes);
      }));
}

void use_for_doubles(Binder& b, Handler doubles) {
  const Instruction& i = *b.instruction;
  if (i.type.kind == Kind::F64 && i.rounding == Rounding::NEAREST && !i.flags) use(b, doubles);
}

Binder& arithmetic(Binder& b) {
  b.rounding(), b.flag("sat", SATURATE), b.flag("relu", RELU);
  return b;
}

Binder& approximate(Binder& b) { return b.require({"approx"}), b; }

Binder& rounded_or_approximate(Binder& b) {
  if (!b.rounding()) approximate(b);
  return b;
}

inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }

#define BIND_ARITHMETIC(SOURCES, real, expression)                       \
  (bind_real(arithmetic(b), SOURCES, real, FLOATS(SOURCES, expression)), \
   use_for_pairs(b, PAIRS(expression)),                                  \
   use_for_doubles(b, IN_ALL_LANES(double, double, double, double, SOURCES, expression)))

void bind_fused(Binder& b) { BIND_ARITHMETIC(3, fused, multiply_add(a, b, c)); }

void bind_divide(Binder& b) {
  // The approximate form multiplies by a reciprocal, which is flushed to zero for so large a divisor.
  if (b.take("approx")) return bind_real(b, 2, REAL(fabs(b) > 0x1p126 ? a * copysign(0.0, b) : a / b));
  b.expect(b.rounding() || b.take("full"));
  bind_real(b, 2, ROUNDED(a / b), FLOATS(2, a / b));
}

// A NaN loses to a number, and -0 is less than +0.
template <bool LARGER, class T>
inline T extreme(T a, T b) {
  using Bits = BitsOf<T>;
  const T of_equals =
      bits_as<T>(LARGER ? bits_as<Bits>(a) & bits_as<Bits>(b) : bits_as<Bits>(a) | bits_as<Bits>(b));
  return a == b ? of_equals : (LARGER ? a > b : a < b) | (b != b) ? a : b;
}

template <bool LARGER>
double any_extreme(const Instruction& i, double a, double b, double c) {
  if (i.count < 4) c = b;
  if (i.has(KEEP_NAN) && (a != a || b != b || c != c)) return NAN;
  const double sign = has_sign(a) != has_sign(b) ? -1 : 1;
  if (i.mode) a = fabs(a), b = fabs(b), c = fabs(c);
  const double chosen = extreme<LARGER>(extreme<LARGER>(a, b), c);
  return i.has(XOR_SIGN) ? copysign(chosen, sign) : chosen;
}

template <bool LARGER>
void bind_float_extreme(Binder& b) {
  b.flag("NaN", KEEP_NAN), b.flag("xorsign", XOR_SIGN);
  const size_t sources = b.operand_count() == 4 ? 3 : 2;
  if ((b.instruction->mode = b.take("abs"))) bind_real(b, sources, any_extreme<LARGER>);
  else if (sources == 3)
    bind_real(b, 3, any_extreme<LARGER>, FLOATS(3, extreme<LARGER>(extreme<LARGER>(a, b), c)));
  else bind_real(b, 2, any_extreme<LARGER>, FLOATS(2, extreme<LARGER>(a, b)));
}

// Softmax spends much of its time here. The error is under two units in the last place, as on a GPU.
inline float power_of_two(float x) {
  constexpr float TO_INTEGER = 0x1.8p23f;
  const float bounded = x < -160.0f ? -160.0f : x > 130.0f ? 130.0f : x, shifted = bounded + TO_INTEGER;
  const float f = bounded - (shifted - TO_INTEGER);
  const i32 whole = bits_as<i32>(shifted) - bits_as<i32>(TO_INTEGER), half = whole >> 1;
  const float series =
      1 + f * (0.69314718056f +
               f * (0.24022650696f +
                    f * (0.05550410866f +
                         f * (0.00961812911f +
                              f * (0.00133335581f + f * (0.00015403530f + f * 0.00001525273f))))));
  return series * bits_as<float>(u32(half + 127) << 23) * bits_as<float>(u32(whole - half + 127) << 23);
}

// A result that would be flushed is never formed, since subnormals are slow on some hosts.
inline float flushed_power_of_two(float x) {
  return x < -126.0f ? 0.0f : power_of_two(x < -126.0f ? 0.0f : x);
}

template <bool NEGATES>
void bind_sign(Binder& b) {
  const Type type = float_type(b);
  b.operands(type, {type});
  if (type.kind == Kind::F32 && type.count == 1 && !b.instruction->flags)
    return use(b, UNARY(u32, u32, NEGATES ? a ^ 1u << 31 : a & ~(1u << 31)));
  use(b, Scalar([](const Instruction& i, Values v) {
        u64 result = 0;
        for (int shift = 0; shift < i.type.width(); shift += i.type.bits) {
          u64 bits = low_bits(v.a >> shift, i.type.bits);
          const u64 sign = u64(1) << (i.type.bits - 1);
          if (i.has(FLUSH)) bits = flushed(bits, i.type.kind);
          result |= (NEGATES ? bits ^ sign : bits & ~sign) << shift;
        }
        return result;
      }));
}

void bind_copy_sign(Binder& b) {
  const Type type = float_type(b);
  b.operands(type, {type, type});
  use(b, SCALAR(low_bits(v.b, i.type.bits - 1) | v.a >> (i.type.bits - 1) << (i.type.bits - 1)));
}

void bind_test(Binder& b) {
  b.instruction->mode = b.require({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  b.operands(PRED, {float_type(b)});
  use(b, Scalar([](const Instruction& i, Values v) -> u64 {
        const double x = widen(v.a, i.type.kind);
        const bool subnormal = flushed(v.a, i.type.kind) != v.a;  // so zero counts as normal
        const bool outcomes[] = {is_finite(x), is_infinite(x), x == x, x != x, is_finite(x) && !subnormal,
                                 subnormal};
        return outcomes[i.mode];
      }));
}

}  // namespace

const Opcode FLOAT_OPCODES[] = {
    {"add", [](Binder& b) { BIND_ARITHMETIC(2, REAL(fused(i, a, 1, b)), a + b); }},
    {"sub", [](Binder& b) { BIND_ARITHMETIC(2, REAL(fused(i, b, -1, a)), a - b); }},
    {"mul", [](Binder& b) { BIND_ARITHMETIC(2, ROUNDED(a * b), a * b); }},
    {"fma", bind_fused},
    {"mad", bind_fused},
    {"div", bind_divide},
    {"rcp", [](Binder& b) { bind_real(rounded_or_approximate(b), 1, ROUNDED(1 / a), FLOATS(1, 1 / a)); }},
    {"sqrt",
     [](Binder& b) {
       bind_real(rounded_or_approximate(b), 1, ROUNDED(sqrt(a)), FLOATS(1, __builtin_sqrtf(a)));
     }},
    {"rsqrt",
     [](Binder& b) {
       bind_real(approximate(b), 1, REAL(1 / sqrt(a)), FLOATS(1, float(1 / __builtin_sqrt(a))));
     }},
    {"sin", [](Binder& b) { bind_real(approximate(b), 1, REAL(sin(a))); }},
    {"cos", [](Binder& b) { bind_real(approximate(b), 1, REAL(cos(a))); }},
    {"lg2", [](Binder& b) { bind_real(approximate(b), 1, REAL(log2(a))); }},
    {"tanh", [](Binder& b) { bind_real(approximate(b), 1, REAL(tanh(a))); }},
    {"ex2",
     [](Binder& b) {
       bind_real(approximate(b), 1, REAL(exp2(a)), UNARY(float, float, canonical(power_of_two(a))),
                 UNARY(float, float, canonical(flushed_power_of_two(a))));
     }},
    {"min", bind_float_extreme<false>},
    {"max", bind_float_extreme<true>},
    {"neg", bind_sign<true>},
    {"abs", bind_sign<false>},
    {"copysign", bind_copy_sign},
    {"testp", bind_test},
    {},
};
