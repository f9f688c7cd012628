// Kernels over NVIDIA's own libraries, whose use of the instructions is known to be right.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <mma.h>

#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cuda/barrier>
#include <cuda/pipeline>

#define KERNEL extern "C" __global__ void
namespace cg = cooperative_groups;
namespace wmma = nvcuda::wmma;

constexpr int THREADS = 128, ITEMS = 4, TILE = THREADS * ITEMS;

// Rows of `out`: two sorts, two scans, a histogram, and two sums.
KERNEL over_cub(const int* in, int* out) {
  using Load = cub::BlockLoad<int, THREADS, ITEMS, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Store = cub::BlockStore<int, THREADS, ITEMS, cub::BLOCK_STORE_TRANSPOSE>;
  using Radix = cub::BlockRadixSort<int, THREADS, ITEMS>;
  using Merge = cub::BlockMergeSort<int, THREADS, ITEMS>;
  using Raking = cub::BlockScan<int, THREADS>;
  using Scan = cub::BlockScan<int, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
  using Histogram = cub::BlockHistogram<int, THREADS, ITEMS, 256>;
  using Reduce = cub::BlockReduce<int, THREADS>;
  using RakingReduce = cub::BlockReduce<long long, THREADS, cub::BLOCK_REDUCE_RAKING>;
  __shared__ union {
    Load::TempStorage load;
    Store::TempStorage store;
    Radix::TempStorage radix;
    Merge::TempStorage merge;
    Raking::TempStorage raking;
    Scan::TempStorage scan;
    Histogram::TempStorage histogram;
    Reduce::TempStorage reduce;
    RakingReduce::TempStorage raking_reduce;
  } temp;
  __shared__ int bins[256];
  int items[ITEMS];
  const auto load = [&] { __syncthreads(), Load(temp.load).Load(in, items), __syncthreads(); };
  const auto store = [&](int row) { __syncthreads(), Store(temp.store).Store(out + row * TILE, items); };

  load(), Radix(temp.radix).Sort(items), store(0);
  load(), Merge(temp.merge).Sort(items, [](int a, int b) { return a > b; }), store(1);
  load(), Raking(temp.raking).InclusiveSum(items, items), store(2);
  load(), Scan(temp.scan).ExclusiveSum(items, items), store(3);
  load(), Histogram(temp.histogram).Histogram(items, bins), __syncthreads();
  for (int bin = threadIdx.x; bin < 256; bin += THREADS) out[4 * TILE + bin] = bins[bin];
  load();
  const int sum = Reduce(temp.reduce).Sum(items);
  __syncthreads();
  const long long partial = RakingReduce(temp.raking_reduce).Sum(items[0], 77);
  if (threadIdx.x == 0) out[5 * TILE] = sum, out[5 * TILE + 1] = partial;
}

// out (M x N) = 2 a (M x 2K) b (2K x N, by columns) + out, with b passing through shared memory.
template <int M, int N, int K, class Stored, class Input, class Sum> __device__ void product(const Stored* a, const Stored* b, Sum* out) {
  __shared__ __align__(32) Stored staged[2 * K * N];
  for (int i = threadIdx.x; i < 2 * K * N; i += 32) staged[i] = b[i];
  __syncwarp();
  wmma::fragment<wmma::matrix_a, M, N, K, Input, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, M, N, K, Input, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, M, N, K, Sum> sums, before;
  wmma::fill_fragment(sums, Sum(0));
  for (int k = 0; k < 2 * K; k += K) {
    wmma::load_matrix_sync(left, a + k, 2 * K), wmma::load_matrix_sync(right, staged + k, 2 * K);
    wmma::mma_sync(sums, left, right, sums);
  }
  wmma::load_matrix_sync(before, out, N, wmma::mem_row_major);
  for (int i = 0; i < sums.num_elements; ++i) sums.x[i] = Sum(2) * sums.x[i] + before.x[i];
  wmma::store_matrix_sync(out, sums, N, wmma::mem_row_major);
}

#define PRODUCT(name, M, N, K, Stored, Input, Sum) \
  KERNEL wmma_##name(const Stored* a, const Stored* b, Sum* out) { product<M, N, K, Stored, Input>(a, b, out); }
PRODUCT(f16, 16, 16, 16, half, half, float)
PRODUCT(f16_sums, 32, 8, 16, half, half, half)
PRODUCT(bf16, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float)
PRODUCT(tf32, 16, 16, 8, float, wmma::precision::tf32, float)
PRODUCT(s8, 16, 16, 16, signed char, signed char, int)
PRODUCT(f64, 8, 8, 4, double, double, double)

KERNEL over_groups(const int* in, int* out) {
  __shared__ __align__(16) int staged[THREADS];
  const cg::thread_block block = cg::this_thread_block();
  cg::memcpy_async(block, staged, in, cuda::aligned_size_t<16>(sizeof staged));
  cg::wait(block);
  const int t = block.thread_rank(), value = staged[THREADS - 1 - t];
  out[t] = cg::reduce(cg::tiled_partition<8>(block), value, cg::plus<int>());
  out[THREADS + t] = cg::inclusive_scan(cg::tiled_partition<32>(block), value);
  out[2 * THREADS + t] = cg::reduce(cg::tiled_partition<64>(block), value, cg::greater<int>());
  out[3 * THREADS + t] = cg::labeled_partition(cg::tiled_partition<32>(block), value % 3).size();
  if (value % 2) out[4 * THREADS + t] = cg::reduce(cg::coalesced_threads(), value, cg::plus<int>());
}

KERNEL over_the_grid(int* values) {
  const cg::grid_group grid = cg::this_grid();
  for (int round = 0; round < 3; ++round) {
    const int next = values[(grid.thread_rank() + 50) % grid.size()];
    grid.sync();
    values[grid.thread_rank()] = next;
    grid.sync();
  }
}

KERNEL over_a_pipeline(const int* in, int* out, int tiles) {
  __shared__ __align__(16) int staged[2][THREADS];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  const cg::thread_block block = cg::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  for (int tile = 0, fetched = 0; tile < tiles; ++tile) {
    for (; fetched < tiles && fetched < tile + 2; ++fetched) {
      pipeline.producer_acquire();
      cuda::memcpy_async(block, staged[fetched % 2], in + fetched * THREADS, sizeof staged[0], pipeline);
      pipeline.producer_commit();
    }
    pipeline.consumer_wait();
    out[threadIdx.x] += staged[tile % 2][THREADS - 1 - threadIdx.x];
    pipeline.consumer_release();
  }
}

KERNEL over_a_barrier(const int* in, int* out) {
  __shared__ __align__(16) int staged[THREADS];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (threadIdx.x == 0) init(&barrier, THREADS);
  __syncthreads();
  cuda::memcpy_async(cg::this_thread_block(), staged, in, cuda::aligned_size_t<16>(sizeof staged), barrier);
  barrier.arrive_and_wait();
  out[threadIdx.x] = staged[THREADS - 1 - threadIdx.x];
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __cluster_dims__(4) over_a_cluster(int* out) {
  __shared__ int own[THREADS];
  const cg::cluster_group cluster = cg::this_cluster();
  own[threadIdx.x] = blockIdx.x * THREADS + threadIdx.x;
  cluster.sync();
  out[blockIdx.x * THREADS + threadIdx.x] = *cluster.map_shared_rank(own + threadIdx.x, (cluster.block_rank() + 1) % 4);
  cluster.sync();
}
#endif
