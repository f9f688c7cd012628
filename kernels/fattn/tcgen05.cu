// Flash attention for compute capability 10.0 and 10.3, on TMA and tcgen05.
//
// One persistent block runs on each multiprocessor. A work item has two halves of 128 rows, whose scores,
// weights and outputs stay in tensor memory. The first two warpgroups each take the softmax of one half,
// with a row for each thread. The third writes finished rows. In the fourth, one warp issues every product,
// one is the producer, which loads work items, and one is the scheduler, which finds them.
#include "blackwell/epilogue.cuh"
#include "blackwell/producer.cuh"
#include "blackwell/products.cuh"
#include "blackwell/softmax.cuh"
#include "common/padding.cuh"
#include "ptx/dependent_launch.cuh"

// The block starts with an equal share of the 65,536 registers for each thread, and may only trade those.
constexpr int SOFTMAX_REGISTERS = 200, EPILOGUE_REGISTERS = 64, OTHER_REGISTERS = 48;
static_assert(2 * SOFTMAX_REGISTERS + EPILOGUE_REGISTERS + OTHER_REGISTERS <= 65536 / WARPGROUP);

constexpr int FIRST_EPILOGUE_WARP = 8, PRODUCTS_WARP = 12, PRODUCER_WARP = 13, SCHEDULER_WARP = 14;
constexpr int EPILOGUE_BARRIER = 1;  // 0 is __syncthreads'

PTXWHEEL_EXPORT(qk_size, HEAD_SIZE);
PTXWHEEL_EXPORT(v_size, HEAD_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(tile_rows, TILE_ROWS);
PTXWHEEL_EXPORT(takes_mask, 0);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(shared_bytes, Storage::BYTES);
PTXWHEEL_EXPORT(query_box_rows, HALF_ROWS);
PTXWHEEL_EXPORT(output_box_rows, 32);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attention(const GRID_CONSTANT TensorMaps maps, const GRID_CONSTANT Problem p) {
  if (p.partials) allow_next_kernel();
  if (!write_uncovered_tokens(p)) return;
  const Storage storage;
  const int warp = broadcast(threadIdx.x / 32);
  if (threadIdx.x == 0) storage.init();
  if (warp == FIRST_EPILOGUE_WARP) allocate_tensor_memory(storage.allocation());
  fence_async_proxy();
  fence_before_barrier();
  __syncthreads();
  fence_after_barrier();

  if (warp < FIRST_EPILOGUE_WARP) {
    claim_registers<SOFTMAX_REGISTERS>();
    SoftmaxWarp(p, warp).run();
  } else if (warp < PRODUCTS_WARP) {
    release_registers<EPILOGUE_REGISTERS>();
    EpilogueWarp(p, maps, warp).run();
    // Every other use of tensor memory led to an output that these warps have read.
    named_barrier_sync(EPILOGUE_BARRIER, WARPGROUP);
    fence_after_barrier();
    if (warp == FIRST_EPILOGUE_WARP) free_tensor_memory(load_shared<u32>(storage.allocation()));
  } else {
    release_registers<OTHER_REGISTERS>();
    // The votes keep the compiler from making a jump table, past which it would doubt that a warp is whole.
    if (__all_sync(ALL_LANES, warp == PRODUCTS_WARP)) Products().run();
    else if (__all_sync(ALL_LANES, warp == PRODUCER_WARP)) Producer(p, maps).run();
    else if (warp == SCHEDULER_WARP) Scheduler(p, maps).run();
  }
}
