// Merges the splits of each output row by their log-sum-exps, in a fixed order, so results repeat bit for
// bit.
//
// A block owns 32 columns, and eight threads make a team that spans them. With few splits each of the 16
// teams has a row to itself; with many, several teams deal out the splits of one row.
#include "common/softmax.cuh"
#include "common/work.cuh"

constexpr int TEAM = 8, TEAMS = 16, COLUMNS = 4 * TEAM;
constexpr int BATCH = 4;  // splits that a thread has in flight

struct alignas(16) Merged {
  float4 output = {};
  float top = LOWEST_LOGIT, sum = 0.0f;

  INLINE void add(float4 values, float other_top, float other_sum) {
    const float new_top = fmaxf(top, other_top);
    const float own = exp2_fast(top - new_top), other = exp2_fast(other_top - new_top);
    output = {output.x * own + values.x * other, output.y * own + values.y * other,
              output.z * own + values.z * other, output.w * own + values.w * other};
    sum = sum * own + other_sum * other;
    top = new_top;
  }
};

PTXWHEEL_EXPORT(threads, TEAM * TEAMS);
PTXWHEEL_EXPORT(teams, TEAMS);
PTXWHEEL_EXPORT(splits_in_flight, BATCH);
PTXWHEEL_EXPORT(columns, COLUMNS);
PTXWHEEL_EXPORT(shared_bytes, TEAM * TEAMS * sizeof(Merged));

INLINE Merged merge_share(const Problem& p, u32 row, int column, int own_team) {
  Merged merged;
#pragma unroll 1
  for (int first = own_team; first < p.splits; first += BATCH * p.merge_teams) {
    float4 values[BATCH];
    float log2_sums[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int split = first + i * p.merge_teams;
      values[i] = split < p.splits ? load_global<float4>(partial_output(p, split, row) + column) : float4{};
      log2_sums[i] = split < p.splits ? load_global<float>(partial_lse(p, split, row)) : MINUS_INFINITY;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) merged.add(values[i], log2_sums[i], 1.0f);
  }
  return merged;
}

extern "C" __global__ void __launch_bounds__(TEAM * TEAMS) merge(const GRID_CONSTANT Problem p) {
  const u32 team = threadIdx.x / TEAM, own_team = team % p.merge_teams;
  const u32 row = blockIdx.x * (TEAMS / p.merge_teams) + team / p.merge_teams;
  const u32 head = row % p.heads, token = row / p.heads;
  const int batch = token / p.q_rows, query = token % p.q_rows;
  const int column = blockIdx.y * COLUMNS + threadIdx.x % TEAM * 4;
  // Padding around packed sequences has no partial results.
  const bool padding =
      p.cu_seqlens_q && (query < query_boundary(p, 0) || query >= query_boundary(p, p.batch));
  const bool exists = row < p.output_rows && column < p.v_size && !padding;

  Merged merged;
  if (exists) merged = merge_share(p, row, column, own_team);
  store_shared(shared_base() + threadIdx.x * sizeof(Merged), merged);
  __syncthreads();
  if (own_team != 0 || !exists) return;
#pragma unroll 4
  for (int step = 1; step < p.merge_teams; ++step) {
    const Merged other = load_shared<Merged>(shared_base() + (threadIdx.x + step * TEAM) * sizeof(Merged));
    merged.add(other.output, other.top, other.sum);
  }

  // One element at a time: this is also the way out for an `out` of any alignment and strides.
  const RowTotal total = total_row_with_sink(p, head, merged.top, merged.sum);
  const float values[4] = {merged.output.x, merged.output.y, merged.output.z, merged.output.w};
  char* out = p.out + p.out_strides.offset(batch, query, head);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_global(out + (column + i) * p.out_strides.column, u16(pack(values[i] * total.factor, 0.0f)));
  if (p.lse && column == 0)
    store_global(p.lse + p.lse_strides.offset(batch, query, head), total.log2_sum * LN_2);
}
