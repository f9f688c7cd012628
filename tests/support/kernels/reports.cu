// Each faults in a block of 33 threads, given arrays of 32 numbers.
#include <cuda_fp16.h>

struct Params {
  int n;
  float* rows[2];
};

template <int N>
__global__ void fill(Params params) {
  params.rows[N][threadIdx.x] = N;
}
template __global__ void fill<1>(Params);

__global__ void copy(const float* x, float* y) {
  const float value = x[threadIdx.x];
  y[threadIdx.x] = value;
}

__device__ void add_one(__half* at) { atomicAdd(at, __float2half(1)); }

__global__ void count(__half* sums) { add_one(sums + threadIdx.x); }

__global__ void past_shared(float* y) {
  __shared__ float tile[32];
  tile[threadIdx.x] = y[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = tile[threadIdx.x ^ 1];
}

namespace tables {
__device__ float squares[32];
__device__ float* volatile chosen = squares;
}  // namespace tables

__global__ void past_device(float* y) { tables::squares[threadIdx.x] = y[threadIdx.x]; }

__global__ void past_device_by_pointer(float* y) { y[threadIdx.x] = tables::chosen[threadIdx.x]; }

__global__ void after_free(float* y) {
  volatile float* block = (float*)malloc(16);
  free((void*)block);
  *y = *block;
}

__global__ void past_malloc(float* y) { *y = ((volatile float*)malloc(16))[4]; }

__global__ void racing(float* y) {
  __shared__ float tile[64];
  tile[threadIdx.x] = y[threadIdx.x];
  y[threadIdx.x] = tile[threadIdx.x / 2];
}

__global__ void unwritten(float* y) {
  __shared__ volatile float tile[64];
  const float unset = tile[threadIdx.x];
  y[threadIdx.x] += unset;
}

__global__ void textured(cudaTextureObject_t picture, float* y) { *y = tex1Dfetch<float>(picture, 0); }
