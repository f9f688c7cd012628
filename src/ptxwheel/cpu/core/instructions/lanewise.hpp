// Handlers that compute each lane's result from its own operands.
#pragma once

#include "machine/machine.hpp"
#include "module/binder.hpp"

// Two registers are the same or do not overlap, so a loop over lanes may go in any order.
#ifdef __clang__
#define INDEPENDENT_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT_LANES _Pragma("GCC ivdep")
#endif

template <class Bits>
[[gnu::noinline]] void blend(Bits* target, const Bits* values, u32 lanes) {
  FOR_LANES(lane, lanes) target[lane] = values[lane];
}

template <class T>
inline void put(const Warp& w, Operand operand, const T (&values)[LANES], u32 lanes) {
  using Bits = BitsOf<T>;
  if (lanes == ALL_LANES) memcpy(w.lanes_of<T>(operand), values, sizeof values);
  else blend(w.lanes_of<Bits>(operand), reinterpret_cast<const Bits*>(values), lanes);
}

// Runs the instruction for all lanes, and gives the others their old values back.
[[gnu::noinline]] inline void in_some_lanes(Warp& w, const Instruction& i, u32 lanes) {
  const auto keep_others = [&](auto* target) {
    using Bits = decltype(+*target);
    alignas(64) Bits old[LANES];
    memcpy(old, target, sizeof old), i.run(w, i, ALL_LANES);
    for (Bits lane = 0; lane < LANES; ++lane) {
      const Bits mask = -(Bits(lanes) >> lane & 1);
      target[lane] = (target[lane] & mask) | (old[lane] & ~mask);
    }
  };
  if (i.operands[0].bytes == 4) keep_others(w.lanes_of<u32>(i.operands[0]));
  else keep_others(w.lanes_of<u64>(i.operands[0]));
}

// For common instructions. It computes all 32 lanes, so that the loop becomes vector code.
template <class Result, class A, class B, class C, int SOURCES, class Compute>
inline void in_all_lanes(Warp& w, const Instruction& i, u32 lanes, Compute compute) {
  if (lanes != ALL_LANES) return in_some_lanes(w, i, lanes);
  const A* a = w.lanes_of<A>(i.operands[1]);
  const B* b = w.lanes_of<B>(i.operands[SOURCES > 1 ? 2 : 1]);
  const C* c = w.lanes_of<C>(i.operands[SOURCES > 2 ? 3 : 1]);
  Result* results = w.lanes_of<Result>(i.operands[0]);
  INDEPENDENT_LANES
  for (int lane = 0; lane < LANES; ++lane) results[lane] = compute(a[lane], b[lane], c[lane]);
}

#define IN_ALL_LANES(Result, A, B, C, SOURCES, expression)                                         \
  Handler([](Warp& w, const Instruction& i, u32 lanes) {                                           \
    in_all_lanes<Result, A, B, C, SOURCES>(w, i, lanes, [](A a, B b, C c) { return expression; }); \
  })
#define UNARY(Result, A, expression) IN_ALL_LANES(Result, A, A, A, 1, expression)
#define BINARY(Result, A, B, expression) IN_ALL_LANES(Result, A, B, A, 2, expression)
#define TERNARY(Result, A, C, expression) IN_ALL_LANES(Result, A, A, C, 3, expression)

// For the rest. It calls `scalar` for each active lane, with up to four sources as `v`.
inline void in_each_lane(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    u64 sources[4] = {};
    for (int index = 1; index < i.count; ++index) sources[index - 1] = w.get(i.operands[index], lane);
    w.set(i.operands[0], lane, i.scalar(i, {sources[0], sources[1], sources[2], sources[3]}));
  }
}

#define SCALAR(...) Scalar([](const Instruction& i, Values v) -> u64 { return __VA_ARGS__; })

inline void use(Binder& b, Scalar scalar) {
  b.instruction->run = in_each_lane, b.instruction->scalar = scalar;
}
inline void use(Binder& b, Handler handler) { b.instruction->run = handler; }

inline void do_nothing(Warp&, const Instruction&, u32) {}
