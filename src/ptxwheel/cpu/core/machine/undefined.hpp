// Follows values that nothing has written, and reports those that reach an address, a branch or a result.
//
// In memory, each undefined byte holds POISON and has its origin in a shadow. A register has a mark, which
// says where its undefined bits came from, and a shadow with those bits. Few registers are ever marked, and
// an instruction that touches none of them pays one test.
#pragma once

#include "module/module.hpp"

// Read as a float of any width, it gives NaN.
constexpr u8 POISON = 0xFF;

// memory.py knows NEW_MEMORY's number. COMPUTED is added once a value is more than a copy.
enum Origin : u8 {
  DEFINED,
  NEW_MEMORY,
  SHARED_MEMORY,
  LOCAL_MEMORY,
  TENSOR_MEMORY,
  REGISTER,
  ABSENT_LANE,
  COMPUTED = 0x80
};

struct Mark {
  u32 origin : 8;
  u32 instruction : 24;  // the one that brought the value into a register, counted from 1

  explicit operator bool() const { return origin; }
  static Mark at(const Instruction& instruction, u8 origin) { return {origin, instruction.index + 1}; }
  // The first origin stays.
  void join(Mark other) {
    *this = origin ? Mark{u32(origin | (other.origin & COMPUTED)), instruction} : other;
  }
};

using LaneBits = u64[LANES];

// The undefined bits of one frame's registers.
class UndefinedBits {
 public:
  u64 filter = 0;  // has the bit of each marked register

  void reset(const Function& function);
  bool is_marked(Operand operand) const {
    return operand.bank == REGISTERS &&
           has_lane(marked_places[operand.offset / 128], operand.offset / 4 % 32);
  }
  Mark mark_of(Operand operand) const { return is_marked(operand) ? marks[operand.offset / 4] : Mark{}; }
  bool has_marked_operand(const Instruction& i) const {
    bool found = i.guarded && is_marked(i.guard);
    for (int index = 0; index < i.count; ++index) found |= is_marked(i.operands[index]);
    return found;
  }
  u64 bits(Operand operand, int lane) const;
  u32 lanes_in(Operand operand) const { return is_marked(operand) ? lanes_in_shadow(operand) : 0; }
  // Replaces the undefined bits of those lanes.
  void set(Operand operand, u32 lanes, const LaneBits& bits, Mark mark);
  void define(Operand operand, u32 lanes);
  void copy(Operand target, Operand source);  // of all lanes
  // Laid out as the register is, and valid only while that is marked.
  u8* shadow(Operand operand) const { return shadows.data() + operand.offset; }

 private:
  const Function* function;
  Buffer<u8> shadows;
  Buffer<Mark> marks;
  Buffer<u32> marked_places;  // a bit for each word of the registers
  u32 in_filter[64] = {};     // how many marked registers have each bit

  u32 lanes_in_shadow(Operand operand) const;
  void set_mark(Operand operand, Mark mark);
};

// Something that an instruction reads, and its undefined bits in the same layout.
struct Unknown {
  u8* values;
  const u8* bits;
  u32 bytes;
  Mark mark;
};

// Runs an instruction that touches a marked register.
void run_among_undefined(Warp& w, const Instruction& i, u32 lanes);
// Runs `compute`, and marks the bits of its results that depend on undefined ones.
void run_in_trials(Warp& w, const Instruction& i, u32 lanes, Handler compute, const Unknown* sources,
                   int count);
// For lanes whose condition at a branch is undefined. Returns false if that is a use. See choices.cpp.
bool take_both_ways(Warp& w, const Instruction& branch, u32 lanes, Mark mark);
const Instruction* source_of(const Warp& w, Mark mark);
[[gnu::cold]] Problem describe_undefined(const Warp& w, int lane, const char* use, Mark mark, u64 address);
// It may return, as when the line is suppressed. `use` ends with "an undefined value" or the like.
[[gnu::cold]] void report_undefined(const Warp& w, int lane, const char* use, Mark mark);

// Whether a value that was read from memory could have an undefined pair of bytes.
template <size_t BYTES>
inline bool has_poison(const void* values) {
  u16 largest = 0;
  for (size_t index = 0; index < BYTES / 2; ++index)
    largest = max(largest, static_cast<const u16*>(values)[index]);
  return largest == POISON * 0x101;
}

// From the origins of an element's bytes to its bits. It also joins them to `mark`.
u64 bits_from_origins(const Instruction& i, const u8* origins, u32 bytes, Mark& mark);
// The reverse, which also poisons the element's undefined bytes in `data`.
void origins_from_bits(u64 bits, Mark mark, bool is_result, u32 bytes, u8* origins, u8* data);
