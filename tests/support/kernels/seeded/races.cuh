// What racecheck covers, and races in global memory.
#include "seeded.cuh"

// race; y = x[::-1]
KERNEL reads_before_the_barrier(const int* x, int* y) {
  __shared__ int tile[256];
  tile[T] = x[T];  // !
  RIGHT(__syncthreads();)
  y[T] = tile[255 - T];  // !
}

// race; block=64; y = x.reshape(4, 64).sum(0)[::-1]
KERNEL refills_a_tile_in_use(const int* x, int* y, int n) {
  __shared__ int tile[64];
  int sum = 0;
  for (int start = 0; start < n; start += 64) {
    tile[T] = x[start + T];  // !
    __syncthreads();
    sum += tile[63 - T];  // !
    RIGHT(__syncthreads();)
  }
  y[T] = sum;
}

// race; y = [x.sum()]
KERNEL tree_sum_without_barriers(const int* x, int* y) {
  __shared__ int sums[256];
  sums[T] = x[T];
  __syncthreads();
  for (int step = blockDim.x / 2; step; step /= 2) {
    if (T < step) sums[T] += sums[T + step];  // !
    RIGHT(__syncthreads();)
  }
  if (T == 0) y[0] = sums[0];
}

// race; block=32; y = [x[:32].sum()]
KERNEL warp_assumed_to_run_in_step(const int* x, int* y) {
  __shared__ int sums[32];
  sums[T] = x[T];
  __syncwarp();
  for (int step = blockDim.x / 2; step; step /= 2) {
    if (T < step) sums[T] += sums[T + step];  // !
    RIGHT(__syncwarp();)
  }
  if (T == 0) y[0] = sums[0];
}

// race; y = x.cumsum()
KERNEL scan_in_place(const int* x, int* y) {
  __shared__ int sums[256];
  sums[T] = x[T];
  for (int step = 1; step < blockDim.x; step *= 2) {
    __syncthreads();
    int before = T >= step ? sums[T - step] : 0;  // !
    RIGHT(__syncthreads();)
    sums[T] += before;  // !
  }
  y[T] = sums[T];
}

// race; y = np.bincount(x % 16)
KERNEL shared_histogram_without_atomics(const int* x, int* y) {
  __shared__ int bins[16];
  if (T < 16) bins[T] = 0;
  __syncthreads();
  WRONG(bins[x[T] % 16] += 1;) RIGHT(atomicAdd(&bins[x[T] % 16], 1);)  // !
  __syncthreads();
  if (T < 16) y[T] = bins[T];
}

// race; y = [x.sum()]
KERNEL counter_cleared_without_a_barrier(const int* x, int* y) {
  __shared__ int total;
  if (T == 0) total = 0;  // !
  RIGHT(__syncthreads();)
  atomicAdd(&total, x[T]);  // !
  __syncthreads();
  if (T == 0) y[0] = total;
}

// race; y = [x.sum()]
KERNEL counter_read_without_a_barrier(const int* x, int* y) {
  __shared__ int total;
  if (T == 0) total = 0;
  __syncthreads();
  atomicAdd(&total, x[T]);  // !
  RIGHT(__syncthreads();)
  if (T == 0) y[0] = total;  // !
}

// race; y = x - x[0]
KERNEL every_warp_writes_the_broadcast(const int* x, int* y) {
  __shared__ int first;
  if (WRONG(LANE) RIGHT(T) == 0) first = x[T];  // !
  __syncthreads();
  y[T] = x[T] - first;
}

// race; block=32; y = np.full(32, x[0])
KERNEL every_lane_writes_the_broadcast(const int* x, int* y) {
  __shared__ int first;
  RIGHT(if (T == 0)) first = x[T];  // !
  __syncwarp();
  y[T] = first;  // !
}

// race; y = x[t ^ 32]
KERNEL warp_barrier_between_warps(const int* x, int* y) {
  __shared__ int tile[256];
  tile[T] = x[T];  // !
  WRONG(__syncwarp();) RIGHT(__syncthreads();)
  y[T] = tile[T ^ 32];  // !
}

// race; y = x[t ^ 32]
KERNEL fence_in_place_of_a_barrier(const int* x, int* y) {
  __shared__ int tile[256];
  tile[T] = x[T];  // !
  WRONG(__threadfence_block();) RIGHT(__syncthreads();)
  y[T] = tile[T ^ 32];  // !
}

// race; shared=2048; y = x[::-1] + t[::-1]
KERNEL two_dynamic_arrays_are_one(const int* x, int* y) {
  extern __shared__ int keys[], values[];
  keys[T] = x[T];                    // !
  values[RIGHT(256 +) 255 - T] = T;  // !
  __syncthreads();
  y[T] = keys[255 - T] + values[RIGHT(256 +) T];
}

