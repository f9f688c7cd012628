// Merges the splits of each output row. The order is fixed, so results repeat bit for bit.
//
// A workgroup owns 32 columns, and eight threads make a team that spans them. With few splits each of the 16
// teams has a row to itself; with many, several teams share the splits of one row.
#include "common/problem.slang"

static const int TEAM = 8, TEAMS = THREADS / TEAM, COLUMNS = 4 * TEAM;

// Four columns of a row, over some of the keys, not yet divided by the sum of their weights.
struct Partial {
  float4 values;
  float2 total;  // the maximum score, and the sum of the weights

  [mutating] void add(Partial more) {
    const float maximum = max(total.x, more.total.x);
    const float own = weight_below(maximum, total.x, p.log2_unit);
    const float other = weight_below(maximum, more.total.x, p.log2_unit);
    values = values * own + more.values * other;
    total = float2(maximum, total.y * own + more.total.y * other);
  }
}

groupshared Partial of_threads[THREADS];

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void merge(uniform Problem* problem, uniform uint first_group, uint group: SV_GroupID,
           int index: SV_GroupIndex) {
  p = problem;
  const uint number = first_group + group, column_groups = (p.v_size + COLUMNS - 1) / COLUMNS;
  const uint teams = p.merge_teams, team = index / TEAM, team_in_row = team % teams;
  const uint row = number / column_groups * (TEAMS / teams) + team / teams;
  const uint column = number % column_groups * COLUMNS + index % TEAM * 4;
  const uint head = row % p.heads, token = row / p.heads, batch = token / p.q_rows, query = token % p.q_rows;
  const bool exists = row < p.output_rows && column < p.v_size && !is_padding(query);

  Partial merged = Partial(float4(0), float2(LOWEST_SCORE, 0));
  for (int split = team_in_row; exists && split < p.splits; split += teams)
    merged.add(Partial(loadAligned<16>((float4*)(partial_output(split, row) + 4 * column)),
                       *partial_total(split, row)));
  of_threads[index] = merged;
  barrier();
  if (team_in_row != 0 || !exists) return;
  for (int step = 1; step < teams; ++step) merged.add(of_threads[index + step * TEAM]);

  // The merge also serves an output of any alignment and strides.
  float log_sum_exp;
  const float4 values = merged.values * total_row(head, merged.total.x, merged.total.y, log_sum_exp);
  const int64_t stride = p.out_strides.column;
  const Address out = p.out + p.out_strides.offset(batch, query, head) + column * stride;
  store_pair(out, stride, pack(values.xy));
  store_pair(out + 2 * stride, stride, pack(values.zw));
  if (p.lse != 0 && column == 0) *(float*)(p.lse + p.lse_strides.offset(batch, query, head)) = log_sum_exp;
}
