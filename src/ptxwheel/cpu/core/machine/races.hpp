// Finds accesses to shared memory that nothing orders, whatever order the warps happened to run in.
//
// Each agent counts its own steps, and each warp keeps a vector of the latest steps that it knows to be
// complete. Barriers pass that knowledge on. An asynchronous unit is an agent too, so a missing wait shows
// in the same way as a missing barrier.
#pragma once

#include "machine/undefined.hpp"

// A warp's agents. FENCED is how many of its own steps a proxy fence has followed.
enum Agent : u16 { OWN, FENCED, SMALL_COPIES, BULK_STORES, PRODUCTS, AGENTS_PER_WARP };

class Knowledge {
 public:
  u32 of(u32 agent) const { return agent < steps.size() ? steps[agent] : 0; }
  void clear() { steps.clear(), horizon = 0; }
  void operator=(const Knowledge& other) {
    clear(), steps.append(other.steps.data(), other.steps.size()), horizon = other.horizon;
  }

  void learn(u32 agent, u32 step) {
    if (agent >= steps.size()) steps.resize(agent + 1);
    steps[agent] = max(steps[agent], step);
  }

  void learn(const Knowledge& other);
  void keep_common(const Knowledge& other);

  u32 horizon = 0;  // of what other clusters have done: see global_races.hpp

 private:
  List<u32> steps;
};

// A strong access is atomic or volatile. Two of those never race. A CLASH is what lanes of one warp leave by
// writing different values, as CUB does with items that it discards. It is a race only once it is read.
enum class Access : u8 {
  NONE,
  READ,
  STRONG_READ,
  ASYNC_READ,
  WRITE,
  STRONG_WRITE,
  ASYNC_WRITE,
  CLASH,
  SPLIT
};

inline bool is_async(Access access) { return access == Access::ASYNC_READ || access == Access::ASYNC_WRITE; }

constexpr u8 ANY_LANE = 2 * LANES;   // several lanes wrote the same value, so each may read it
constexpr u8 SEVERAL_LANES = LANES;  // added to the number of one of them

struct Stamp {
  u32 step, instruction;
  u16 agent;
  u8 lane;
  Access access;
};

// Reads are kept in slots: first those of warps, then of warpgroups' products, then of bulk stores.
constexpr u32 WARP_SLOTS = 23, SLOT_OF_REPLACED_WRITE = 23, PRODUCT_SLOTS = 24, BULK_SLOTS = 28;

inline u32 slot_of_warp(u32 agent) { return agent / AGENTS_PER_WARP % WARP_SLOTS; }

struct Accessor {
  Warp* warp;
  const Knowledge* knowledge;
  Stamp stamp;
  u32 slot;  // where its reads are kept; agents that share one can hide a race, but never invent one
};

// How far each lane's address is from the first one's. The same pattern tends to come again and again.
struct Spread {
  enum Shape : u8 { SCATTERED, UNIFORM, CONTIGUOUS, MISALIGNED };

  i32 distances[LANES], lowest, highest;
  u32 lanes, bytes;
  Shape shape;
  u32 repeats, distinct_count;  // the latter is 0 until it has repeated, or if there are too many
  i32 distinct[16];
  u64 logged_in;  // the log that has a copy, which is its `logged_as`th
  u32 logged_as;
};

// The last write, and the reads since, of each part of one block's shared memory.
//
// Most kernels write, meet at __syncthreads(), read, and meet again. Reads of what has not been written since
// the last such barrier need no check, and go into a log, which the next barrier drops unless a write to the
// same 64th of the memory has made it matter.
class Shadow {
 public:
  static constexpr u32 SLOTS = 32;

  // In a cluster of several blocks, one block's barrier settles nothing.
  void reset(u8* memory, u32 bytes, bool is_private);
  // Every warp of the block has met, and knows this much.
  void settle(const Knowledge& known);

  u8* origins() const { return byte_origins.data(); }
  // Whether an undefined byte may lie beside a defined one in an aligned pair.
  bool has_single_bytes() const { return single_bytes; }
  // After a write.
  void note_undefined(u32 offset, u32 bytes, const u8* origins);

