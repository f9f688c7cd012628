// The parts of CUDA C++ that need more than arithmetic. test_language.py says what each must give.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cassert>

#define KERNEL extern "C" __global__ void

__device__ void put(float* out, int index) {
  out[index] = 1;  // the line that faults
}

KERNEL unguarded(float* out) { put(out, (blockIdx.x * 8 + threadIdx.y) * 8 + threadIdx.x); }

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

struct Triple {
  char small;
  double wide;
  int rest[3];
};

__device__ __noinline__ Triple rotate(Triple given, int* counter) {
  ++*counter;
  return {char(given.rest[given.small % 3]), given.wide * 2, {given.small, 0, 0}};
}

struct Shape {
  __device__ virtual int corners() const = 0;
};
struct Triangle : Shape {
  __device__ int corners() const override { return 3; }
};
struct Square : Shape {
  __device__ int corners() const override { return 4; }
};

__device__ __noinline__ int twice(int x) { return 2 * x; }
__device__ __noinline__ int negated(int x) { return -x; }
__device__ int (*functions[])(int) = {twice, negated};
__device__ __noinline__ int corners_of(const Shape& shape) { return shape.corners(); }

KERNEL calls(int* out) {
  const int t = threadIdx.x;
  int counter = 0;
  const Triple made = rotate({char(t), t + 0.5, {10, 20, 30}}, &counter);
  const Triangle triangle;
  const Square square;
  int* own = out + 5 * t;
  own[0] = fibonacci(t % 12), own[1] = made.small + counter, own[2] = made.wide, own[3] = functions[t % 2](t);
  own[4] = corners_of(t % 3 ? static_cast<const Shape&>(square) : triangle);
}

__constant__ float weights[4] = {1, 2, 3, 4};
__device__ int table[3] = {5, 6, 7};
__device__ int* middle = &table[1];
__device__ unsigned launches;

__device__ __noinline__ float read_generic(const float* any) { return *any; }

KERNEL spaces(float* out) {
  __shared__ float fixed[64];
  extern __shared__ float sized[];
  float own[8];
  const int t = threadIdx.x;
  for (int i = 0; i < 8; ++i) own[i] = i * t;
  fixed[t] = t, sized[t] = 100 * t;
  __syncthreads();
  const float* places[] = {&fixed[63 - t], &sized[63 - t], &own[t % 8], &weights[t % 4]};
  const float* place = places[t % 4];
  out[t] = read_generic(place) + *middle + __isShared(place) + 2 * __isLocal(place) + 4 * __isConstant(place);
  if (t == 0) out[64] = ++launches;
}

KERNEL atomics(int* words, float* sum, double* wide_sum, __half* half_sum, unsigned long long* largest) {
  __shared__ int histogram[4];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (threadIdx.x < 4) histogram[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&histogram[i % 4], 1);
  __syncthreads();
  if (threadIdx.x < 4) atomicAdd(&words[threadIdx.x], histogram[threadIdx.x]);
  atomicMin(&words[4], -i), atomicXor(&words[5], i), atomicInc(reinterpret_cast<unsigned*>(&words[6]), 99);
  atomicAdd(sum, 0.5f), atomicAdd(wide_sum, double(i)), atomicMax(largest, static_cast<unsigned long long>(i) << 33);
  if (i < 1000) atomicAdd(half_sum, __float2half(1));
}

// Lanes of one warp compete for the lock, so each must make progress by itself.
KERNEL locked(int* lock, volatile int* total) {
  __shared__ int own_lock, own_total;
  if (threadIdx.x == 0) own_lock = own_total = 0;
  __syncthreads();
  while (atomicCAS(&own_lock, 0, 1)) {}
  __threadfence_block();
  own_total += 1;
  __threadfence_block();
  atomicExch(&own_lock, 0);
  __syncthreads();
  if (threadIdx.x) return;
  while (atomicCAS(lock, 0, 1)) __nanosleep(10);
  *total = *total + own_total;
  __threadfence();
  atomicExch(lock, 0);
}

// Each block waits for the one after it, which has not started yet.
KERNEL chain(volatile int* flags) {
  if (blockIdx.x + 1 < gridDim.x)
    while (!flags[blockIdx.x + 1]) {}
  flags[blockIdx.x] = flags[blockIdx.x + 1] + 1;
}

