// Integer names, PTX's types, lane masks, and the little that C++'s library would give.
//
// The core is compiled on the user's machine while they wait, so it uses only C's library. The standard
// containers and exceptions would double g++'s time, and zig would first spend minutes on building them.
#pragma once

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The compiler gives this type to a list in braces.
namespace std {
template <class T>
class initializer_list {
  const T* items;
  size_t count;
  constexpr initializer_list(const T* items, size_t count) : items(items), count(count) {}

 public:
  constexpr initializer_list() : items(nullptr), count(0) {}
  constexpr const T* begin() const { return items; }
  constexpr const T* end() const { return items + count; }
};
}  // namespace std

inline void* operator new(size_t, void* place) noexcept { return place; }

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;

inline int first_lane(u32 lanes) { return __builtin_ctz(lanes); }
inline bool has_lane(u32 lanes, int lane) { return lanes >> lane & 1; }

#define FOR_LANES(lane, lanes)                                                                 \
  for (u32 left_##lane = (lanes), lane; left_##lane && (lane = first_lane(left_##lane), true); \
       left_##lane &= left_##lane - 1)

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

u32 bits_of_size(char (*)[4]);
u64 bits_of_size(char (*)[8]);
template <class T>
using BitsOf = decltype(bits_of_size(static_cast<char (*)[sizeof(T)]>(nullptr)));

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T clamp(T value, T least, T most) {
  return value < least ? least : most < value ? most : value;
}
template <class T, size_t COUNT>
constexpr size_t count_of(const T (&)[COUNT]) {
  return COUNT;
}
template <class T>
T&& move(T& value) {
  return static_cast<T&&>(value);
}

template <class T, class New>
T exchange(T& place, New value) {
  const T old = place;
  return place = value, old;
}

template <class T>
void swap(T& a, T& b) {
  a = exchange(b, a);
}

template <class T, class Value>
void fill_n(T* target, size_t count, Value value) {
  for (size_t index = 0; index < count; ++index) target[index] = value;
}

template <class From, class To>
void copy_n(const From* source, size_t count, To* target) {
  for (size_t index = 0; index < count; ++index) target[index] = source[index];
}

template <class T, class Test>
bool all_of(const T* first, const T* end, Test test) {
  while (first != end && test(*first)) ++first;
  return first == end;
}

// An aligned flag reaches other host threads whole and once, which memcpy of any size does not promise.
inline void copy_whole(void* target, const void* source, size_t bytes) {
  if (bytes == 4) memcpy(target, source, 4);
  else if (bytes == 16) memcpy(target, source, 16);
  else if (bytes == 8) memcpy(target, source, 8);
  else if (bytes == 2) memcpy(target, source, 2);
  else memcpy(target, source, bytes);
}

inline u64 low_bits(u64 value, int count) { return count >= 64 ? value : value & ((u64(1) << count) - 1); }
inline i64 sign_extended(u64 value, int count) { return i64(value << (64 - count)) >> (64 - count); }
inline u64 round_up(u64 value, u64 step) { return (value + step - 1) / step * step; }

enum class Kind : u8 { NONE, PREDICATE, BITS, UNSIGNED, SIGNED, F16, BF16, TF32, F32, F64, E4M3, E5M2 };

struct Type {
  Kind kind = Kind::NONE;
  u8 bits = 0;   // of one element
  u8 count = 1;  // elements packed side by side, as in f16x2

  int width() const { return bits * count; }
  bool is_float() const { return kind >= Kind::F16; }
  bool is_integer() const { return kind >= Kind::BITS && kind <= Kind::SIGNED; }
  bool is_signed() const { return kind == Kind::SIGNED; }
  // An element as 64 bits. What a register holds above a narrow type's bits means nothing.
  u64 extend(u64 value) const { return is_signed() ? sign_extended(value, bits) : low_bits(value, bits); }
};

constexpr Type PRED{Kind::PREDICATE, 1}, B16{Kind::BITS, 16}, B32{Kind::BITS, 32}, B64{Kind::BITS, 64};
constexpr Type F32{Kind::F32, 32};

enum class Rounding : u8 { NEAREST, ZERO, DOWN, UP, AWAY };

// The numbers are those of decoder/program.py.
enum class Space : u8 { GENERIC, GLOBAL, SHARED, CONST, LOCAL, PARAM, CLUSTER };
