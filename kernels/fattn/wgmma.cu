// Flash attention for Hopper, on TMA and wgmma.
//
// One persistent block runs on each multiprocessor. Its first warpgroup gives most of its registers away.
// One warp of that group is the scheduler, which finds work items, and one is the producer, which loads
// them. Each other warpgroup is a consumer that owns 64 rows of the query tile or, for head size 512, half
// of the columns of the same 64 rows.
#include "common/padding.cuh"
#include "hopper/consumer.cuh"
#include "hopper/producer.cuh"
#include "hopper/scheduler.cuh"
#include "ptx/dependent_launch.cuh"

// The block starts with an equal share of the 65,536 registers for each thread, and may only trade those.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
static_assert(PRODUCER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS <=
              65536 / THREADS / 8 * 8 * (1 + CONSUMERS));

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(tile_keys, TILE_KEYS);
PTXWHEEL_EXPORT(tile_rows, TILE_ROWS);
PTXWHEEL_EXPORT(takes_mask, TAKES_MASK);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(shared_bytes, Storage::BYTES);
PTXWHEEL_EXPORT(output_box_rows, STAGED_OUTPUT ? 16 : 0);

// A tile holds whole queries, so with some numbers of packed heads no copy ever fills its last rows.
INLINE void clear_unused_rows(const Problem& p, const Storage& storage) {
#pragma unroll 1
  for (int row = p.tile_rows + threadIdx.x / 8; row < TILE_ROWS; row += THREADS / 8)
#pragma unroll
    for (int column = 0; column < QK_SIZE; column += PANEL_COLUMNS)
      store_shared(storage.q() + swizzled_offset<TILE_ROWS>(row, column / 8 + threadIdx.x % 8), uint4{});
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attention(const GRID_CONSTANT TensorMaps maps, const GRID_CONSTANT Problem p,
          const GRID_CONSTANT Dropout dropout) {
  if (p.partials) allow_next_kernel();
  if (!write_uncovered_tokens(p)) return;
  const Storage storage;
  if (threadIdx.x == 0) {
    storage.item_channel().init();
    storage.q_channel().init();
    storage.k_channel().init();
    storage.v_channel().init();
    mbarrier_init(storage.zeroing_barrier(), 1);
  }
  clear_unused_rows(p, storage);
  fence_async_proxy();
  __syncthreads();

  const int warp = broadcast(threadIdx.x / 32);
  if (warp < 4) {
    release_registers<PRODUCER_REGISTERS>();
    if (warp == 0) Producer(p, maps).run();
    else if (warp == 1) Scheduler(p, maps).run();
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    Consumer(p, maps, dropout, warp / 4 - 1).run();
  }
}
