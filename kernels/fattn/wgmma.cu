// Flash attention for Hopper, on TMA and wgmma.
//
// One persistent block runs on each multiprocessor. Its first warpgroup gives its registers away, and one
// warp of it is the producer. Each other warpgroup is a consumer that owns 64 rows of the query tile, or,
// for head size 512, half of the columns of the same 64 rows.
#include "common/padding.cuh"
#include "hopper/consumer.cuh"
#include "hopper/producer.cuh"

// The block starts with an equal share of the 65,536 registers for each thread, and may only trade those.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 56 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 224 : 160;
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

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attention(const GRID_CONSTANT TensorMaps maps, const GRID_CONSTANT Problem p) {
  if (threadIdx.x == 0) {
    const Storage storage;
    storage.q_channel().init();
    storage.k_channel().init();
    storage.v_channel().init();
    mbarrier_init(storage.zeroing_barrier(), 1);
    fence_async_proxy();
  }
  __syncthreads();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < 4) {
    release_registers<PRODUCER_REGISTERS>();
    if (warp == 0) Producer(p, maps).run();
    if (warp >= 2) clear_padding(p, threadIdx.x - 64, 64);
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    Consumer(p, maps, warp / 4 - 1).run();
  }
}
