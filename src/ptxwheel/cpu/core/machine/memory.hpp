// A kernel's accesses to memory. addresses.cpp finds and bounds them, and memory.cpp checks what they touch.
#pragma once

#include "machine/machine.hpp"

inline bool is_windowed(u64 generic_address) { return generic_address >> 32 == WINDOW >> 32; }

inline Space space_of(u32 address) {
  return address >= CONST_BASE   ? Space::CONST
         : address >= LOCAL_BASE ? Space::LOCAL
         : address >= PARAM_BASE ? Space::PARAM
                                 : Space::CLUSTER;
}

// What follows a warp's bytes is what the next warps will want, and further on, the next blocks.
inline void prefetch_next(const u8* first, u32 bytes) {
  for (u32 line = 0; line < bytes; line += 64)
    __builtin_prefetch(first + 2 * bytes + line), __builtin_prefetch(first + 34 * bytes + line);
}

// `object` is one of the instruction's, or 0.
Place locate(Warp& w, int lane, Space space, u64 address, u64 bytes, u32 alignment, bool writes,
             u16 object = 0);

// One access of a warp, in which each lane touches `bytes` that are aligned to their size.
class Places {
 public:
  static constexpr u32 WIDEST = 32;

  // `address` says which of the instruction's addresses `base` is.
  Places(Warp& w, Space space, Operand base, i64 displacement, u32 lanes, u32 bytes, bool writes,
         int address = 0);

  Place operator[](int lane) const { return is_together ? start + (at[lane] - start.at) : apart[lane]; }
  // Of `size` bytes from `offset` on, or by default of all.
  void note_reads(Access access, u32 offset = 0, u32 size = 0) const;
  void note_global(Access access, u32 offset, u32 size, const u8* data = nullptr) const;
  // Gives the origins of each lane's bytes in turn, unless all are defined.
  bool read_origins(u8* origins) const;
  // Whether a value from here could be undefined even if has_poison says no.
  bool hides_poison() const {
    return !is_together || (start.block ? start.block->shadow.has_single_bytes() : start.origins != nullptr);
  }
  void poll() const;
  // Of global memory, as GlobalShadow's functions of these names.
  void leave_time(bool is_atomic) const;
  void take_time(bool of_atomics) const;
  // Whether the access passes on what threads know of each other's work.
  bool orders(const Instruction& i) const {
    return i.has(ORDERS) || (i.has(STRONG) && w.has_fenced) || (i.has(VOLATILE) && shared);
  }
  // Stores each lane's bytes in turn, as Place::write does.
  void store(Accessor by, const u8* data, const u8* origins = nullptr, Mark mark = {}) const;

  Warp& w;
  const u32 lanes, bytes;
  u32 shared = 0, global = 0;  // the lanes whose address is in such memory
  Spread::Shape shape = Spread::SCATTERED;
  alignas(64) u8* at[LANES];

 private:
  // Lanes are together if they are in one block's shared memory, one array, or the like. Then `start` is the
  // first one's place, from which the others are spread.
  bool is_together = false;
  u32 contested = 0;
  Place start;
  RecentAccess& recent;
  Spread& spread = recent.spread;
  Place apart[LANES];

  // Under a suppression, a lane that is out of bounds works on a copy.
  u32 strays = 0;
  alignas(WIDEST) u8 copies[LANES][WIDEST];
  const Space space;
  const u16 object;
  u64 addresses[LANES];

  bool locate_together(Operand base, i64 displacement, bool writes);
  void locate_apart(Operand base, i64 displacement, bool writes);
  void store_strays(Accessor by, const u8* data) const;
  void count_bank_conflicts() const;
};

// Where the 16 bytes at `address` go under a swizzle of 16 (none), 32, 64 or 128 bytes.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

// A strong access may hand over what the warp knows. Every flag of a cluster counts as one.
void release_flags(Warp& w);
void acquire_flags(Warp& w);
// Before a release or at a fence, for other clusters.
void release_to_grid(Warp& w);

// Applies an atomic operation to memory that other host threads may be using, and returns the old value.
u64 update_atomically(Warp& w, const Instruction& i, u8* at, u64 b, u64 c);
// A bulk reduction, whose elements have the instruction's type.
void reduce_into(const Accessor& by, const Instruction& i, Place target, Place source, u64 bytes);
// Takes the operation of `atom`, `red` or a bulk reduction, and gives it to the instruction as `mode`.
void bind_atomic_operation(class Binder& b);
void bind_wide_atomic(Binder& b);  // in wide.cpp

// The heap of device `malloc`, in system_calls.cpp.
bool find_in_heap(u64 address, Region& region);
// Where an address lies in or just beside a block, even a freed one, or else null.
const char* place_in_heap(u64 address);
using SystemCall = u64 (*)(Warp& w, int lane, const u64* arguments);
SystemCall find_system_call(const Text& name);

// mbarriers.cpp
Mbarrier& find_mbarrier(Warp& w, int lane, Space space, u64 address);
// The stamp for a copy that will complete on the mbarrier's present phase.
Accessor begin_copy(Warp& w, int lane, Mbarrier& barrier);
void complete_bytes(Warp& w, Mbarrier& barrier, i64 bytes);
void arrive(Warp& w, int lane, Mbarrier& barrier, u32 count);
// The stamp for a bulk copy's reads of shared memory.
Accessor begin_bulk_store(Warp& w, int lane);
// Such a copy's data, or a part of it. It reduces if the instruction is STRONG.
void copy_to_global(Accessor by, const Instruction& i, Place target, Place source, u64 bytes);
// The same address in the cluster's block `rank`.
inline u64 in_block(u64 address, u32 rank) {
  return (address & ~(u64(0xFF) << RANK_SHIFT)) | u64(rank) << RANK_SHIFT;
}
