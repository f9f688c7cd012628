// What memcheck covers, and overruns that stay inside valid memory.
#include "seeded.cuh"

// bounds; grid=3, block=100; y = 2 * x
KERNEL no_guard(const int* x, int* y, int n) {
  RIGHT(if (I >= n) return;)
  y[I] = 2 * x[I];  // !
}

// bounds; grid=3, block=100; y = t
KERNEL guard_off_by_one(int* y, int n) {
  if (I WRONG(<=) RIGHT(<) n) y[I] = I;  // !
}

// bounds; y = np.diff(x, prepend=0)
KERNEL stencil_before_the_start(const int* x, int* y) {
  y[T] = x[T] - (RIGHT(T == 0 ? 0 :) x[T - 1]);  // !
}

// bounds; y = x[::-1]
KERNEL reversed_off_by_one(const int* x, int* y, int n) {
  y[T] = x[n RIGHT(-1) - T];  // !
}

// bounds; block=128; y = x
KERNEL vectors_counted_as_elements(const int* x, int* y, int n) {
  if (T < n RIGHT(/ 4)) ((int4*)y)[T] = ((const int4*)x)[T];  // !
}

// bounds; block=(32, 8); y = x.reshape(8, 32).T
KERNEL transposed_with_the_wrong_stride(const int* x, int* y) {
  y[threadIdx.x * WRONG(blockDim.x) RIGHT(blockDim.y) + threadIdx.y] = x[threadIdx.y * 32 + T];  // !
}

// bounds; y = x
KERNEL bytes_counted_as_elements(const int* x, int* y) {
  y[T] = *(x + T WRONG(*sizeof(int)));  // !
}

// bounds; y = np.bincount(x + 156, minlength=256)
KERNEL histogram_bin_too_high(const int* x, int* y) {
  atomicAdd(&y[x[T] + WRONG(200) RIGHT(156)], 1);  // !
}

// bounds; y = np.roll(x, 1)
KERNEL negative_remainder(const int* x, int* y, int n) {
  y[T] = x[(T - 1 RIGHT(+n)) % n];  // !
}

// bounds; y = x
KERNEL offset_overflows_32_bits(const int* x, int* y, int n) {
  WRONG(unsigned) RIGHT(long long) back = -n;
  y[T] = (x + n)[back + T];  // !
}

// bounds; y = x
KERNEL optional_pointer_is_null(const int* x, const int* null, int* y) {
  y[T] = x[T] + (RIGHT(!null ? 0 :) null[T]);  // !
}

// bounds; y = x
KERNEL read_only_cache_past_the_end(const int* x, int* y, int n) {
  y[T] = __ldg(x + WRONG(n) RIGHT(0) + T);  // !
}

// bounds; y = x
KERNEL writes_its_input(const int* read_only, int* y) {
  y[T] = read_only[T];
  WRONG(const_cast<int*>(read_only)[T] = 0;)  // !
}

// bounds; y = t
KERNEL use_after_free(int* freed, int* fresh, int* y) {
  volatile int* buffer = WRONG(freed) RIGHT(fresh);
  buffer[T] = T;  // !
  y[T] = buffer[T];
}

// bounds; block=64; y = np.ones(64)
KERNEL reads_into_the_next_argument(const int* row0, const int* row1, int* y) {
  y[T] = row0[T WRONG(+1)] + row1[T] + 1;  // !
}

// bounds; block=64; y = np.zeros(64)
KERNEL writes_into_the_next_argument(int* row0, const int* row1, int* y) {
  y[T] = row1[T];
  __syncthreads();
  row0[T WRONG(+1)] = T;  // !
}

// bounds; block=64; y = np.ones(64)
KERNEL reads_into_the_previous_argument(const int* row0, const int* row1, int* y) {
  y[T] = row0[T] + row1[T WRONG(-1)] + 1;  // !
}

// bounds; block=1; y = [1]
KERNEL pointer_walks_into_the_next_argument(const int* row0, const int* row1, int* y, int n) {
  int sum = 1 + row1[0];
#pragma unroll 1
  for (const int* p = row0; p WRONG(<=) RIGHT(<) row0 + n / 4; ++p) sum += *p;  // !
  y[0] = sum;
}

__device__ int table[64], next_table[64];

// bounds; block=64; y = 2 * t[:64]
KERNEL past_a_device_array(int* y) {
  next_table[T] = T;
  table[T WRONG(+1)] = T;  // !
  __syncthreads();
  y[T] = table[T] + next_table[T];
}

__constant__ int weights[4] = {1, 2, 3, 4}, biases[4] = {5, 5, 5, 5};

// bounds; y = t % 4 + 6
KERNEL past_a_constant_array(int* y) {
  y[T] = weights[T % WRONG(5) RIGHT(4)] + biases[T % 4];  // !
}

// bounds; y = x[::-1]
KERNEL shared_array_too_small(const int* x, int* y) {
  __shared__ int tile[WRONG(128) RIGHT(256)];
  tile[T] = x[T];  // !
  __syncthreads();
  y[T] = tile[255 - T];
}

// bounds; shared=512; y = x[::-1]
KERNEL dynamic_shared_too_small(const int* x, int* y) {
  extern __shared__ char bytes[];
  auto* tile = (WRONG(int) RIGHT(short)*)bytes;
  tile[T] = x[T];  // !
  __syncthreads();
  y[T] = tile[255 - T];
}

