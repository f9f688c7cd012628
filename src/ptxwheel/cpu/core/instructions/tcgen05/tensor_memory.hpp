// A block's tensor memory, and what orders the tcgen05 instructions that use it.
//
// As with other asynchronous work, an instruction takes effect at once, and stamps what it touches with a
// step that only its wait makes known.
#pragma once

#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

constexpr u32 TENSOR_LANES = 128, TENSOR_COLUMNS = 512;
// No instruction touches fewer lanes than a strip has, and none allocates fewer columns than a page has.
constexpr u32 STRIP_LANES = 16, STRIPS = TENSOR_LANES / STRIP_LANES, PAGE_COLUMNS = 32;

inline u32 lane_in(u32 tensor_address) { return tensor_address >> 16; }
inline u32 column_in(u32 tensor_address) { return tensor_address & 0xFFFF; }

// A warp's loads, its stores, or one thread's products and copies. Each is two agents: the first counts what
// is complete, and the second what has been handed to the threads that synchronise with this one later.
struct TensorQueue {
  u32 agent = 0, step = 0;
};

struct TensorUse {
  enum Unit : u8 { LOAD, STORE, PRODUCT };

  u32 step, instruction;
  u16 agent, warp;  // of the cluster
  Unit unit;
};

struct TensorMemory : Details {
  struct User {
    TensorQueue loads, stores, products[LANES];
    Knowledge fenced;  // what the warp knew at its last tcgen05.fence::after_thread_sync
  };

  // The last write to a column of a strip, and the reads since: four of warpgroups, and one of products.
  struct Cell {
    u32 readers;
    TensorUse write, reads[5];
  };

  TensorMemory() {}  // only allocating clears the large arrays

  u32 pages = 0;        // a bit for each that is allocated
  List<u32> from_peer;  // columns that the pair's other block has allocated for both
  bool relinquished = false;
  Warp* allocator = nullptr;
  const Instruction* allocation = nullptr;
  User users[32];
  u32 words[TENSOR_COLUMNS][TENSOR_LANES];
  u32 origins[TENSOR_COLUMNS][TENSOR_LANES];  // of each word's four bytes
  bool doubtful[STRIPS][TENSOR_COLUMNS];      // false only if all of them are DEFINED
  Cell cells[STRIPS][TENSOR_COLUMNS];

  u32& origins_of(const u32* word) { return *(origins[0] + (word - words[0])); }
  void set_origins(const u32* word, u32 of_bytes) {
    const size_t index = word - words[0];
    origins_of(word) = of_bytes;
    doubtful[index % TENSOR_LANES / STRIP_LANES][index / TENSOR_LANES] |= of_bytes != 0;
  }
  bool is_doubtful(u32 strip, u32 first, u32 columns) const {
    return memchr(&doubtful[strip][first], true, columns);
  }
  void define(u32 strip, u32 first, u32 columns);
};

TensorMemory& tensor_memory_of(Block& block);
inline TensorMemory::User& tensor_user(Warp& w) { return tensor_memory_of(*w.block).users[w.index]; }
// The other block of the pair that .cta_group::2 works on.
Block& peer_block(Warp& w, int lane);
// Takes .cta_group, and gives the number of blocks to the instruction as `elements`.
void bind_block_group(Binder& b);

// One instruction of one thread or warp, with a new step of its queue.
class TensorAccess {
 public:
  TensorAccess(Warp& w, int lane, TensorUse::Unit unit);

  // Checks that the columns are allocated and that earlier uses are in order with this one, and notes it.
  void touch(Block& block, u32 strip, u32 column, u32 columns, bool writes) const;
  Accessor shared_reader() const;

  Warp& w;
  const int lane;
  TensorUse use;

 private:
  bool follows(const TensorUse& earlier, const Knowledge& known) const;
  void check(const TensorUse& earlier, u32 strip, u32 column, bool writes) const;
};

void wait_for_tensor_queue(Warp& w, const TensorQueue& queue);
void fence_before_sync(Warp& w, const Instruction&, u32 lanes);
void fence_after_sync(Warp& w, const Instruction&, u32 lanes);
