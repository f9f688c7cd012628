// Flash attention for compute capability 10.0 and 10.3, on TMA and tcgen05.
//
// One persistent block runs on each multiprocessor. A work item has two halves of 128 rows, whose scores,
// weights and outputs stay in tensor memory. The first two warpgroups each take the softmax of one half,
// with a row for each thread. The third writes finished rows. In the fourth, one warp issues every product,
// one is the producer, which loads work items, and one is the scheduler, which finds them.
//
// With BLOCKS = 2, a cluster takes halves of 256 rows. Each block keeps 128 rows of each, and loads half of
// every K and V tile, which the products then read from both.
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

PTXWHEEL_EXPORT(qk_size, HEAD_SIZE);
PTXWHEEL_EXPORT(v_size, HEAD_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(tile_rows, TILE_ROWS);
PTXWHEEL_EXPORT(takes_mask, 0);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(shared_bytes, Storage::BYTES);
PTXWHEEL_EXPORT(query_box_rows, BLOCK_ROWS);
PTXWHEEL_EXPORT(blocks, BLOCKS);
PTXWHEEL_EXPORT(output_box_rows, 32);

INLINE void sync_blocks() {
  fence_before_barrier();
  if constexpr (BLOCKS == 1) __syncthreads();
  else sync_cluster();
  fence_after_barrier();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if BLOCKS == 2
__cluster_dims__(2, 1, 1)
#endif
attention(const GRID_CONSTANT TensorMaps maps, const GRID_CONSTANT Problem p) {
  if (p.partials) allow_next_kernel();
  const int work_items = write_uncovered_tokens(p) ? p.work_items : 0;
  const Storage storage;
  const int warp = broadcast(threadIdx.x / 32);
  if (threadIdx.x == 0) storage.init();
  if constexpr (BLOCKS == 2) sync_cluster();  // they allocate together, so both must have started
  if (warp == FIRST_EPILOGUE_WARP) allocate_tensor_memory(storage.allocation());
  sync_blocks();

  if (warp < FIRST_EPILOGUE_WARP) {
    claim_registers<SOFTMAX_REGISTERS>();
    SoftmaxWarp(p, warp).run();
  } else if (warp < PRODUCTS_WARP) {
    release_registers<EPILOGUE_REGISTERS>();
    EpilogueWarp(p, maps, warp).run();
  } else {
    release_registers<OTHER_REGISTERS>();
    // The votes keep the compiler from making a jump table, past which it would doubt that a warp is whole.
    const bool leads = own_rank() == LEADER;
    if (__all_sync(ALL_LANES, warp == PRODUCTS_WARP && leads)) Products().run();
    else if (__all_sync(ALL_LANES, warp == PRODUCER_WARP)) Producer(p, maps).run();
    else if (warp == SCHEDULER_WARP && leads) Scheduler(p, maps).run(work_items);
  }

  sync_blocks();
  if (warp == FIRST_EPILOGUE_WARP) free_tensor_memory(load_shared<u32>(storage.allocation()));
}
