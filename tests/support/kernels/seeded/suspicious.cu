// Correct kernels that a careless checker would fault.
#include <cooperative_groups.h>

#include "seeded.cuh"

struct alignas(8) Padded {
  char tag;
  int value;
};

// correct; block=128; y = x[127::-1] + 1
KERNEL padding_is_copied(const int* x, Padded* fresh, int* y) {
  __shared__ Padded items[128];
  items[T].tag = 1, items[T].value = x[T];
  __syncthreads();
  fresh[T] = items[127 - T];
  __syncthreads();
  y[T] = fresh[T].tag + fresh[T].value;
}

// correct; block=128; y = x[127::-1]
KERNEL padding_is_copied_into_a_result(const int* x, Padded* zeros, int* y) {
  __shared__ Padded items[128];
  items[T].tag = 1, items[T].value = x[T];
  __syncthreads();
  zeros[T] = items[127 - T];
  __syncthreads();
  y[T] = zeros[T].value;
}

// correct; block=64; y = x[63::-1]
KERNEL vector_with_an_unused_lane(const int* x, int* y) {
  __shared__ int4 points[64], moved[64];
  points[T].x = points[T].y = points[T].z = x[T];
  __syncthreads();
  moved[T] = points[63 - T];
  __syncthreads();
  y[T] = moved[T].x + moved[T].y - moved[T].z;
}

// correct; y = 2 * x[:100]
KERNEL garbage_is_computed_and_never_stored(const int* x, int* y, int n) {
  __shared__ int tile[256], doubled[256];
  if (T < n - 156) tile[T] = x[T];
  __syncthreads();
  doubled[255 - T] = 2 * tile[T];
  __syncthreads();
  if (T < n - 156) y[T] = doubled[255 - T];
}

// correct; y = np.where(t < 100, x, 7)
KERNEL garbage_is_selected_away(const int* x, int* y, int n) {
  __shared__ volatile int tile[256];
  if (T < n - 156) tile[T] = x[T];
  __syncthreads();
  int loaded = tile[T];
  y[T] = T < n - 156 ? loaded : 7;
}

// correct; y = np.where(t < 100, x, 0)
KERNEL garbage_is_masked_away(const int* x, int* y) {
  __shared__ volatile int tile[256], masks[256];
  if (T < 100) tile[T] = x[T];
  masks[T] = T < 100 ? -1 : 0;
  y[T] = tile[T] & masks[T];
}

// correct; y = (t < 100) & (x > 50)
KERNEL garbage_in_a_condition_that_is_already_false(const int* x, int* y, int n) {
  __shared__ volatile int tile[256];
  if (T < n - 156) tile[T] = x[T];
  if ((tile[T] > 50) & (T < n - 156)) y[T] = 1;
}

// correct; y = x[::-1]
KERNEL low_half_of_a_word(const int* x, int* y) {
  __shared__ unsigned words[256];
  ((unsigned short*)words)[2 * T] = x[T];
  __syncthreads();
  y[T] = ((volatile unsigned*)words)[255 - T] & 0xffff;
}

struct Fields {
  unsigned low : 3, middle : 7, unused : 22;
};

// correct; y = x[::-1] + 5
KERNEL bit_fields(const int* x, int* y) {
  __shared__ Fields fields[256];
  fields[T].low = 5;
  __syncthreads();
  fields[255 - T].middle = x[T];
  __syncthreads();
  y[T] = fields[T].low + fields[T].middle;
}

// correct; y = x[:100]
KERNEL new_memory_is_moved_whole(const int* x, int* fresh, int* y, int n) {
  __shared__ int tile[256];
  if (T < n - 156) fresh[T] = x[T];
  __syncthreads();
  tile[255 - T] = fresh[T];
  __syncthreads();
  if (T < n - 156) y[T] = tile[255 - T];
}

// correct; y = np.full(256, -1)
KERNEL stores_the_bytes_that_new_memory_holds(int* fresh, int* y) {
  fresh[T] = -1;
  __syncthreads();
  y[T] = fresh[255 - T];
}

