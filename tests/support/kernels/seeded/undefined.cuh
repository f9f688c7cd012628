// What initcheck covers, and values that were never written in registers, shared and local memory.
#include "seeded.cuh"

// uninitialised; block=1; y = [x.sum()]
KERNEL sum_starts_unset(const float* f, int* y, int n) {
  float sum RIGHT(= 0);
  for (int i = 0; i < n; ++i) sum += f[i];
  y[0] = sum;  // !
}

// uninitialised; block=1; y = [x.max()]
KERNEL maximum_starts_unset(const float* f, int* y, int n) {
  float most RIGHT(= 0);
  for (int i = 0; i < n; ++i) most = fmaxf(most, f[i]);
  y[0] = most;  // !
}

// uninitialised; y = np.where(t < 100, x, 0)
KERNEL set_on_one_path(const int* x, int* y, int n) {
  int value RIGHT(= 0);
  if (T < n - 156) value = x[T];
  y[T] = value;  // !
}

// uninitialised; block=32; y = [x[:20].sum()]
KERNEL idle_lanes_join_a_sum_unset(const int* x, int* y, int n) {
  int value RIGHT(= 0);
  if (T < n - 236) value = x[T];
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(kAll, value, step);
  if (T == 0) y[0] = value;  // !
}

// uninitialised; y = np.where(np.isin(t, x), t, x[0])
KERNEL search_finds_no_index(const int* x, int* y, int n) {
  long long index RIGHT(= 0);
  for (int i = 0; i < n; ++i) if (x[i] == T) index = i;
  y[T] = x[index];  // !
}

// uninitialised; block=64; y = [x[:32].sum(), x[32:40].sum()]
KERNEL shuffles_from_lanes_that_returned(const int* x, int* y) {
  WRONG(if (T >= 40) return;)
  int value = T < 40 ? x[T] : 0;
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(kAll, value, step);
  if (LANE == 0) y[WARP] = value;  // !
}

// uninitialised; block=32; y = [x[:16].sum()]
KERNEL shuffles_from_outside_the_mask(const int* x, int* y) {
  if (T < 16) {
    int value = x[T];
    for (int step = WRONG(16) RIGHT(8); step; step /= 2) value += __shfl_down_sync(0xffff, value, step);
    if (T == 0) y[0] = value;  // !
  }
}

// uninitialised; y = [x[:100].max()]
KERNEL unset_shared_through_fmaxf(const float* f, int* y, int n) {
  __shared__ float most[256];
  if (T < n - 156) most[T] = f[T];
  RIGHT(else most[T] = 0;)
  for (int step = 128; step; step /= 2) {
    __syncthreads();
    if (T < step) most[T] = fmaxf(most[T], most[T + step]);
  }
  if (T == 0) y[0] = most[0];  // !
}

// uninitialised; y = [x.max()]
KERNEL unset_shared_through_atomic_max(const int* x, int* y) {
  __shared__ int most;
  RIGHT(if (T == 0) most = 0;)
  __syncthreads();
  atomicMax(&most, x[T]);  // !
  __syncthreads();
  if (T == 0) y[0] = most;  // !
}

// uninitialised; block=32; y = np.bincount(x[:32] % 64, minlength=64)
KERNEL half_the_bins_are_cleared(const int* x, int* y) {
  __shared__ int bins[64];
  bins[T] = 0;
  RIGHT(bins[T + 32] = 0;)
  __syncthreads();
  atomicAdd(&bins[x[T] % 64], 1);  // !
  __syncthreads();
  y[T] = bins[T], y[T + 32] = bins[T + 32];  // !
}

// uninitialised; y = x + np.append(x[1:], 0)
KERNEL halo_is_never_loaded(const int* x, int* y) {
  __shared__ int tile[257];
  tile[T] = x[T];
  RIGHT(if (T == 0) tile[256] = 0;)
  __syncthreads();
  y[T] = tile[T] + tile[T + 1];  // !
}

// uninitialised; y = [x.sum()]
KERNEL sums_more_warps_than_there_are(const int* x, int* y) {
  __shared__ int sums[32];
  int sum = __reduce_add_sync(kAll, x[T]);
  if (LANE == 0) sums[WARP] = sum;
  __syncthreads();
  if (WARP) return;
  sum = __reduce_add_sync(kAll, RIGHT(T >= blockDim.x / 32 ? 0 :) sums[T]);
  if (T == 0) y[0] = sum;  // !
}

// uninitialised; y = x
KERNEL branches_on_an_unset_flag(const int* x, int* y) {
  __shared__ int found;
  RIGHT(if (T == 0) found = 0;)
  __syncthreads();
  if (x[T] > 1000) found = x[T];
  __syncthreads();
  if (found == 0) y[T] = x[T];  // !
}

// uninitialised; y = x[:100]
KERNEL gathers_by_unset_indices(const int* x, int* y, int n) {
  __shared__ unsigned char indices[256];
  if (T < n - 156) indices[T] = T;
  __syncthreads();
  if (T < WRONG(128) RIGHT(100)) y[T] = x[indices[T]];  // !
}