  // For a warp's lanes, the first of which is at `offset`. It returns whether it could.
  bool defer_reads(const Accessor& by, u32 offset, Spread& spread, u32 bytes) {
    const u64 parts = parts_of(offset + spread.lowest, offset + spread.highest + bytes);
    if (parts & unsettled) return false;
    if (log_size == LONGEST_LOG || spread_count == MOST_SPREADS) apply_log();
    if (spread.logged_in != log_number) {
      spread.logged_in = log_number, spread.logged_as = spread_count;
      logged_spreads[spread_count++] = spread;
    }
    log[log_size++] = {by.stamp, offset, u16(spread.logged_as), u16(bytes)};
    return logged |= parts, true;
  }
  // Likewise, and it also stores each lane's part of `data`.
  void store(const Accessor& by, u32 offset, const Spread& spread, const u8* data);

  // The usual read is of one cell that an earlier step is known to have written.
  void read(const Accessor& by, u32 offset, u32 bytes) {
    Cell& cell = cells[0][offset / 16];
    const Stamp& write = cell.write;
    const bool plain = write.access == Access::ASYNC_WRITE ||
                       (write.access == Access::WRITE && by.stamp.access == Access::READ &&
                        (write.agent != by.stamp.agent || write.step != by.stamp.step));
    if (bytes == 16 && plain && write.step <= by.knowledge->of(write.agent) && ready_slots[0] >> by.slot & 1)
      note_read(by, cell, reads[0][by.slot][offset / 16]);
    else read_any(by, offset, bytes);
  }

  // Call it before storing `data`, which makes the bytes defined: two writes of the same value are no race.
  void write(const Accessor& by, u32 offset, u32 bytes, const u8* data);
  // Checks as a read would, and leaves no trace.
  void glance(const Accessor& by, u32 offset, u32 bytes);

 private:
  struct Cell {
    Stamp write;
    u32 readers;
  };

  // Cells have 16 bytes, and split into words and then bytes where accesses are narrower.
  static constexpr int LEVELS = 3;
  static constexpr u32 size_at(int level) { return 16 >> 2 * level; }

  struct LoggedReads {
    Stamp stamp;
    u32 offset;
    u16 spread, bytes;
  };
  struct Copy {
    u64 parts;
    u32 agent, step;
  };
  static constexpr u32 LONGEST_LOG = 1 << 15, MOST_SPREADS = 1 << 11, MOST_COPIES = 256;

  u8* memory;
  u32 size;
  Buffer<u8> byte_origins;
  bool single_bytes;
  u32 part_bytes_log, log_size, spread_count;
  u64 log_number;
  u64 unsettled, never_settled, logged;  // a bit for each part
  List<Copy> copies;                     // that no barrier has settled
  Buffer<LoggedReads> log;
  Buffer<Spread> logged_spreads;
  Buffer<Cell> cells[LEVELS];
  Buffer<Stamp> reads[LEVELS][SLOTS];
  u32 ready_slots[LEVELS];

  static void note_read(const Accessor& by, Cell& cell, Stamp& last) {
    if (cell.readers >> by.slot & 1 && last.step == by.stamp.step && last.agent == by.stamp.agent)
      last.lane |= last.lane == by.stamp.lane ? 0 : SEVERAL_LANES;
    else last = by.stamp, cell.readers |= 1u << by.slot;
  }

  u64 parts_of(u32 begin, u32 end) const {
    return (u64(2) << ((end - 1) >> part_bytes_log)) - (u64(1) << (begin >> part_bytes_log));
  }

  void clear_log() { logged = log_size = spread_count = 0, ++log_number; }
  void apply_log();
  void begin_write(const Accessor& by, u32 begin, u32 end, u32 bytes);
  bool replace_settled(const Accessor& by, u32 offset, u32 bytes);
  template <u32 BYTES>
  void store_lanes(Accessor by, u32 offset, const Spread& spread, const u8* data);
  void write_cells(const Accessor& by, u32 offset, u32 bytes, const u8* data);
  void read_any(const Accessor& by, u32 offset, u32 bytes);
  Stamp& read_at(int level, u32 slot, u32 index);
  void split(int level, u32 index);
  template <int LEVEL, class Visit>
  void visit(u32 offset, u32 bytes, Visit& on_cell);
};
