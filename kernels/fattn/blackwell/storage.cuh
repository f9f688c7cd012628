// The Blackwell kernel's tile shape, and what its warps share.
#pragma once

#include "../common/tma_pipeline.cuh"
#include "../ptx/blackwell.cuh"

constexpr int THREADS = 4 * WARPGROUP;
constexpr int BLOCK_ROWS = 128, HALF_ROWS = BLOCKS * BLOCK_ROWS, TILE_ROWS = 2 * HALF_ROWS, TILE_KEYS = 128;
static_assert((HEAD_SIZE == 64 && BLOCKS == 1) || HEAD_SIZE == 128);

// A block's share of a tile: some of K's keys, and some of V's columns.
constexpr int OWN_KEYS = TILE_KEYS / BLOCKS, OWN_COLUMNS = HEAD_SIZE / BLOCKS;
constexpr u32 Q_BYTES = BLOCK_ROWS * HEAD_SIZE * 2, KV_BYTES = OWN_KEYS * HEAD_SIZE * 2;
constexpr int STAGES = 64 * 1024 / KV_BYTES;

// The leader schedules, and issues the products. So it has the barriers that those wait for.
constexpr int LEADER = 0;
INLINE int own_rank() { return BLOCKS == 1 ? LEADER : rank_in_cluster(); }
INLINE ClusterAddress at_leader(u32 address) { return {LEADER, address}; }
INLINE int first_own_row(int half) { return half * HALF_ROWS + own_rank() * BLOCK_ROWS; }

// The product with V starts once the weights of this many keys are ready.
constexpr int EARLY_KEYS = 96;

// A lane of tensor memory holds one row of each half. Weights take half as many columns as scores, and
// overwrite them.
INLINE constexpr u32 scores_column(int half) { return half * TILE_KEYS; }
INLINE constexpr u32 weights_column(int half) { return scores_column(half) + TILE_KEYS / 2; }
INLINE constexpr u32 output_column(int half) { return 2 * TILE_KEYS + half * HEAD_SIZE; }

INLINE void load_scaled_columns(u32 address, float factor, float (&values)[32]) {
  load_32_columns(address, values);
  wait_for_tensor_loads();
  pin(values);
#pragma unroll
  for (int i = 0; i < 32; i += 2) (Pair(values[i], values[i + 1]) * factor).unpack(values[i], values[i + 1]);
}

// Tiles of keys: `begin` is the first key of a tile, and `end` may be within one.
struct KeyRange {
  int begin, end;

  INLINE static KeyRange covering(int begin, int end) {
    return begin < end ? KeyRange{begin & -TILE_KEYS, end} : KeyRange{0, 0};
  }

  INLINE KeyRange for_warp() const { return {broadcast(begin), broadcast(end)}; }
  INLINE bool is_empty() const { return end == 0; }
  INLINE bool holds(int key) const { return key >= begin && key < end; }
  INLINE bool ends_in_tile(int key) const { return key + TILE_KEYS >= end; }
};

// A work item, with the tiles that each half of its rows sees. One with no rows ends the block.
struct Job {
  WorkItem item;
  KeyRange halves[2];

  INLINE KeyRange all_keys() const { return KeyRange::covering(item.key_begin, item.key_end).for_warp(); }
};

extern __shared__ __align__(1024) char swizzle_aligned_shared[];

struct Storage {
  static constexpr u32 JOB_COPIES = 4, JOB_READERS = 13 * BLOCKS + 1;  // the warps that call for_each_job
  static constexpr u32 K = 2 * Q_BYTES, V = K + STAGES * KV_BYTES, OUTPUT = V + STAGES * KV_BYTES;
  static constexpr u32 TOTALS = OUTPUT + Q_BYTES, JOBS = TOTALS + 2 * BLOCK_ROWS * sizeof(float2);
  static constexpr u32 CHANNELS = JOBS + JOB_COPIES * sizeof(Job);
  static constexpr u32 BARRIERS = CHANNELS + 16 * (4 + JOB_COPIES + 2 * STAGES);
  static constexpr u32 BYTES = BARRIERS + 8 * 8 + 4;

  u32 base = u32(__cvta_generic_to_shared(swizzle_aligned_shared));

  INLINE u32 q(int half) const { return base + half * Q_BYTES; }
  INLINE u32 k(u32 use) const { return base + K + use % STAGES * KV_BYTES; }
  INLINE u32 v(u32 use) const { return base + V + use % STAGES * KV_BYTES; }
  INLINE u32 output(int warp) const { return base + OUTPUT + warp % 4 * (Q_BYTES / 4); }
  // This thread's row's maximum and sum.
  INLINE u32 total(int half) const {
    return base + TOTALS + (half * BLOCK_ROWS + threadIdx.x % WARPGROUP) * sizeof(float2);
  }
  INLINE u32 job(u32 use) const { return base + JOBS + use % JOB_COPIES * sizeof(Job); }

  INLINE Channel<1, 1, BLOCKS> q_channel(int half) const { return {base + CHANNELS + 16 * half}; }
  // The last product fills a half's output, and its softmax threads add their totals.
  INLINE Channel<1, 4 * BLOCKS, 1 + WARPGROUP> output_channel(int half) const {
    return {base + CHANNELS + 16 * (2 + half)};
  }
  INLINE Channel<JOB_COPIES, JOB_READERS> job_channel() const { return {base + CHANNELS + 16 * 4}; }
  INLINE Channel<STAGES, 1, BLOCKS> k_channel() const { return {job_channel().barriers + 16 * JOB_COPIES}; }
  INLINE Channel<STAGES, 1, BLOCKS> v_channel() const { return {k_channel().barriers + 16 * STAGES}; }

  // These three take turns, so none can run ahead of its reader.
  INLINE u32 scores_ready(int half) const { return base + BARRIERS + 8 * half; }
  INLINE u32 early_weights_ready(int half) const { return scores_ready(half) + 16; }
  INLINE u32 late_weights_ready(int half) const { return scores_ready(half) + 32; }
  INLINE u32 job_wanted() const { return base + BARRIERS + 48; }
  INLINE u32 zeroing_barrier() const { return base + BARRIERS + 56; }
  INLINE u32 allocation() const { return base + BARRIERS + 64; }

  // The first column of the 32 lanes that this warp can reach.
  INLINE u32 tensor_memory(int warp) const {
    return broadcast(load_shared<u32>(allocation())) + (warp % 4 * 32 << 16);
  }

  INLINE void init() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      q_channel(half).init(), output_channel(half).init();
      mbarrier_init(scores_ready(half), 1);
      mbarrier_init(early_weights_ready(half), HALF_ROWS / 32);
      mbarrier_init(late_weights_ready(half), HALF_ROWS / 32);
    }
    job_channel().init(), k_channel().init(), v_channel().init();
    mbarrier_init(job_wanted(), 1), mbarrier_init(zeroing_barrier(), 1);
    fence_barrier_init();
    fence_async_proxy();
  }

  // Calls `work` with each of the block's jobs. Each warp reads it where it lies, to save registers.
  template <class Work> INLINE void for_each_job(Work work) const {
#pragma unroll 1
    for (u32 use = 0;; ++use) {
      job_channel().wait_until_full(use);
      const Job& next = *static_cast<const Job*>(__cvta_shared_to_generic(job(use)));
      if (broadcast(next.item.rows) <= 0) return;
      work(next);
      __syncwarp();
      if (lane_index() == 0) mbarrier_arrive(at_leader(job_channel().free(use)));
    }
  }
};
static_assert(Storage::BYTES <= 227 * 1024);
