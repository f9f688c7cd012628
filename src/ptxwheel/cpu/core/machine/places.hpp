// Where an address leads on the host.
#pragma once

#include "machine/global_races.hpp"

struct Block;

struct Place {
  u8* at;
  Block* block;                  // whose shared memory it is in, if any
  u8* origins;                   // of its bytes, unless all such memory is defined
  bool is_global, is_contested;  // the latter if the launch may write to it

  u32 offset() const;
  Place operator+(i64 bytes) const {
    return {at + bytes, block, origins ? origins + bytes : nullptr, is_global, is_contested};
  }

  // `origins`, or null if these bytes are all defined.
  const u8* undefined(u64 bytes) const;
  void note_read(const Accessor& by, u64 bytes) const;
  // Stores `data`, whose undefined bytes have `data_origins`. `mark` says more about those, for a report.
  void write(const Accessor& by, u64 bytes, const u8* data, const u8* data_origins = nullptr,
             Mark mark = {}) const;
};

// The memory around an address: an array, or all of a state space.
struct Range {
  Place start;
  u64 begin;  // the address of `start`
  u64 size;
  i64 low, high;  // the part that this access may touch
  Space space;
  u32 lane_stride;  // of local memory

  bool holds(i64 offset, u64 bytes) const {
    return offset >= low && offset <= high && bytes <= u64(high - offset);
  }
  i64 offset_of(u64 address) const {
    return space == Space::GLOBAL ? i64(address - begin) : i32(address - begin);
  }
};

// What one of a warp's last accesses found. A later one mostly finds the same.
struct RecentAccess {
  Spread spread;
  Range range;
  u64 key;  // of the state space, direction and object that `range` is for, or 0
  u32 tag;  // a hash of the spread, state space and object, by which it is found in a pair
  bool is_newer;

  static constexpr u64 WRITES = u64(1) << 47;

  static u64 key_of(const Function* function, u16 object, Space space, bool writes) {
    return u64(function) ^ u32(space) ^ u64(object) << 48 ^ writes * WRITES;
  }
  // What may be written may be read, so a loop that updates an array looks it up once.
  bool serves(u64 wanted) const { return (key & (wanted | ~WRITES)) == wanted; }
  bool holds(u64 address) const {
    return range.holds(address - range.begin + spread.lowest,
                       i64(spread.highest) - spread.lowest + spread.bytes);
  }
};
