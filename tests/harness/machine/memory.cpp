// Shared and global memory, with every access checked.
#include <algorithm>

#include "internal.hpp"

namespace machine {
namespace {

constexpr u32 CAPACITY = 256 << 10, CHUNK = 16;

// The last write to 16 bytes of shared memory.
struct Write {
  u64 time;
  int thread;  // or -1 for an asynchronous copy
};

alignas(1024) unsigned char shared[CAPACITY];
Write writes[CAPACITY / CHUNK];
u64 clock, fenced_at[MAX_THREADS];
u32 shared_end;
const Region *regions_begin, *regions_end;

bool is_misaligned(uintptr_t address, u32 bytes) { return address % std::min(bytes & -bytes, CHUNK); }

void* checked_shared(u32 address, u32 bytes) {
  if (address < SHARED_BASE || u64(address) + bytes > shared_end)
    fail("shared memory out of bounds: offset %d of %u", int(address - SHARED_BASE),
         shared_end - SHARED_BASE);
  if (is_misaligned(address, bytes)) fail("misaligned access of %u bytes to shared memory", bytes);
  return shared + address;
}

void* write_shared(u32 address, u32 bytes, int thread) {
  void* place = checked_shared(address, bytes);
  std::fill(writes + address / CHUNK, writes + (address + bytes - 1) / CHUNK + 1, Write{++clock, thread});
  return place;
}

}  // namespace

u64 now() { return clock; }
void fence_async_proxy() { fenced_at[threadIdx.x] = clock; }
const void* shared_for_read(u32 address, u32 bytes) { return checked_shared(address, bytes); }
void* shared_for_write(u32 address, u32 bytes) { return write_shared(address, bytes, threadIdx.x); }
void* shared_for_async_write(u32 address, u32 bytes) { return write_shared(address, bytes, -1); }

const void* shared_for_async_read(u32 address, u64 issued) {
  const void* place = checked_shared(address, CHUNK);
  const Write& write = writes[address / CHUNK];
  if (write.time > issued) fail("shared memory was written while wgmma or TMA could be reading it");
  if (write.thread >= 0 && write.time > fenced_at[write.thread])
    fail("wgmma or TMA reads what thread %d stored with no proxy fence", write.thread);
  return place;
}

void reset_shared(u32 bytes) {
  shared_end = SHARED_BASE + bytes;
  memset(shared, POISON_BYTE, shared_end);
  std::fill(fenced_at, fenced_at + blockDim.x, clock);
}

void set_regions(const Region* regions, int count) { regions_begin = regions, regions_end = regions + count; }

void check_global(const void* pointer, u32 bytes, bool write) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (is_misaligned(address, bytes)) fail("misaligned access of %u bytes to global memory", bytes);
  for (const Region* region = regions_begin; region < regions_end; ++region)
    if (address >= region->begin && address + bytes <= region->end && (region->writable || !write)) return;
  fail("global memory out of bounds: %s of %u bytes at %p", write ? "write" : "read", bytes, pointer);
}

}  // namespace machine
