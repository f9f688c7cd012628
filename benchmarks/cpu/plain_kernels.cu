// Kernels of the kinds that most authors write, for timing the CPU device.
constexpr int TILE = 16;

extern "C" __global__ void saxpy(const float* x, float* y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    y[i] = 2 * x[i] + y[i];
}

extern "C" __global__ void naive_product(const float* a, const float* b, float* c, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / n, column = i % n;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
  c[i] = sum;
}

extern "C" __global__ void tiled_product(const float* a, const float* b, float* c, int n) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  const int x = threadIdx.x % TILE, y = threadIdx.x / TILE;
  const int row = blockIdx.x / (n / TILE) * TILE + y, column = blockIdx.x % (n / TILE) * TILE + x;
  float sum = 0;
  for (int start = 0; start < n; start += TILE) {
    left[y][x] = a[row * n + start + x], right[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < TILE; ++k) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

extern "C" __global__ void rms_norm(const float* x, float* y, int n) {
  __shared__ float sums[32];
  x += blockIdx.x * n, y += blockIdx.x * n;
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i] * x[i];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += sums[warp];
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i] * rsqrtf(sum / n);
}

extern "C" __global__ void stencil(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / n, column = i % n;
  if (row && column && row < n - 1 && column < n - 1) y[i] = x[i - 1] + x[i + 1] + x[i - n] + x[i + n];
}
