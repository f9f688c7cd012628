// Attention for many rows, with neither cooperative matrices nor subgroup operations.
//
// SLAB_CHUNKS neighbouring threads are a team, which owns TEAM_ROWS rows. Of their scores, a thread computes
// those of every SLAB_CHUNKS-th key. Of their output, it holds one chunk for each slab of V.
#include "common/softmax.slang"
#include "common/staging.slang"

static const int TEAM_ROWS = ROWS * SLAB_CHUNKS / THREADS, LANE_KEYS = KEYS / SLAB_CHUNKS;

static const int KEYS_A_TURN = FOR_CPU != 0 ? 4 : 1;  // a software driver stores the outputs every turn

static Chunk outputs[V_SLABS][TEAM_ROWS];
static int team;

int lane() { return thread & SLAB_CHUNKS - 1; }
Chunk staged(int key, int chunk) { return unpack_chunk(bit_cast<uint4>(slab[key * SLAB_PITCH + chunk])); }
int team_row(int row) { return team * TEAM_ROWS + row; }

void join_team() {
  team = uint(thread) / SLAB_CHUNKS;
#if FOR_CPU
  // An address that all lanes are known to share is loaded once. The planner keeps a subgroup within a team.
  team = WaveReadLaneFirst(team);
#endif
}

void compute_scores(int first_key) {
  float sums[LANE_KEYS][TEAM_ROWS];
  [unroll] for (int i = 0; i < LANE_KEYS; ++i)
    [unroll] for (int row = 0; row < TEAM_ROWS; ++row) sums[i][row] = 0;
  [loop] for (int number = 0; number < K_SLABS; ++number) {
    unpark();
    stage_slab(k, K_FORMAT, K_CHUNKS, first_key, number);
    const int first_chunk = number * SLAB_CHUNKS;
    [loop] for (int chunk = 0; chunk < min(SLAB_CHUNKS, K_CHUNKS - first_chunk); ++chunk) {
      Chunk keys[LANE_KEYS];
      [unroll] for (int i = 0; i < LANE_KEYS; ++i) keys[i] = staged(lane() + i * SLAB_CHUNKS, chunk);
      [unroll] for (int row = 0; row < TEAM_ROWS; ++row) {
        const Chunk query = unpack_chunk(queries[team_row(row) * Q_PITCH + first_chunk + chunk]);
        [unroll] for (int i = 0; i < LANE_KEYS; ++i) sums[i][row] = query.add_dot_to(sums[i][row], keys[i]);
      }
    }
  }
  [unroll] for (int i = 0; i < LANE_KEYS; ++i)
    [unroll] for (int row = 0; row < TEAM_ROWS; ++row)
      scores[score_index(lane() + i * SLAB_CHUNKS, team_row(row))] = sums[i][row];
}

// By now `scores` holds the weights.
void add_values(int first_key) {
  [unroll] for (int number = 0; number < V_SLABS; ++number) {
    unpark();
    stage_slab(v, V_FORMAT, V_CHUNKS, first_key, number);
    [unroll] for (int row = 0; row < TEAM_ROWS; ++row) outputs[number][row].scale(factors[team_row(row)]);
    [loop] for (int first = 0; first < KEYS; first += KEYS_A_TURN)
      [ForceUnroll] for (int i = 0; i < KEYS_A_TURN; ++i) {
        const Chunk values = staged(first + i, lane());
        [unroll] for (int row = 0; row < TEAM_ROWS; ++row)
          outputs[number][row].add(scores[score_index(first + i, team_row(row))], values);
      }
  }
}

// One copy of the code serves all chunks, which keeps the compile short.
void store_outputs() {
  [loop] for (int turn = 0; turn < V_SLABS * TEAM_ROWS; ++turn) {
    Chunk values = zero_chunk();
    [unroll] for (int number = 0; number < V_SLABS; ++number)
      [unroll] for (int row = 0; row < TEAM_ROWS; ++row)
        if (number * TEAM_ROWS + row == turn) values = outputs[number][row];
    store_output(team_row(turn % TEAM_ROWS), turn / TEAM_ROWS * SLAB_CHUNKS + lane(), values);
  }
}

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void attention(uniform Problem* problem, uniform uint first_group, uint group: SV_GroupID,
               int index: SV_GroupIndex) {
  if (!begin_work(problem, first_group + group, index)) return;
  Softmax softmax = Softmax();
  locate_caches();
  join_team();
  [unroll] for (int number = 0; number < V_SLABS; ++number)
    [unroll] for (int row = 0; row < TEAM_ROWS; ++row) outputs[number][row] = zero_chunk();
  stage_queries();

  KeyWalk tile = KeyWalk();
  if (!tile.is_done()) do {
    compute_scores(tile.first_key);
    barrier();
    softmax.take_tile(tile);
    [unroll] for (int i = 0; i < OWN_KEYS; ++i)
      scores[score_index(first_own_key() + i, own_row())] = weights[i];
    add_values(tile.first_key);
  } while (tile.advance());
  softmax.finish(tile);
  store_outputs();
}
