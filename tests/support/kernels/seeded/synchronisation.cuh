// What synccheck covers, and kernels that hang.
#include "seeded.cuh"

// divergence; y = x[:100][::-1]
KERNEL barrier_inside_a_guard(const int* x, int* y, int n) {
  __shared__ int tile[256];
  if (T < n - 156) {
    tile[T] = x[T];
    WRONG(__syncthreads();)  // !
  }
  RIGHT(__syncthreads();)
  y[T] = T < 100 ? tile[99 - T] : 0;
}

// divergence; y = np.where(t % 2, x, -x)
KERNEL a_barrier_in_each_branch(const int* x, int* y, int* zeros) {
  if (T % 2) {
    y[T] = x[T];
    WRONG(__syncthreads();)  // !
    atomicAdd(zeros, 1);
  } else {
    atomicMax(zeros + 1, T);
    WRONG(__syncthreads();)  // !
    y[T] = -x[T];
  }
  RIGHT(__syncthreads();)
}

// divergence; block=96; y = [x[i::96].sum() for i in range(96)]
KERNEL barrier_in_a_loop_of_uneven_length(const int* x, int* y, int n) {
  int sum = 0;
  for (int i = T; i WRONG(+8) RIGHT(-T) < n; i += blockDim.x) {
    if (i < n) sum += x[i];
    __syncthreads();  // !
  }
  y[T] = sum;
}

// divergence; y = np.full(256, (x > 50).sum())
KERNEL counting_barrier_in_a_branch(const int* x, int* y) {
  int count = 0;
  WRONG(if (x[T] > 50)) count = __syncthreads_count(x[T] > 50);  // !
  y[T] = count;
}

// divergence; block=32; y = x[:32]
KERNEL lane_missing_from_its_own_mask(const int* x, int* y) {
  y[T] = x[T];
  __syncwarp(WRONG(0xffff) RIGHT(kAll));  // !
}

// divergence; block=32; y = np.full(32, x[0])
KERNEL mask_has_seven_digits(const int* x, int* y) {
  y[T] = __shfl_sync(WRONG(0xfffffff) RIGHT(0xffffffff), x[T], 0);  // !
}

// divergence|deadlock; block=32; y = np.full(16, x[0])
KERNEL full_mask_in_a_branch(const int* x, int* y) {
  int value = x[T];
  if (T < 16) value = __shfl_sync(WRONG(kAll) RIGHT(0xffff), value, 0);  // !
  __syncthreads();                                                       // !
  y[T] = value;
}

// divergence|deadlock; block=32; y = np.where(t[:32] < 16, 0xffff, x[16])
KERNEL halves_meet_at_different_collectives(const int* x, int* y) {
  if (T < 16) y[T] = __ballot_sync(WRONG(kAll) RIGHT(0xffff), x[T] > 0);  // !
  else y[T] = __shfl_sync(WRONG(kAll) RIGHT(0xffff0000), x[T], 16);       // !
}

// divergence; block=32; y = np.zeros(32)
KERNEL matrix_product_in_a_branch(const int* zeros, int* y) {
  int low = 0, high = 0;
  WRONG(if (T < 16))
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%2}, {%0, %1};"
               : "+r"(low), "+r"(high) : "r"(zeros[T]));  // !
  y[T] = low + high;
}

// deadlock; block=64; y = x[:64]
KERNEL named_barrier_counts_too_many(const int* x, int* y) {
  asm volatile("bar.sync 1, %0;" ::"n"(WRONG(128) RIGHT(64)));  // !
  y[T] = x[T];
}

// barrier; block=64; y = x[:64]
KERNEL named_barrier_counts_part_of_a_warp(const int* x, int* y, int n) {
  asm volatile("bar.sync 1, %0;" ::"r"(n / 4 WRONG(-16)));  // !
  y[T] = x[T];
}

// deadlock; block=64; y = x[:64]
KERNEL warps_wait_at_different_barriers(const int* x, int* y) {
  asm volatile("bar.sync %0, 64;" ::"r"(1 WRONG(+WARP)));  // !
  y[T] = x[T];
}

#define ARRIVE_AND_WAIT(at)                                                                    \
  asm volatile("{ .reg .pred p; mbarrier.arrive.shared.b64 _, [%0];\n"                         \
               "W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }" ::"r"(at) : "memory")

// barrier; block=64; y = x[:64]
KERNEL mbarrier_is_never_initialised(const int* x, int* y) {
  __shared__ unsigned long long barrier;
  unsigned at = __cvta_generic_to_shared(&barrier);
  RIGHT(if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 64;" ::"r"(at));)
  __syncthreads();
  ARRIVE_AND_WAIT(at);  // !
  y[T] = x[T];
}

// deadlock; block=64; y = x[:64]
KERNEL mbarrier_expects_too_many(const int* x, int* y) {
  __shared__ unsigned long long barrier;
  unsigned at = __cvta_generic_to_shared(&barrier);
  if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "n"(WRONG(65) RIGHT(64)));
  __syncthreads();
  ARRIVE_AND_WAIT(at);  // !
  y[T] = x[T];
}

// deadlock; grid=2, block=1; y = [2]
KERNEL lock_is_never_released(int* zeros, int* y) {
  while (atomicCAS(zeros, 0, 1)) {}  // !
  __threadfence();
  *y += 1;
  __threadfence();
  RIGHT(atomicExch(zeros, 0);)
}

// deadlock; block=64; y = [1]
KERNEL waits_for_a_flag_set_after_the_barrier(volatile int* zeros, int* y) {
  RIGHT(if (T == 32) *zeros = 1;)
  if (T == 0) while (*zeros == 0) {}  // !
  __syncthreads();                    // !
  WRONG(if (T == 32) *zeros = 1;)
  if (T == 0) y[0] = 1;
}

// bounds|race; grid=2, block=32, cluster=2; y = np.roll(t[:64], 32)
KERNEL block_exits_while_its_memory_is_read(int* y) {
  __shared__ int own[32];
  own[T] = I;
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  y[I] = ((int*)__cluster_map_shared_rank(own, blockIdx.x ^ 1))[T];  // !
  RIGHT(__cluster_barrier_arrive(), __cluster_barrier_wait();)
}

// deadlock; block=1; y = [1]
KERNEL counts_its_spins_for_ever(volatile int* zeros, int* y) {
  int spins = 1;
  RIGHT(*zeros = 1;)
  while (*zeros == 0) ++spins;  // !
  *y = spins;
}

// deadlock; grid=2, block=1; y = [1]
KERNEL backs_off_for_ever(int* zeros, int* y) {
  atomicAdd(zeros, 1);
  if (blockIdx.x == 0) return;
  for (int nap = 8; atomicAdd(zeros, 0) < WRONG(3) RIGHT(2); nap = min(2 * nap, 256)) __nanosleep(nap);  // !
  *y = 1;
}

// deadlock; block=64; y = x[:64]
KERNEL library_barrier_expects_too_many(const int* x, int* y) {
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (T == 0) init(&barrier, WRONG(128) RIGHT(64));
  __syncthreads();
  barrier.arrive_and_wait();  // !
  y[T] = x[T];
}

// deadlock; grid=2, block=1; y = [2]
KERNEL semaphore_is_never_released(int* zeros, int* y) {
  auto& semaphore = *(cuda::binary_semaphore<cuda::thread_scope_device>*)zeros;
  if (blockIdx.x) semaphore.acquire();  // !
  *y += 1;
  RIGHT(semaphore.release();)
}
