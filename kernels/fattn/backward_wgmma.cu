// The backward pass for Hopper, on TMA and wgmma.
//
// One persistent block runs on each multiprocessor, and a work item is a tile of keys of one KV head. One
// warp of the first warpgroup is the producer, which loads that tile and then each tile of queries that sees
// it, one head at a time. The other two warpgroups are consumers, and keep dk and dv in registers. Each owns
// 64 of the keys or, for head size 256, half of the columns of the same 64 keys. Each of their warps adds
// its own pieces of dq to the workspace by a bulk copy.
#include "hopper_backward/consumer.cuh"
#include "hopper_backward/producer.cuh"

// The block starts with an equal share of the 65,536 registers for each thread, and may only trade those.
constexpr int PRODUCER_REGISTERS = TAKES_MASK ? 40 : 24, CONSUMER_REGISTERS = TAKES_MASK ? 232 : 240;
static_assert(PRODUCER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS <=
              65536 / THREADS / 8 * 8 * (1 + CONSUMERS));

PTXWHEEL_EXPORT(qk_size, QK_SIZE);
PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(item_keys, TILE_KEYS);
PTXWHEEL_EXPORT(tile_rows, TILE_ROWS);
PTXWHEEL_EXPORT(score_rows, SCORE_ROWS);
PTXWHEEL_EXPORT(takes_mask, TAKES_MASK);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(fixed_bytes, Storage::BYTES);

// `maps.out` describes d_out.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    backward(const GRID_CONSTANT TensorMaps maps, const GRID_CONSTANT Problem p,
             const GRID_CONSTANT Gradients g, const GRID_CONSTANT Dropout dropout) {
  const Storage storage;
  const int warp = broadcast(threadIdx.x / 32);
  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(maps.k), prefetch_tensor_map(maps.v);
    prefetch_tensor_map(maps.q), prefetch_tensor_map(maps.out);
    storage.item_channel().init();
    storage.q_channel().init();
    storage.d_out_channel().init();
    mbarrier_init(storage.zeroing_barrier(), 1);
    fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    release_registers<PRODUCER_REGISTERS>();
    if (warp == 0) Producer(p, g, maps).run();
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    Consumer(p, g, dropout, warp - 4).run();
  }
}
