// Finds accesses to shared memory that nothing orders, whatever order the warps happened to run in.
//
// Each agent counts its own steps, and each warp keeps a vector of the latest steps that it knows to be
// complete. Barriers pass that knowledge on. An asynchronous unit is an agent too, so a missing wait shows
// in the same way as a missing barrier.
#pragma once

#include "module.hpp"

// A warp's agents. FENCED is how many of its own steps a proxy fence has followed.
enum Agent : u16 { OWN, FENCED, SMALL_COPIES, BULK_STORES, PRODUCTS, AGENTS_PER_WARP };

class Knowledge {
 public:
  u32 of(u32 agent) const { return agent < steps.size() ? steps[agent] : 0; }
  void clear() { steps.clear(); }

  void learn(u32 agent, u32 step) {
    if (agent >= steps.size()) steps.resize(agent + 1);
    steps[agent] = std::max(steps[agent], step);
  }

  void learn(const Knowledge& other);
  void keep_common(const Knowledge& other);

 private:
  std::vector<u32> steps;
};

// A strong access is atomic or volatile. Two of those never race.
enum class Access : u8 { NONE, READ, STRONG_READ, ASYNC_READ, WRITE, STRONG_WRITE, ASYNC_WRITE, SPLIT };

constexpr u8 SEVERAL_LANES = LANES;  // added to the number of one of them

struct Stamp {
  u32 step, instruction;
  u16 agent;
  u8 lane;
  Access access;
};

struct Accessor {
  Warp* warp;
  const Knowledge* knowledge;
  Stamp stamp;
  u32 slot;  // where its reads are kept; agents that share one can hide a race, but never invent one
};

// The last write, and the reads since, of each part of one block's shared memory.
class Shadow {
 public:
  static constexpr u32 SLOTS = 32;

  void reset(const u8* memory, u32 bytes);
  void read(const Accessor& by, u32 offset, u32 bytes);
  // Call it before storing `data`: two writes of the same value are no race.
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

  const u8* memory;
  u32 size;
  Buffer<Cell> cells[LEVELS];
  Buffer<Stamp> reads[LEVELS][SLOTS];
  u32 ready_slots[LEVELS];

  Stamp& read_at(int level, u32 slot, u32 index);
  void split(int level, u32 index);
  template <int LEVEL, class Visit> void visit(u32 offset, u32 bytes, Visit& on_cell);
};