// correct; block=32; y = np.full(32, x[0])
KERNEL only_the_leader_has_a_value(const int* x, int* y) {
  int value;
  if (T == 0) value = x[0];
  y[T] = __shfl_sync(kAll, value, 0);
}

// correct; block=20; y = [x[:20].sum()]
KERNEL shuffles_from_absent_lanes_are_dropped(const int* x, int* y) {
  int sum = x[T];
  for (int step = 16; step; step /= 2) {
    int other = __shfl_down_sync(0xfffff, sum, step);
    if (T + step < blockDim.x) sum += other;
  }
  if (T == 0) y[0] = sum;
}

// correct; block=32; y = [x[:16].sum()]
KERNEL only_the_first_lane_keeps_its_sum(const int* x, int* y) {
  if (T >= 16) return;
  int sum = x[T];
  for (int step = 8; step; step /= 2) sum += __shfl_down_sync(0xffff, sum, step);
  if (T == 0) y[0] = sum;
}

// correct; grid=4, block=64; y = [x.sum()]
KERNEL compare_and_swap_loop(const int* x, int* y) {
  int seen = *y, assumed;
  do {
    assumed = seen;
    seen = atomicCAS(y, assumed, assumed + x[I]);
  } while (seen != assumed);
}

// correct; grid=4, block=64; y = [x.max()]
KERNEL peeks_before_an_atomic(const int* x, int* y) {
  if (x[I] > *(volatile int*)y) atomicMax(y, x[I]);
}

