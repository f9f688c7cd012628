// Attention for a few rows, which reads K and V straight from memory, each byte once.
//
// For the scores, PARTS neighbouring threads share a key and take its chunks in turn. For the output, a
// thread owns one chunk of every row, over every KEY_GROUPS-th key; the groups are added up at the end.
#include "common/softmax.slang"
#include "common/staging.slang"

static const int KEY_LANES = THREADS / PARTS, LANE_KEYS = KEYS / KEY_LANES;
static const int KEY_GROUPS = THREADS / V_CHUNKS;

groupshared float shared_weights[KEYS * ROWS];
static Chunk outputs[ROWS];

void compute_scores(int first_key) {
  unpark();
  const int part = thread & PARTS - 1, lane = uint(thread) / PARTS;
  Address rows[LANE_KEYS];
  float sums[LANE_KEYS][ROWS];
  [unroll] for (int i = 0; i < LANE_KEYS; ++i) {
    rows[i] = k.row(first_key + lane + i * KEY_LANES);
    [unroll] for (int row = 0; row < ROWS; ++row) sums[i][row] = 0;
  }
  for (int chunk = part; chunk < K_CHUNKS; chunk += PARTS) {
    Chunk keys[LANE_KEYS];
    [unroll] for (int i = 0; i < LANE_KEYS; ++i)
      keys[i] = load_chunk(K_FORMAT, rows[i], k.column_stride, chunk);
    [unroll] for (int row = 0; row < ROWS; ++row) {
      const Chunk query = unpack_chunk(queries[row * Q_PITCH + chunk]);
      [unroll] for (int i = 0; i < LANE_KEYS; ++i) sums[i][row] = query.add_dot_to(sums[i][row], keys[i]);
    }
  }
  [unroll] for (int i = 0; i < LANE_KEYS; ++i)
    [unroll] for (int row = 0; row < ROWS; ++row)
      scores[score_index(lane + i * KEY_LANES, row, part)] = sums[i][row];
}

void add_values(int first_key) {
  unpark();
  const int group = uint(thread) / V_CHUNKS, chunk = uint(thread) % V_CHUNKS;
  [unroll] for (int row = 0; row < ROWS; ++row) outputs[row].scale(factors[row]);
  for (int key = group < KEY_GROUPS ? group : KEYS; key < KEYS; key += KEY_GROUPS) {
    const Chunk values = load_chunk(V_FORMAT, v.row(first_key + key), v.column_stride, chunk);
    [unroll] for (int row = 0; row < ROWS; ++row)
      outputs[row].add(shared_weights[score_index(key, row)], values);
  }
}

void add_up_groups_and_store() {
  for (int row = 0; row < item.rows; ++row) {
    Chunk own = outputs[0];
    [unroll] for (int other = 1; other < ROWS; ++other)
      if (other == row) own = outputs[other];
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      scores[i * THREADS + thread] = own.low[i];
      scores[(4 + i) * THREADS + thread] = own.high[i];
    }
    barrier();
    if (thread < V_CHUNKS) {
      for (int other = thread + V_CHUNKS; other < KEY_GROUPS * V_CHUNKS; other += V_CHUNKS)
        [ForceUnroll] for (int i = 0; i < 4; ++i) {
          own.low[i] += scores[i * THREADS + other];
          own.high[i] += scores[(4 + i) * THREADS + other];
        }
      store_output(row, thread, own);
    }
    barrier();
  }
}

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void attention(uniform Problem* problem, uniform uint first_group, uint group: SV_GroupID,
               int index: SV_GroupIndex) {
  if (!begin_work(problem, first_group + group, index)) return;
  Softmax softmax = Softmax();
  locate_caches();
  [unroll] for (int row = 0; row < ROWS; ++row) outputs[row] = zero_chunk();
  stage_queries();
  barrier();

  KeyWalk tile = KeyWalk();
  if (!tile.is_done()) do {
    compute_scores(tile.first_key);
    barrier();
    softmax.take_tile(tile);
    [unroll] for (int i = 0; i < OWN_KEYS; ++i)
      if (owns_keys()) shared_weights[score_index(first_own_key() + i, own_row())] = weights[i];
    barrier();
    add_values(tile.first_key);
  } while (tile.advance());
  softmax.finish(tile);
  add_up_groups_and_store();
}
