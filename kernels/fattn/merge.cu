// The short kernels around attention. `check_order` comes before it, for a large packed batch. `merge` merges
// the splits of each output row, in a fixed order, so that results repeat bit for bit.
//
// There, a block owns 32 columns, and eight threads make a team that spans them. With few splits each of the
// 16 teams has a row to itself; with many, several teams share the splits of one row.
#include "common/padding.cuh"
#include "ptx/dependent_launch.cuh"
#include "splits/partial.cuh"

constexpr int TEAM = 8, TEAMS = 16, THREADS = TEAM * TEAMS, COLUMNS = 4 * TEAM;
constexpr int ORDER_THREADS = 1024;
constexpr int SPLITS_IN_FLIGHT = 4;  // for each thread
static_assert(SPLITS_IN_FLIGHT <= TEAM, "one thread reads each split's totals");

PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(teams, TEAMS);
PTXWHEEL_EXPORT(splits_in_flight, SPLITS_IN_FLIGHT);
PTXWHEEL_EXPORT(columns, COLUMNS);
PTXWHEEL_EXPORT(shared_bytes, THREADS * (sizeof(float4) + sizeof(float2)));
PTXWHEEL_EXPORT(order_threads, ORDER_THREADS);
#if __CUDA_ARCH__ >= 900
PTXWHEEL_EXPORT(largest_cluster, 8);  // of this target's decodes
#else
PTXWHEEL_EXPORT(largest_cluster, 1);
#endif

INLINE u32 shared_output(int thread) { return shared_base() + thread * sizeof(float4); }
INLINE u32 shared_total(int thread) { return shared_output(THREADS) + thread * sizeof(float2); }

// The whole warp calls this, even the threads whose row or column does not exist.
INLINE Partial merge_team_splits(const Problem& p, u32 row, bool has_row, int column, int team_in_row) {
  const int member = threadIdx.x % TEAM, splits = has_row ? p.splits : 0;
  Partial merged;
#pragma unroll 1
  for (int first = 0; first < p.splits; first += SPLITS_IN_FLIGHT * p.merge_teams) {
    const auto split = [&](int i) { return first + team_in_row + i * p.merge_teams; };
    float2 total = Partial{}.total;
    if (member < SPLITS_IN_FLIGHT && split(member) < splits)
      total = load_fresh<float2>(partial_total(p, split(member), row));
    float4 outputs[SPLITS_IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < SPLITS_IN_FLIGHT; ++i)
      if (split(i) < splits && column < p.v_size)
        outputs[i] = load_fresh<float4>(partial_output(p, split(i), row) + column);
#pragma unroll
    for (int i = 0; i < SPLITS_IN_FLIGHT; ++i) {
      const float maximum = __shfl_sync(ALL_LANES, total.x, i, TEAM);
      merged.add(p, {outputs[i], {maximum, __shfl_sync(ALL_LANES, total.y, i, TEAM)}});
    }
  }
  return merged;
}

extern "C" __global__ void __launch_bounds__(THREADS) merge(const GRID_CONSTANT Problem p) {
  const u32 team = threadIdx.x / TEAM, team_in_row = team % p.merge_teams;
  const u32 row = blockIdx.x * (TEAMS / p.merge_teams) + team / p.merge_teams;
  const u32 head = row % p.heads, token = row / p.heads;
  const int batch = token / p.q_rows, query = token % p.q_rows;
  const int column = blockIdx.y * COLUMNS + threadIdx.x % TEAM * 4;
  const bool has_row = row < p.output_rows && !is_padding(p, query);

  wait_for_previous_kernel();
  Partial merged = merge_team_splits(p, row, has_row, column, team_in_row);
  store_shared(shared_output(threadIdx.x), merged.output);
  store_shared(shared_total(threadIdx.x), merged.total);
  __syncthreads();
  if (team_in_row != 0 || !has_row || column >= p.v_size) return;
#pragma unroll 4
  for (int step = 1; step < p.merge_teams; ++step) {
    const int other = threadIdx.x + step * TEAM;
    merged.add(p, {load_shared<float4>(shared_output(other)), load_shared<float2>(shared_total(other))});
  }
  merged.store_as_output(p, batch, query, head, column);
}

// One block.
extern "C" __global__ void __launch_bounds__(ORDER_THREADS) check_order(const GRID_CONSTANT Problem p) {
  const bool descends =
      any_in_block(some_descend(p, p.cu_seqlens_q, p.cu_seqlens_q_stride, threadIdx.x, ORDER_THREADS));
  if (threadIdx.x == 0) store_global(const_cast<char*>(p.descends), int(descends));
}
