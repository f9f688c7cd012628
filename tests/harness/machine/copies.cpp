// Asynchronous copies and mbarriers. A copy poisons its destination when issued, and lands only at its wait.
#include <map>

#include "internal.hpp"

namespace machine {
namespace {

struct SmallCopy {
  u32 destination;
  const void* source;  // or null, for zeros
  int group;
};

// As tensor_map.py packs it. Innermost dimension first; the elements have 16 bits.
struct TensorMap {
  char* address;
  long long shape[4], byte_strides[3], box[4];
};

struct TensorCopy {
  TensorMap map;
  Box box;
  u64 issued;
  bool committed;

  u32 bytes() const { return map.box[1] * 128; }

  // Passes the shared and the global address of each 16 bytes; the latter is null outside the tensor.
  template <class Visit> void for_each_chunk(Visit visit) const {
    const auto inside = [&](long long index, int axis) { return index >= 0 && index < map.shape[axis]; };
    for (int row = 0; row < map.box[1]; ++row)
      for (int column = 0; column < 64; column += 8) {
        char* global = map.address + 2 * (box.column + column) + (box.row + row) * map.byte_strides[0] +
                       box.head * map.byte_strides[1] + box.batch * map.byte_strides[2];
        const bool exists = inside(box.column + column, 0) && inside(box.row + row, 1) &&
                            inside(box.head, 2) && inside(box.batch, 3);
        visit(swizzle(box.shared + row * 128 + column * 2), exists ? global : nullptr);
      }
  }
};

struct ThreadCopies {
  std::vector<SmallCopy> small;
  std::vector<TensorCopy> stores;
  int groups;
} threads[MAX_THREADS];

struct Mbarrier {
  u32 arrivals, missing, phase;
  long long bytes_due;
  std::vector<TensorCopy> loads;
  std::vector<int> waiters;

  void wake_waiters() {
    for (int thread : waiters) wake(thread);
    waiters.clear();
  }

  void advance_if_complete() {
    if (!missing && !bytes_due) ++phase, missing = arrivals, wake_waiters();
  }
};

std::map<u32, Mbarrier> mbarriers;

Mbarrier& mbarrier_at(u32 address) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fail("no mbarrier has been initialised at %u", address);
  return found->second;
}

TensorCopy describe(const Box& box) {
  const TensorMap& map = *static_cast<const TensorMap*>(box.map);
  if (!map.address) fail("TMA through a tensor map that was never filled in");
  if (box.shared % 128 || box.column % 8) fail("misaligned TMA copy");
  return {map, box, now()};
}

void land(u32 destination, const void* source) {
  void* place = shared_for_async_write(destination, 16);
  if (source) check_global(source, 16, false), memcpy(place, source, 16);
  else memset(place, 0, 16);
}

}  // namespace

void cp_async(u32 destination, const void* source, bool read) {
  memset(shared_for_async_write(destination, 16), POISON_BYTE, 16);
  ThreadCopies& own = threads[threadIdx.x];
  own.small.push_back({destination, read ? source : nullptr, own.groups});
}

void cp_async_commit() { ++threads[threadIdx.x].groups; }

void cp_async_wait(int pending) {
  ThreadCopies& own = threads[threadIdx.x];
  auto copy = own.small.begin();
  for (; copy != own.small.end() && copy->group < own.groups - pending; ++copy)
    land(copy->destination, copy->source);
  own.small.erase(own.small.begin(), copy);
}

void mbarrier_init(u32 address, u32 arrivals) {
  shared_for_write(address, 8);
  mbarriers[address] = {arrivals, arrivals};
}

void mbarrier_arrive(u32 address, u32 expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (!barrier.missing) fail("one arrival too many at the mbarrier at %u", address);
  --barrier.missing, barrier.bytes_due += expected_bytes;
  barrier.advance_if_complete();
}

void mbarrier_wait(u32 address, u32 parity) {
  Mbarrier& barrier = mbarrier_at(address);
  while (barrier.phase % 2 == parity) {
    if (barrier.loads.empty()) {
      barrier.waiters.push_back(threadIdx.x);
      suspend("an mbarrier");
      continue;
    }
    // The newest first, so that too small a byte count leaves a copy behind.
    barrier.loads.back().for_each_chunk(land);
    barrier.bytes_due -= barrier.loads.back().bytes();
    barrier.loads.pop_back();
    barrier.advance_if_complete();
  }
}

void tma_load(const Box& box, u32 address) {
  Mbarrier& barrier = mbarrier_at(address);
  const TensorCopy& load = barrier.loads.emplace_back(describe(box));
  memset(shared_for_async_write(box.shared, load.bytes()), POISON_BYTE, load.bytes());
  barrier.wake_waiters();
}

void tma_store(const Box& box) { threads[threadIdx.x].stores.push_back(describe(box)); }

void tma_store_commit() {
  for (TensorCopy& store : threads[threadIdx.x].stores) store.committed = true;
}

void tma_store_wait() {
  std::vector<TensorCopy>& stores = threads[threadIdx.x].stores;
  for (; !stores.empty() && stores.front().committed; stores.erase(stores.begin()))
    stores.front().for_each_chunk([&](u32 shared, char* global) {
      const void* source = shared_for_async_read(shared, stores.front().issued);
      if (global) check_global(global, 16, true), memcpy(global, source, 16);
    });
}

void reset_copies() {
  mbarriers.clear();
  for (u32 thread = 0; thread < blockDim.x; ++thread)
    threads[thread].small.clear(), threads[thread].stores.clear();
}

void check_copies_idle() {
  for (u32 thread = 0; thread < blockDim.x; ++thread)
    if (!threads[thread].small.empty() || !threads[thread].stores.empty())
      fail("thread %u ends with a copy in flight", thread);
  for (const auto& [address, barrier] : mbarriers)
    if (!barrier.loads.empty()) fail("the block ends with a copy in flight to the mbarrier at %u", address);
}

}  // namespace machine
