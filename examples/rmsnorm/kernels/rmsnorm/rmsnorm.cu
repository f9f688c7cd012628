// out = x / sqrt(mean(x^2) + eps) * weight, summed in fp32. A block owns one row.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <ptxwheel.cuh>

using Element = ELEMENT;
constexpr int WARPS = 8, THREADS = 32 * WARPS;
PTXWHEEL_EXPORT(threads, THREADS);

__device__ float block_sum(float value) {
  __shared__ float sums[WARPS];
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0.0f;
  for (float sum : sums) total += sum;
  return total;
}

__global__ void __launch_bounds__(THREADS)
rmsnorm(Element* out, const Element* x, const Element* weight, long long columns, float eps) {
  x += blockIdx.x * columns;
  out += blockIdx.x * columns;
  float squares = 0.0f;
  for (long long i = threadIdx.x; i < columns; i += THREADS) squares += float(x[i]) * float(x[i]);
  const float scale = rsqrtf(block_sum(squares) / columns + eps);
  for (long long i = threadIdx.x; i < columns; i += THREADS) {
    float gain = float(weight[i]);
    if (PTXWHEEL_CONSTANT(ADD_ONE)) gain += 1.0f;
    out[i] = Element(float(x[i]) * scale * gain);
  }
}
