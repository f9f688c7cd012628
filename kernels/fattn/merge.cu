// Merges the splits of each output row. The order is fixed, so results repeat bit for bit.
//
// A block owns 32 columns, and eight threads make a team that spans them. With few splits each of the 16
// teams has a row to itself; with many, several teams share the splits of one row.
#include "common/padding.cuh"
#include "common/softmax.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int TEAM = 8, TEAMS = 16, THREADS = TEAM * TEAMS, COLUMNS = 4 * TEAM;
constexpr int SPLITS_IN_FLIGHT = 4;  // for each thread

// Four columns of a row, over some of the keys, not yet divided by the sum of their weights.
struct Partial {
  float4 output = {};
  float2 total = {LOWEST_SCORE, 0.0f};  // the maximum score, and the sum of the weights

  INLINE void add(const Problem& p, const Partial& more) {
    const float maximum = fmaxf(total.x, more.total.x);
    const float own = exp2_fast((total.x - maximum) * p.log2_unit);
    const float other = exp2_fast((more.total.x - maximum) * p.log2_unit);
    output = {output.x * own + more.output.x * other, output.y * own + more.output.y * other,
              output.z * own + more.output.z * other, output.w * own + more.output.w * other};
    total = {maximum, total.y * own + more.total.y * other};
  }
};

PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(teams, TEAMS);
PTXWHEEL_EXPORT(splits_in_flight, SPLITS_IN_FLIGHT);
PTXWHEEL_EXPORT(columns, COLUMNS);
PTXWHEEL_EXPORT(shared_bytes, THREADS * (sizeof(float4) + sizeof(float2)));

INLINE u32 shared_output(int thread) { return shared_base() + thread * sizeof(float4); }
INLINE u32 shared_total(int thread) { return shared_output(THREADS) + thread * sizeof(float2); }

INLINE Partial merge_team_splits(const Problem& p, u32 row, int column, int team_in_row) {
  Partial merged;
#pragma unroll 1
  for (int first = team_in_row; first < p.splits; first += SPLITS_IN_FLIGHT * p.merge_teams) {
    Partial partials[SPLITS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < SPLITS_IN_FLIGHT; ++i)
      if (const int split = first + i * p.merge_teams; split < p.splits)
        partials[i] = {load_fresh<float4>(partial_output(p, split, row) + column),
                       load_fresh<float2>(partial_total(p, split, row))};
#pragma unroll
    for (int i = 0; i < SPLITS_IN_FLIGHT; ++i) merged.add(p, partials[i]);
  }
  return merged;
}

extern "C" __global__ void __launch_bounds__(THREADS) merge(const GRID_CONSTANT Problem p) {
  const u32 team = threadIdx.x / TEAM, team_in_row = team % p.merge_teams;
  const u32 row = blockIdx.x * (TEAMS / p.merge_teams) + team / p.merge_teams;
  const u32 head = row % p.heads, token = row / p.heads;
  const int batch = token / p.q_rows, query = token % p.q_rows;
  const int column = blockIdx.y * COLUMNS + threadIdx.x % TEAM * 4;
  const bool exists = row < p.output_rows && column < p.v_size && !is_padding(p, query);

  wait_for_previous_kernel();
  Partial merged;
  if (exists) merged = merge_team_splits(p, row, column, team_in_row);
  store_shared(shared_output(threadIdx.x), merged.output);
  store_shared(shared_total(threadIdx.x), merged.total);
  __syncthreads();
  if (team_in_row != 0 || !exists) return;
#pragma unroll 4
  for (int step = 1; step < p.merge_teams; ++step) {
    const int other = threadIdx.x + step * TEAM;
    merged.add(p, {load_shared<float4>(shared_output(other)), load_shared<float2>(shared_total(other))});
  }

  // Elements are stored one at a time, so the merge also serves an `out` of any alignment and strides.
  const RowTotal total = total_row(p, head, merged.total.x, merged.total.y);
  const float values[4] = {merged.output.x, merged.output.y, merged.output.z, merged.output.w};
  char* out = p.out + p.out_strides.offset(batch, query, head);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_global(out + (column + i) * p.out_strides.column, u16(pack(values[i] * total.factor, 0.0f)));
  if (p.lse && column == 0) store_global(p.lse + p.lse_strides.offset(batch, query, head), total.log_sum_exp);
}