// correct; grid=8, block=32; y = [x.sum()]
KERNEL last_block_sums(const int* x, int* fresh, int* zeros, int* y) {
  __shared__ bool is_last;
  int sum = __reduce_add_sync(kAll, x[I]);
  if (T == 0) {
    fresh[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc((unsigned*)zeros, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last) return;
  sum = __reduce_add_sync(kAll, T < gridDim.x ? fresh[T] : 0);
  if (T == 0) *y = sum, *zeros = 0;
}

// correct; grid=4, block=64; y = x.reshape(4, 64).sum(0)
KERNEL one_thread_locks_for_its_block(const int* x, int* zeros, int* y) {
  if (T == 0) {
    while (atomicCAS(zeros, 0, 1)) {}
    __threadfence();
  }
  __syncthreads();
  y[T] += x[I];
  __threadfence();
  __syncthreads();
  if (T == 0) atomicExch(zeros, 0);
}

// correct; grid=2, block=64; y = np.bincount(x[:128] % 4, x[:128])
KERNEL every_thread_takes_a_lock(const int* x, int* zeros, int* y) {
  int bin = x[I] % 4;
  while (atomicCAS(zeros + bin, 0, 1)) {}
  __threadfence();
  y[bin] += x[I];
  __threadfence();
  atomicExch(zeros + bin, 0);
}

// correct; grid=8, block=1; y = [x[:8].sum()]
KERNEL ticket_lock(const int* x, int* zeros, int* y) {
  volatile int* serving = zeros + 1;
  int ticket = atomicAdd(zeros, 1);
  while (*serving != ticket) {}
  __threadfence();
  *y += x[I];
  __threadfence();
  *serving = ticket + 1;
}

// correct; block=64; y = [x[:64].sum()]
KERNEL lock_in_shared_memory(const int* x, int* y) {
  __shared__ int lock, total;
  if (T == 0) lock = total = 0;
  __syncthreads();
  while (atomicCAS(&lock, 0, 1)) {}
  __threadfence_block();
  total += x[T];
  __threadfence_block();
  atomicExch(&lock, 0);
  __syncthreads();
  if (T == 0) *y = total;
}

// correct; grid=8, block=32; y = x.cumsum()
KERNEL look_back_scan(const int* x, int* fresh, int* zeros, int* y) {
  volatile int* states = zeros + 1;  // 1 once a tile's own sum is there, and 2 once its prefix is
  int *sums = fresh, *prefixes = fresh + 8;
  int tile = __shfl_sync(kAll, T ? 0 : atomicAdd(zeros, 1), 0), sum = x[32 * tile + T], before = 0;
  for (int step = 1; step < 32; step *= 2) {
    int other = __shfl_up_sync(kAll, sum, step);
    if (T >= step) sum += other;
  }
  if (T == 31) {
    sums[tile] = sum;
    __threadfence();
    states[tile] = 1;
    for (int earlier = tile - 1, state = 0; earlier >= 0 && state != 2; --earlier) {
      while (!(state = states[earlier])) {}
      __threadfence();
      before += state == 2 ? prefixes[earlier] : sums[earlier];
    }
    prefixes[tile] = before + sum;
    __threadfence();
    states[tile] = 2;
  }
  y[32 * tile + T] = sum + __shfl_sync(kAll, before, 31);
}

// correct; grid=2, block=128; y = x[:128]
KERNEL release_and_acquire(const int* x, int* fresh, int* zeros, int* y) {
  if (blockIdx.x == 0) {
    fresh[T] = x[T];
    __syncthreads();
    if (T == 0) asm volatile("st.release.gpu.b32 [%0], 1;" ::"l"(zeros) : "memory");
    return;
  }
  for (int ready = T; !ready;)
    asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(ready) : "l"(zeros) : "memory");
  __syncthreads();
  y[T] = fresh[T];
}

// correct; grid=4, block=64, cooperative=True; y = np.roll(x, 3 * 70)
KERNEL grid_barrier(const int* x, int* y) {
  auto grid = cooperative_groups::this_grid();
  int value = x[I];
  for (int round = 0; round < 3; ++round) {
    y[(I + 70) % 256] = value;
    grid.sync();
    value = y[I];
    grid.sync();
  }
}

// correct; grid=4, block=64, cooperative=True; y = x[::-1]
KERNEL grid_barrier_of_its_own(const int* x, int* fresh, int* zeros, int* y) {
  fresh[I] = x[I];
  __threadfence();
  __syncthreads();
  if (T == 0) {
    atomicAdd(zeros, 1);
    while (*(volatile int*)zeros < gridDim.x) {}
    __threadfence();
  }
  __syncthreads();
  y[I] = fresh[255 - I];
}

// correct; grid=2, block=128, cluster=2; y = x[::-1]
KERNEL cluster_barrier_orders_global_memory(const int* x, int* fresh, int* y) {
  fresh[I] = x[I];
  cooperative_groups::this_cluster().sync();
  y[I] = fresh[255 - I];
}

// correct; grid=4, block=64; y = [1]
KERNEL all_raise_one_flag(const int* x, int* y) {
  if (x[I] > 50) *y = 1;
}

// correct; y = np.ones(256)
KERNEL all_raise_one_shared_flag(const int* x, int* y) {
  __shared__ int found;
  if (T == 0) found = 0;
  __syncthreads();
  if (x[T] > 50) found = 1;
  __syncthreads();
  y[T] = found;
}

// correct; block=32; y = x[:32][x[:32] > 50]
KERNEL lanes_discard_into_one_slot(const int* x, int* y) {
  __shared__ int kept[33];
  const unsigned keepers = __ballot_sync(kAll, x[T] > 50);
  kept[x[T] > 50 ? __popc(keepers & ((1u << T) - 1)) : 32] = x[T];
  __syncwarp();
  if (T < __popc(keepers)) y[T] = kept[T];
}

// correct; grid=2, block=128; y = x[:128]
KERNEL overwrites_what_another_block_has_read(int* x, volatile int* zeros, int* y) {
  __shared__ int tile[128];
  tile[127 - T] = x[I];
  __syncthreads();
  if (T == 0 && blockIdx.x == 0) *zeros = 1;
  if (T == 0) while (*zeros == 0) {}
  __syncthreads();
  (blockIdx.x ? x : y)[T] = tile[127 - T];
}

// correct; grid=4, block=64; y = x[:64]
KERNEL blocks_write_the_same_result(const int* x, int* y) {
  y[T] = x[T];
}

// correct; grid=4, block=64; y = np.full(64, 0x04030201)
KERNEL blocks_write_bytes_of_one_word(int* y) {
  ((char*)y)[4 * T + blockIdx.x] = blockIdx.x + 1;
}

// correct; grid=4, block=64; y = [(x > 50).sum()]
KERNEL appends_at_an_atomic_index(const int* x, int* fresh, int* y) {
  if (x[I] > 50) fresh[atomicAdd(y, 1)] = x[I];
}

// correct; grid=3, block=32; y = 2 * x
KERNEL blocks_take_work_from_a_queue(const int* x, int* zeros, int* y, int n) {
  for (;;) {
    int start = __shfl_sync(kAll, T ? 0 : atomicAdd(zeros, 32), 0);
    if (start >= n) return;
    y[start + T] = 2 * x[start + T];
  }
}

// correct; block=32; y = x[31::-1]
KERNEL warp_barrier_orders_global_memory(const int* x, int* fresh, int* y) {
  fresh[T] = x[T];
  __syncwarp();
  y[T] = fresh[31 - T];
}

// correct; block=1; y = [x.sum()]
KERNEL walks_back_from_an_end_pointer(const int* x, const int* end_of_x, int* y) {
  int sum = 0;
  while (end_of_x != x) sum += *--end_of_x;
  *y = sum;
}

// correct; block=64; y = np.ones(64)
KERNEL end_pointer_is_the_next_argument(const int* row0, const int* end_of_row0, const int* row1, int* y) {
  y[T] = row0[T] + end_of_row0[-1 - T] + row1[T] + 1;
}

// correct; block=64; y = np.ones(64)
KERNEL chooses_between_arguments(const int* row0, const int* row1, int* y) {
  y[T] = (T % 2 ? row0 : row1)[T] + 1;
}

// correct; block=64; y = x[:64]
KERNEL reaches_one_argument_by_its_distance_from_another(const int* row0, const int* x, int* y) {
  volatile long long distance = x - row0;
  y[T] = row0[distance + T];
}

// correct; y = x
KERNEL counts_from_one(const int* x, int* y) {
  const int* volatile before = x - 1;
  y[T] = before[T + 1];
}

// correct; y = np.roll(x, 5)
KERNEL swaps_two_shared_buffers(const int* x, int* y, int n) {
  __shared__ int even[256], odd[256];
  int *from = even, *to = odd;
  from[T] = x[T];
#pragma unroll 1
  for (int round = 0; round < n / 50; ++round) {
    __syncthreads();
    to[(T + 1) % 256] = from[T];
    int* spare = from;
    from = to, to = spare;
  }
  __syncthreads();
  y[T] = from[T];
}

// correct; shared=2048; y = x[::-1] + t[::-1]
KERNEL carves_up_dynamic_shared_memory(const int* x, int* y, int n) {
  extern __shared__ char bytes[];
  int* keys = (int*)(((unsigned long long)bytes + 127) & ~127ull);
  short* values = (short*)(keys + n);
  keys[T] = x[T], values[T] = T;
  __syncthreads();
  y[T] = keys[255 - T] + values[255 - T];
}

// correct; y = x[:100][::-1]
KERNEL idle_threads_return_before_a_barrier(const int* x, int* y, int n) {
  __shared__ int tile[256];
  if (T >= n - 156) return;
  tile[T] = x[T];
  __syncthreads();
  y[T] = tile[99 - T];
}

// correct; block=32; y = [2000 * 256]
KERNEL polls_a_bounded_number_of_times(const volatile int* zeros, int* y, int n) {
  int polls = 0;
  while (*zeros == 0 && polls < 2000 * n) ++polls;
  if (T == 0) *y = polls;
}

// correct; block=1; y = [1]
KERNEL polls_until_a_time_out(const volatile int* zeros, int* y) {
  const long long start = clock64();
  while (*zeros == 0 && clock64() - start < 1000000) {}
  *y = 1;
}

// correct; block=32; y = np.full(32, 1000)
KERNEL gives_up_on_an_mbarrier(int* y) {
  __shared__ unsigned long long barrier;
  unsigned at = __cvta_generic_to_shared(&barrier);
  if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(at));
  __syncthreads();
  int tries = 0;
  for (int done = 0; !done && tries < 1000; ++tries)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(at) : "memory");
  y[T] = tries;
}
