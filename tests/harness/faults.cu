// Kernels that are wrong on purpose. Each runs with 128 threads and 32 KB, on a buffer of 128 words.
#include "ptx/hopper.cuh"
#include "ptx/mma.cuh"

constexpr u32 BASE = 1024;
constexpr u64 DESCRIPTOR = 0x4000004000010000 + BASE / 16;

void start_product(float (&sums)[16]) {
  wgmma_fence();
  wgmma_shared<false, 32, false>(sums, DESCRIPTOR, DESCRIPTOR);
  wgmma_commit();
}

__global__ void reads_past_the_end(u32* words) { load_global<u32>(words + threadIdx.x + 1); }
__global__ void reads_misaligned(u32* words) { load_global<uint4>(words + 1); }
__global__ void writes_past_shared_memory(u32*) { store_shared<u32>(shared_base() + 32768, 0); }

__global__ void one_warp_skips_a_barrier(u32*) {
  if (threadIdx.x >= 32) __syncthreads();
}

__global__ void lanes_diverge(u32*) {
  if (threadIdx.x % 2) __syncwarp();
  else __ballot_sync(ALL_LANES, true);
}

__global__ void expects_bytes_that_never_come(u32*) {
  if (threadIdx.x == 0) mbarrier_init(BASE, 1), mbarrier_arrive_expecting(BASE, 16);
  __syncthreads();
  mbarrier_wait(BASE, 0);
}

__global__ void forgets_the_proxy_fence(u32*) {
  float sums[16];
  store_shared<u32>(BASE + 4 * threadIdx.x, 0);
  __syncthreads();
  start_product(sums);
  wgmma_wait<0>();
}

__global__ void overwrites_an_operand_in_use(u32*) {
  float sums[16];
  start_product(sums);
  store_shared<u32>(BASE, 0);
  wgmma_wait<0>();
}

__global__ void touches_sums_in_flight(u32*) {
  float sums[16];
  start_product(sums);
  sums[3] = 0;
  wgmma_wait<0>();
}

// These end without a fault, and would copy the buffer onto itself if they were right.
__global__ void reads_a_copy_before_its_wait(u32* words) {
  if (threadIdx.x % 4) return;
  cp_async(BASE + 4 * threadIdx.x, words + threadIdx.x, true);
  cp_async_commit();
  const u32 early = load_shared<u32>(BASE + 4 * threadIdx.x);
  cp_async_wait<0>();
  words[threadIdx.x] = early;
}

__global__ void forgets_a_barrier(u32* words) {
  store_shared(BASE + 4 * threadIdx.x, words[threadIdx.x]);
  __syncwarp();
  words[threadIdx.x ^ 32] = load_shared<u32>(BASE + 4 * (threadIdx.x ^ 32));
}