// race; grid=2, block=32, cluster=2; y = np.roll(t[:64], 32)
KERNEL block_barrier_in_a_cluster(int* y) {
  __shared__ int own[32];
  own[T] = 0;
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  own[T] = I;  // !
  WRONG(__syncthreads();) RIGHT(__cluster_barrier_arrive(), __cluster_barrier_wait();)
  y[I] = ((int*)__cluster_map_shared_rank(own, blockIdx.x ^ 1))[T];  // !
  __cluster_barrier_arrive(), __cluster_barrier_wait();
}

// async; y = x
KERNEL copy_read_before_its_wait(const int* x, int* y) {
  __shared__ int tile[256];
  unsigned to = __cvta_generic_to_shared(tile + T);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(x + T) : "memory");
  RIGHT(asm volatile("cp.async.wait_all;" ::: "memory");)
  __syncthreads();
  y[T] = tile[T];  // !
}

// race; grid=2, block=128; y = x
KERNEL index_ignores_the_block(const int* x, int* y) {
  y[WRONG(T) RIGHT(I)] = x[I];  // !
}

// race; y = x.reshape(8, 32)[:, 0]
KERNEL two_warps_write_one_result(const int* x, int* y) {
  if (LANE == 0) y[WRONG(0) RIGHT(WARP)] = x[T];  // !
}

// race; block=32; y = x[:1]
KERNEL lanes_write_one_result(const int* x, int* y) {
  RIGHT(if (T == 0)) y[0] = x[T];  // !
}

// race; grid=4, block=1; y = [x[:4].sum()]
KERNEL blocks_add_without_atomics(const int* x, int* y) {
  WRONG(*y += x[I];) RIGHT(atomicAdd(y, x[I]);)  // !
}

// race; y = np.bincount(x)
KERNEL global_histogram_without_atomics(const int* x, int* y) {
  WRONG(++y[x[T]];) RIGHT(atomicAdd(&y[x[T]], 1);)  // !
}

// race; grid=8, block=1; y = [x[:8].max()]
KERNEL maximum_by_test_and_store(const int* x, int* y) {
  WRONG(if (x[I] > *y) *y = x[I];) RIGHT(atomicMax(y, x[I]);)  // !
}

// race; grid=4, block=64; y = [x.sum()]
KERNEL first_block_clears_the_total(const int* x, int* y) {
  WRONG(if (I == 0) *y = 0;)  // !
  __syncthreads();
  atomicAdd(y, x[I]);  // !
}

// race; y = x[::-1]
KERNEL global_scratch_without_a_barrier(const int* x, int* zeros, int* y) {
  zeros[T] = x[T];  // !
  RIGHT(__syncthreads();)
  y[T] = zeros[255 - T];  // !
}

// race; grid=2, block=128; y = x[t ^ 64]
KERNEL block_barrier_taken_for_a_grid_barrier(const int* x, int* zeros, int* y) {
  zeros[I] = x[I];  // !
  __syncthreads();
  y[I] = zeros[I ^ WRONG(128) RIGHT(64)];  // !
}

// race; grid=4, block=64; y = x[1:] + x[:-1]
KERNEL stencil_in_place(int* x, int* y, int n) {
  int sum = I + 1 < n ? x[I] + x[I + 1] : 0;  // !
  __syncthreads();
  WRONG(x) RIGHT(y)[I] = sum;  // !
}

// race; grid=2, block=64; y = 2 * x
KERNEL stride_ignores_the_grid(const int* x, int* y, int n) {
  for (int i = I; i < n; i += blockDim.x RIGHT(*gridDim.x)) y[i] += 2 * x[i];  // !
}

// race; grid=4, block=1; y = [x[:4].sum()]
KERNEL counts_itself_done_before_it_writes(const int* x, int* zeros, int* y) {
  RIGHT(zeros[1 + I] = x[I]; __threadfence();)
  bool is_last = atomicAdd(zeros, 1) == gridDim.x - 1;
  WRONG(zeros[1 + I] = x[I];)  // !
  __threadfence();
  if (is_last) y[0] = zeros[1] + zeros[2] + zeros[3] + zeros[4];  // !
}

// race; grid=4, block=1; y = [x[:4].sum()]
KERNEL unlocks_too_early(const int* x, int* zeros, int* y) {
  while (atomicCAS(zeros, 0, 1)) {}
  __threadfence();
  RIGHT(*y += x[I]; __threadfence();)
  atomicExch(zeros, 0);
  WRONG(*y += x[I];)  // !
}

// race; grid=4, block=1; y = [x[:4].sum()]
KERNEL each_block_takes_its_own_lock(const int* x, int* zeros, int* y) {
  int* lock = zeros WRONG(+32 * I);
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *y += x[I];  // !
  __threadfence();
  atomicExch(lock, 0);
}

__device__ int scratch[256];

// race; grid=2, block=128; y = x[t ^ 127]
KERNEL device_array_taken_for_shared(const int* x, int* y) {
  int* own = scratch RIGHT(+128 * blockIdx.x);
  own[T] = x[I];  // !
  __syncthreads();
  y[I] = own[127 - T];  // !
}