// uninitialised; y = [(f[:100] * f[:100]).sum()]
KERNEL garbage_times_zero(const float* f, int* y, int n) {
  __shared__ float tile[128];
  if (T < WRONG(100) RIGHT(128)) tile[T] = f[T];
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < n / 2; ++i) sum += tile[i] * (i < 100 ? f[i] : 0.f);
  if (T == 0) y[0] = sum;  // !
}

// uninitialised; grid=2, block=128; y = np.tile(x[127::-1], 2)
KERNEL only_the_first_block_fills_shared(const int* x, int* y) {
  __shared__ int tile[128];
  if (WRONG(I) RIGHT(T) < 128) tile[T] = x[T];
  __syncthreads();
  y[I] = tile[127 - T];  // !
}

// uninitialised; block=1; y = np.bincount(x % 8)
KERNEL local_counts_start_unset(const int* x, int* y, int n) {
  int counts[8] RIGHT(= {});
  for (int i = 0; i < n; ++i) ++counts[x[i] % 8u];
  for (int i = 0; i < 8; ++i) y[i] = counts[i];  // !
}

// uninitialised; y = x[t % 8]
KERNEL local_array_filled_in_part(const int* x, int* y, int n) {
  int window[8];
  for (int i = 0; i < n / 32 WRONG(-1); ++i) window[i] = x[i];
  y[T] = window[T % 8];  // !
}

// uninitialised; y = x
KERNEL adds_into_new_memory(const int* x, int* fresh, int* y) {
  RIGHT(fresh[T] = 0;)
  __syncthreads();
  fresh[T] += x[T];  // !
  __syncthreads();
  y[T] = fresh[T];  // !
}

// uninitialised; y = [x.sum()]
KERNEL atomics_on_new_memory(const int* x, int* fresh, int* y) {
  RIGHT(if (T == 0) *fresh = 0;)
  __syncthreads();
  atomicAdd(fresh, x[T]);  // !
  __syncthreads();
  if (T == 0) y[0] = *fresh;  // !
}

// uninitialised; y = 2 * x[::-1]
KERNEL workspace_written_in_part(const int* x, int* fresh, int* y, int n) {
  if (T < n WRONG(-1)) fresh[T] = x[T];
  __syncthreads();
  y[T] = 2 * fresh[255 - T];  // !
}

// uninitialised; y = x[::-1]
KERNEL result_copied_from_new_memory(const int* x, int* fresh, int* y) {
  fresh[T WRONG(/ 2 * 2)] = x[T WRONG(/ 2 * 2)];
  __syncthreads();
  y[T] = fresh[255 - T];  // !
}

// uninitialised; y = [x.max()]
KERNEL new_memory_through_fmaxf(const float* f, float* fresh, int* y, int n) {
  if (T < n WRONG(-1)) fresh[T] = f[T];
  __syncthreads();
  float most = 0;
  for (int i = 0; i < n; ++i) most = fmaxf(most, fresh[i]);
  if (T == 0) y[0] = most;  // !
}

// uninitialised; block=4; y = x[:4]
KERNEL malloc_taken_for_calloc(const int* x, int* y) {
  volatile int* block = (int*)malloc(16);
  RIGHT(block[1] = 0;)
  block[0] = x[T];
  y[T] = block[0] + block[1];  // !
  free((void*)block);
}

struct Item {
  int key, count;
};

// uninitialised; y = x[::-1] + 1
KERNEL field_is_never_set(const int* x, int* y) {
  __shared__ Item items[256];
  items[T].key = x[T];
  RIGHT(items[T].count = 1;)
  __syncthreads();
  Item item = items[255 - T];
  y[T] = item.key + item.count;  // !
}

// uninitialised; block=32; y = np.full(32, 16)
KERNEL matrix_product_of_a_half_filled_tile(int* y) {
  __shared__ int4 tile[8];
  if (T < WRONG(16) RIGHT(32)) ((int*)tile)[T] = 0x01010101;
  __syncwarp();
  int bytes, low = 0, high = 0;
  unsigned row = __cvta_generic_to_shared(tile + T % 8);
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(bytes) : "r"(row) : "memory");
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%2}, {%0, %1};"
      : "+r"(low), "+r"(high) : "r"(bytes));
  y[T] = low;  // !
}

// uninitialised; block=128; y = np.full(128, 16)
KERNEL wgmma_of_a_half_filled_tile(int* y) {
  constexpr unsigned kOnes = 0x3c003c00;
  __shared__ __align__(128) unsigned tile[64];
  if (T < WRONG(32) RIGHT(64)) tile[T] = kOnes;
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  const unsigned long long descriptor = __cvta_generic_to_shared(tile) >> 4 | 8 << 16 | 16ull << 32;
  float sums[4];
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %4, %4, %4}, %5, 0, 1, 1, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3]) : "r"(kOnes), "l"(descriptor) : "memory");
  y[T] = sums[0];  // !
}

// uninitialised; block=128; y = x[:128]
KERNEL bulk_store_of_a_half_filled_tile(const int* x, int* y) {
  __shared__ __align__(16) int tile[128];
  if (T < WRONG(64) RIGHT(128)) tile[T] = x[T];
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (T) return;
  const unsigned from = __cvta_generic_to_shared(tile);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;" ::"l"(y), "r"(from));  // !
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}
