// One instruction each, on given registers and shared memory, as in the recordings of an H100.
#include "ptx/hopper.cuh"
#include "ptx/mma.cuh"

constexpr u32 BASE = 1024, IMAGE_BYTES = 32768, BARRIER = BASE + IMAGE_BYTES;

struct Probe {
  TensorMap map;
  const u32 *image, *registers;  // the latter as [thread][register]
  u32* out;
  u64 a, b;  // descriptors, or the column and row of a copy

  void fill() const {
    for (u32 i = threadIdx.x; i < IMAGE_BYTES / 4; i += blockDim.x) store_shared(BASE + 4 * i, image[i]);
    if (threadIdx.x == 0) mbarrier_init(BARRIER, 1);
    fence_async_proxy();
    __syncthreads();
  }

  void dump(u32 words) const {
    __syncthreads();
    for (u32 i = threadIdx.x; i < words; i += blockDim.x) out[i] = load_shared<u32>(BASE + 4 * i);
  }

  template <class T, int N> T (&result() const)[N] { return reinterpret_cast<T(*)[N]>(out)[threadIdx.x]; }

  // Sets the sums to the last four of the thread's registers, and returns the first.
  const u32* start_sums(int count) const {
    const u32* own = registers + count * threadIdx.x;
    for (int i = 0; i < 4; ++i) result<u32, 4>()[i] = own[count - 4 + i];
    return own;
  }
};

__global__ void mma_k16_f16(Probe p) {
  const u32* r = p.start_sums(10);
  mma_k16<false>(p.result<float, 4>(), r, r[4], r[5]);
}

__global__ void mma_k16_bf16(Probe p) {
  const u32* r = p.start_sums(10);
  mma_k16<true>(p.result<float, 4>(), r, r[4], r[5]);
}

__global__ void mma_k8_f16(Probe p) {
  const u32* r = p.start_sums(7);
  mma_k8(p.result<float, 4>(), r[0], r[1], r[2]);
}

__global__ void ldmatrix(Probe p) {
  p.fill();
  load_matrices(p.result<u32, 4>(), BASE + p.registers[threadIdx.x]);
}

__global__ void ldmatrix_trans(Probe p) {
  p.fill();
  load_matrices_transposed(p.result<u32, 4>(), BASE + p.registers[threadIdx.x]);
}

__global__ void stmatrix(Probe p) {
  p.fill();
  const u32* r = p.registers + 5 * threadIdx.x;
  store_matrices(BASE + r[0], {r[1], r[2], r[3], r[4]});
  p.dump(256);
}

__global__ void wgmma_ss(Probe p) {
  p.fill();
  wgmma_fence();
  wgmma_shared<false, 128, false>(p.result<float, 64>(), p.a + BASE / 16, p.b + BASE / 16);
  wgmma_commit();
  wgmma_wait<0>();
}

__global__ void wgmma_rs_trans_b(Probe p) {
  p.fill();
  wgmma_fence();
  wgmma_registers<false, 128>(p.result<float, 64>(), p.registers + 4 * threadIdx.x, p.b + BASE / 16);
  wgmma_commit();
  wgmma_wait<0>();
}

__global__ void tma_load_128(Probe p) {
  p.fill();
  if (threadIdx.x == 0)
    mbarrier_arrive_expecting(BARRIER, 2048), tma_load(BASE, p.map, BARRIER, p.a, p.b, 0, 0);
  mbarrier_wait(BARRIER, 0);
  p.dump(512);
}