KERNEL warps(unsigned* out) {
  const unsigned t = threadIdx.x;
  unsigned* own = out + 10 * t;
  own[0] = __shfl_up_sync(~0u, t, 3, 8), own[1] = __shfl_down_sync(~0u, t, 3, 16), own[2] = __shfl_sync(~0u, t, 9, 4);
  own[3] = __ballot_sync(~0u, t % 3 == 0), own[4] = __match_any_sync(~0u, t / 5), own[5] = __reduce_add_sync(~0u, t);
  // The two halves meet at different instructions.
  if (t % 2) own[6] = __shfl_xor_sync(~0u, 100 + fibonacci(t % 3), 1);
  else own[6] = __shfl_xor_sync(~0u, t, 1) + table[0];
  for (unsigned i = 0; i < t % 4; ++i) own[7] += __activemask() >> 28;
  own[8] = __activemask();
  own[9] = __syncthreads_count(t < 5) + __syncthreads_or(t == 40) + 10 * __syncthreads_and(t < 40);
}

KERNEL choose(int* out) {
  switch (threadIdx.x) {
    case 0: out[0] = fibonacci(3); break;
    case 1: out[1] = twice(7); break;
    case 2: out[2] = negated(7);
    case 3: out[threadIdx.x] += 1; break;
    case 4: out[4] = table[2]; break;
    case 5: out[5] = *middle; break;
    default: return;
  }
}

KERNEL prints(const char* name) {
  printf("%d %5.2f %s %llx %c|%-4u|%e 100%%\n", int(threadIdx.x) - 1, 2.5f, name, 1ull << 40, 'x', 7u, 1e-3);
}

KERNEL asserts(int limit) { assert(threadIdx.x < limit); }

KERNEL allocates(int** blocks, int count) {
  int* own = blocks[threadIdx.x] = static_cast<int*>(malloc(count * sizeof(int)));
  for (int i = 0; own && i < count; ++i) own[i] = i + threadIdx.x;
}

KERNEL frees(int** blocks, int index, int* out) {
  out[threadIdx.x] = blocks[threadIdx.x][index];
  free(blocks[threadIdx.x]);
}

template <class T> __device__ void mathematics(const T* in, T* out) {
  const T x = in[threadIdx.x];
  const T results[] = {sin(x * 1000), exp(x), log(x), pow(x, T(1.7)), erf(x), atan2(x, T(2)), cbrt(x), fmod(x, T(0.3)),
                       tgamma(x), tanh(x), 1 / x, rsqrt(x)};
  for (int i = 0; i < 12; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

KERNEL float_functions(const float* in, float* out) { mathematics(in, out); }
KERNEL double_functions(const double* in, double* out) { mathematics(in, out); }

KERNEL narrow_types(const float* in, float* out) {
  const float x = in[threadIdx.x];
  const __half2 pair = __floats2half2_rn(x, -x);
  const __nv_bfloat16 brain = __float2bfloat16(x);
  float* own = out + 5 * threadIdx.x;
  own[0] = __high2float(__hfma2(pair, pair, pair)), own[1] = __half2float(hexp(__low2half(pair)) / __float2half(3));
  own[2] = __bfloat162float(brain * brain + brain), own[3] = float(__nv_fp8_e4m3(x)), own[4] = __hbgt2(pair, __hneg2(pair));
}

KERNEL endless(volatile unsigned* count) {
  for (;;) *count = *count + 1;
}

// The wait has a barrier in it, and the flag comes from a block that has not started.
KERNEL semaphore(int* flag) {
  int seen = 0;
  if (blockIdx.x) atomicExch(flag, 1);
  else
    while (__syncthreads_and(seen != 1))
      if (!threadIdx.x) seen = *static_cast<volatile int*>(flag);
}

// Old code, which counts on lanes being together again after a loop.
KERNEL volatile_sum(const int* in, int count, int* out) {
  __shared__ int storage[32];
  volatile int* sums = storage;
  const int t = threadIdx.x;
  sums[t] = 0;
#pragma unroll 1
  for (int i = t; i < count; i += 32) sums[t] = sums[t] + in[i];
  if (t < 16)
    for (int step = 16; step; step /= 2) sums[t] = sums[t] + sums[t + step];
  if (!t) *out = sums[0];
}

KERNEL returns_early(const int* in, int count, int* out) {
  __shared__ int staged[64], largest;
  const int t = threadIdx.x;
  if (t >= count) return void(out[t] = 0);
  staged[t] = in[t], largest = 0;
  __syncthreads();
  for (int old = largest, assumed = old + 1; old != assumed;) old = atomicCAS(&largest, assumed = old, max(old, t));
  __syncthreads();
  out[t] = staged[count - 1 - t] + largest;
}
