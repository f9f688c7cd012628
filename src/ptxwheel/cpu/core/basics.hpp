// Integer names, PTX's types, lane masks, and the record of what went wrong.
#pragma once

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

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

// Thrown to end a load or a launch. library.py declares the same fields.
struct Problem {
  char kind[16], message[1024], opcode[128];
  u32 line, other_line, block[3], thread[3];
  u64 address;
};

[[gnu::noinline]] inline Problem make_problem(const char* kind, const std::string& message) {
  Problem problem{};
  snprintf(problem.kind, sizeof problem.kind, "%s", kind);
  snprintf(problem.message, sizeof problem.message, "%s", message.c_str());
  return problem;
}

[[gnu::format(printf, 1, 2)]] inline std::string formatted(const char* format, ...) {
  va_list values, again;
  va_start(values, format);
  va_copy(again, values);
  std::string text(std::max(vsnprintf(nullptr, 0, format, values), 0), '\0');
  vsnprintf(text.data(), text.size() + 1, format, again);
  va_end(again);
  va_end(values);
  return text;
}

// Memory that grows on demand and is not cleared, so that pages which nothing touches cost nothing.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(allocation); }

  // Loses the contents if it has to grow, and then holds zeros.
  T* reserve(size_t count) {
    if (count <= capacity && items) return items;
    free(allocation);
    items = nullptr, capacity = 0;
    if (!(allocation = calloc(count * sizeof(T) + ALIGNMENT, 1))) throw std::bad_alloc();
    capacity = count;
    return items = reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(allocation), ALIGNMENT));
  }

  T* data() const { return items; }
  T& operator[](size_t index) const { return items[index]; }

 private:
  static constexpr size_t ALIGNMENT = 256;
  void* allocation = nullptr;
  T* items = nullptr;
  size_t capacity = 0;
};

// For what threads share only briefly.
class SpinLock {
 public:
  class Holder {
   public:
    explicit Holder(SpinLock& lock) : lock(lock) {
      while (__atomic_test_and_set(&lock.held, __ATOMIC_ACQUIRE)) {
      }
    }
    ~Holder() { __atomic_clear(&lock.held, __ATOMIC_RELEASE); }

   private:
    SpinLock& lock;
  };

 private:
  bool held = false;
};
