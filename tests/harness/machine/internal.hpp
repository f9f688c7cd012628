// What the parts of the emulated GPU need of each other.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "machine.hpp"

namespace machine {

constexpr int MAX_THREADS = 1024, MAX_WARPS = MAX_THREADS / 32;

// Read as NaN in every float type.
constexpr int POISON_BYTE = 0xFF;

// threads.cpp
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);
void suspend(const char* reason);  // until another thread calls wake
void wake(int thread);
bool block_coin();  // a random choice that holds for the whole block

inline int lane() { return threadIdx.x % 32; }
inline int warp() { return threadIdx.x / 32; }

// warps.cpp. The last lane to arrive gets every lane's operands and acts for all; the others get null.
void* const* gather_warp(const char* instruction, void* operands);
void reset_barriers();
void check_barriers_idle();
constexpr int FIRST_INTERNAL_BARRIER = 16;

template <class Operands, class Action>
void as_warp(const char* instruction, Operands& operands, Action act) {
  if (void* const* lanes = gather_warp(instruction, &operands))
    act(reinterpret_cast<Operands* const*>(lanes));
}

// memory.cpp
struct Region {
  uintptr_t begin, end, writable;
};
void set_regions(const Region* regions, int count);
void reset_shared(u32 bytes);
u64 now();  // advances with each write to shared memory
void* shared_for_async_write(u32 address, u32 bytes);
const void* shared_for_async_read(u32 address,
                                  u64 issued);  // 16 bytes, which must have been ready since then

inline u32 swizzle(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// numbers.cpp
const float* widening_table(bool bfloat);

// matrices.cpp, copies.cpp
void reset_products();
void check_products_idle();
void reset_copies();
void check_copies_idle();

}  // namespace machine
