// From a kernel's addresses to the host's, with bounds and alignment checked and the traffic counted.
#pragma once

#include "machine/machine.hpp"

inline bool is_windowed(u64 generic_address) { return generic_address >> 32 == WINDOW >> 32; }

inline Space space_of(u32 address) {
  return address >= CONST_BASE   ? Space::CONST
         : address >= LOCAL_BASE ? Space::LOCAL
         : address >= PARAM_BASE ? Space::PARAM
                                 : Space::CLUSTER;
}

struct Place {
  u8* at;
  Block* block;  // whose shared memory it is in, if any

  u32 offset() const { return at - block->shared.data(); }
};

Place locate(Warp& w, int lane, Space space, u64 address, u64 bytes, u32 alignment, bool writes);

// One access of a warp, in which each lane touches `bytes` that are aligned to their size.
struct Places {
  Places(Warp& w, Space space, Operand base, i64 displacement, u32 lanes, u32 bytes, bool writes);

  // Of `size` bytes from `offset` on, or by default of all.
  void note_reads(Access access, u32 offset = 0, u32 size = 0) const;
  void poll() const;
  // Whether the access passes on what threads know of each other's work.
  bool orders(const Instruction& i) const {
    return i.has(ORDERS) || (i.has(STRONG) && w.has_fenced) || (i.has(VOLATILE) && shared);
  }
  // Stores what `data` has for each lane, `stride` bytes apart.
  void store(Accessor by, const u8* data, u32 stride) const;
  Place operator[](int lane) const { return {at[lane], has_lane(shared, lane) ? blocks[lane] : nullptr}; }

  Warp& w;
  const u32 lanes, bytes;
  u32 shared = 0;  // the lanes whose address is in shared memory
  bool uniform = false;
  u8* at[LANES];
  Block* blocks[LANES];

 private:
  bool locate_own_shared(const u64* addresses);
  void count_bank_conflicts() const;
};

// Where the 16 bytes at `address` go under a swizzle of 16 (none), 32, 64 or 128 bytes.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

// A strong access may hand over what the warp knows. Every flag of a cluster counts as one.
void release_flags(Warp& w);
void acquire_flags(Warp& w);

// Applies an atomic operation to memory that other host threads may be using, and returns the old value.
u64 update_atomically(Warp& w, const Instruction& i, u8* at, u64 b, u64 c);
// Takes the operation of `atom`, `red` or a bulk reduction, and gives it to the instruction as `mode`.
void bind_atomic_operation(class Binder& b);
void bind_wide_atomic(Binder& b);  // in wide.cpp

// The heap of device `malloc`, in system_calls.cpp.
bool find_in_heap(u64 address, Region& region);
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
// The same address in the cluster's block `rank`.
inline u64 in_block(u64 address, u32 rank) {
  return (address & ~(u64(0xFF) << RANK_SHIFT)) | u64(rank) << RANK_SHIFT;
}