// bounds; y = np.roll(x, -1) + t[::-1]
KERNEL reads_into_the_next_shared_array(const int* x, int* y) {
  __shared__ int first[256], second[256];
  first[T] = x[T];
  second[T] = T;
  __syncthreads();
  y[T] = first[(T + 1) RIGHT(% 256)] + second[255 - T];  // !
}

// bounds; y = np.roll(x, 1) + t[::-1]
KERNEL reads_into_the_previous_shared_array(const int* x, int* y) {
  __shared__ int first[256], second[256];
  first[T] = T;
  second[T] = x[T];
  __syncthreads();
  y[T] = first[255 - T] + second[(T - 1) RIGHT(&255)];  // !
}

// bounds; y = x.reshape(16, 16).T.ravel() + t[::-1]
KERNEL padded_stride_in_an_unpadded_tile(const int* x, int* y) {
  __shared__ int tile[16 * WRONG(16) RIGHT(17)], after[256];
  tile[T / 16 * 17 + T % 16] = x[T];  // !
  __syncthreads();
  after[T] = T;
  __syncthreads();
  y[T] = tile[T % 16 * 17 + T / 16] + after[255 - T];
}

__device__ __noinline__ int sum_of(const int* values, int count) {
  int sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += values[i];  // ! helper_reads_past_a_shared_array
  return sum;
}

// bounds; block=32; y = [x[:32].sum() + t[1:33].sum()]
KERNEL helper_reads_past_a_shared_array(const int* x, int* y) {
  __shared__ int first[32], second[32];
  first[T] = x[T];
  second[T] = T + 1;
  __syncthreads();
  if (T == 0) y[0] = sum_of(first, WRONG(33) RIGHT(32)) + sum_of(second, 32);
}

// bounds; block=1; y = [(x[:64] % 8 == x[0] % 8).sum()]
KERNEL past_a_local_array(const int* x, int* y) {
  int counts[8] = {};
  for (int i = 0; i < 64; ++i) ++counts[x[i] % WRONG(64) RIGHT(8)];  // !
  y[0] = counts[x[0] % 8];
}

// bounds; y = x[t % 8] + x[8 + t % 8]
KERNEL reads_into_the_next_local_array(const int* x, int* y) {
  int first[8], second[8];
  for (int i = 0; i < 8; ++i) first[i] = x[i], second[i] = x[8 + i];
  y[T] = first[T % WRONG(9) RIGHT(8)] + second[T % WRONG(9) RIGHT(8)];  // !
}

// bounds; block=4; y = [7] * 4
KERNEL past_a_block_from_malloc(int* y, int n) {
  volatile int* block = (int*)malloc(n RIGHT(*sizeof(int)));
  block[n / 4] = 7;  // !
  y[T] = block[n / 4];
  free((void*)block);
}

// bounds; block=4; y = t[:4]
KERNEL use_after_free_in_the_kernel(int* y) {
  volatile int* block = (int*)malloc(16);
  block[0] = T;
  WRONG(free((void*)block);)
  y[T] = block[0];  // !
  RIGHT(free((void*)block);)
}

// bounds; block=1; y = [1]
KERNEL double_free(int* y) {
  volatile int* block = (int*)malloc(16);
  y[0] = block[0] = 1;
  free((void*)block);
  WRONG(free((void*)block);)  // !
}

// bounds; block=1; y = [1]
KERNEL frees_the_middle_of_a_block(int* y) {
  volatile int* block = (int*)malloc(16);
  y[0] = block[0] = 1;
  free((void*)(block WRONG(+1)));  // !
}

// bounds; block=64; y = x
KERNEL asynchronous_copy_past_the_end(const int* x, int* y) {
  __shared__ int4 tile[64];
  unsigned to = __cvta_generic_to_shared(tile + T);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(x + 4 * T WRONG(+4)));  // !
  asm volatile("cp.async.wait_all;" ::: "memory");
  ((int4*)y)[T] = tile[T];
}

// bounds; grid=2, block=32, cluster=2; y = np.roll(t[:64], 32)
KERNEL rank_outside_the_cluster(int* y) {
  __shared__ int own[32];
  own[T] = I;
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  y[I] = ((int*)__cluster_map_shared_rank(own, (blockIdx.x + 1) RIGHT(% 2)))[T];  // !
  __cluster_barrier_arrive(), __cluster_barrier_wait();
}

// alignment; block=32; y = x[4:132]
KERNEL misaligned_vector_load(const int* x, int* y) {
  ((int4*)y)[T] = ((const int4*)(x + WRONG(1) RIGHT(4)))[T];  // !
}

// alignment; block=32, shared=512; y = t[31::-1]
KERNEL doubles_after_an_odd_count_of_ints(int* y, int n) {
  extern __shared__ char bytes[];
  double* sums = (double*)(bytes + 4 * (n / WRONG(80) RIGHT(64)));
  sums[T] = T;  // !
  __syncthreads();
  y[T] = sums[31 - T];
}

// alignment; y = [0, 0, 256]
KERNEL misaligned_atomic(int* y) {
  atomicAdd((unsigned long long*)(y + WRONG(1) RIGHT(2)), 1);  // !
}

// assert; y = x
KERNEL failed_assertion(const int* x, int* y) {
  assert(x[T] < WRONG(50) RIGHT(100));  // !
  y[T] = x[T];
}

// trap; y = x
KERNEL reaches_a_trap(const int* x, int* y) {
  if (x[T] > WRONG(50) RIGHT(100)) __trap();  // !
  y[T] = x[T];
}
