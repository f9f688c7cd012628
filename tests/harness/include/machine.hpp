// What a kernel can ask of the emulated GPU. It includes no library header, which keeps compiles short.
#pragma once

struct Index3 {
  unsigned x, y, z;
};
extern Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// Aligned as the kernels declare it, and no better.
constexpr u32 SHARED_BASE = 128;

// memory.cpp
const void* shared_for_read(u32 address, u32 bytes);
void* shared_for_write(u32 address, u32 bytes);
void check_global(const void* address, u32 bytes, bool write);
void fence_async_proxy();

// numbers.cpp
float widen(u16 bits, bool bfloat);
extern "C" u16 narrow(float value, bool bfloat);
float exp2_approx(float x);
float tanh_approx(float x);

// warps.cpp
u32 shuffle(u32 value, int source_lane);
u32 ballot(bool vote);
void sync_warp();
void barrier(int id, int threads, bool wait);

// matrices.cpp
void load_matrices(u32* registers, u32 row_address, bool transposed);
void store_matrices(const u32* registers, u32 row_address);
void mma(float* d, const u32* a, const u32* b, int depth, bool bfloat);

struct Wgmma {
  float* d;
  const u32* a_registers;  // or null, and then B is read across its rows
  u64 a_descriptor, b_descriptor;
  int n;
  bool bfloat, add;
};
void wgmma(const Wgmma& operands);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

// copies.cpp
void cp_async(u32 destination, const void* source, bool read);
void cp_async_commit();
void cp_async_wait(int pending);
void mbarrier_init(u32 address, u32 arrivals);
void mbarrier_arrive(u32 address, u32 expected_bytes);
void mbarrier_wait(u32 address, u32 parity);

struct Box {
  const void* map;
  u32 shared;
  int column, row, head, batch;
};
void tma_load(const Box& box, u32 barrier);
void tma_store(const Box& box);
void tma_store_commit();
void tma_store_wait();

}  // namespace machine
