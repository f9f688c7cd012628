// fp16 attention for many rows, on cooperative matrices.
//
// A team of TEAM subgroups owns M rows. Its members take turns at the matrices along those rows: of the
// tile's scores, and of the output.
#include "common/matrices.slang"
#include "common/softmax.slang"
#include "common/staging.slang"

static const int TEAM = SUBGROUPS * M / ROWS, TEAM_COLUMNS = TEAM * N;
static const int SCORE_MATRICES = KEYS / TEAM_COLUMNS, SLAB_MATRICES = 8 * SLAB_CHUNKS / TEAM_COLUMNS;
static const int WEIGHT_PITCH = KEYS / 8 + 1;

// fp16 would round a weight below 2^-25 to 0, and a long row's many small weights add up.
static const float GAIN = 0x1p15;

groupshared uint4 shared_weights[ROWS * WEIGHT_PITCH];
static Sums outputs[V_SLABS * SLAB_MATRICES];

int first_row() { return subgroup() / TEAM * M; }
int first_column(int matrix) { return matrix * TEAM_COLUMNS + (subgroup() & TEAM - 1) * N; }

void compute_scores(int first_key) {
  Sums sums[SCORE_MATRICES];
  [unroll] for (int i = 0; i < SCORE_MATRICES; ++i) sums[i] = Sums(0.0);
  [loop] for (int number = 0; number < K_SLABS; ++number) {
    unpark();
    stage_slab(k, K_FORMAT, K_CHUNKS, first_key, number);
    const int first_chunk = number * SLAB_CHUNKS;
    [loop] for (int chunk = 0; chunk < min(SLAB_CHUNKS, K_CHUNKS - first_chunk); chunk += K / 8) {
      const Left query = Left.Load<BY_ROW>(queries, first_row() * Q_PITCH + first_chunk + chunk, Q_PITCH);
      [unroll] for (int i = 0; i < SCORE_MATRICES; ++i) {
        const Right keys = Right.Load<BY_COLUMN>(slab, first_column(i) * SLAB_PITCH + chunk, SLAB_PITCH);
        sums[i] = add_product(sums[i], query, keys);
      }
    }
  }
  [unroll] for (int i = 0; i < SCORE_MATRICES; ++i)
    sums[i].Store<BY_COLUMN>(scores, score_index(first_column(i), first_row()), ROWS);
}

void share_weights() {
  [unroll] for (int first = 0; first < OWN_KEYS; first += 8) {
    uint4 pairs;
    [ForceUnroll] for (int i = 0; i < 4; ++i)
      pairs[i] = packHalf2x16(float2(weights[first + 2 * i], weights[first + 2 * i + 1]) * GAIN);
    shared_weights[own_row() * WEIGHT_PITCH + (first_own_key() + first) / 8] = pairs;
  }
}

// The slabs' outputs take turns at the front. Unrolled, the loop would keep each matrix's many addresses in
// registers from one slab to the next.
void add_values(int first_key) {
  [loop] for (int number = 0; number < V_SLABS; ++number) {
    unpark();
    stage_slab(v, V_FORMAT, V_CHUNKS, first_key, number);
    const Sums factor = Sums.Load<BY_COLUMN>(factors, first_row(), 0);  // every column is the same
    [unroll] for (int i = 0; i < SLAB_MATRICES; ++i) outputs[i] = outputs[i] * factor;
    [loop] for (int key = 0; key < KEYS; key += K) {
      const Left weight =
          Left.Load<BY_ROW>(shared_weights, first_row() * WEIGHT_PITCH + key / 8, WEIGHT_PITCH);
      [unroll] for (int i = 0; i < SLAB_MATRICES; ++i) {
        const Right values = Right.Load<BY_ROW>(slab, key * SLAB_PITCH + first_column(i) / 8, SLAB_PITCH);
        outputs[i] = add_product(outputs[i], weight, values);
      }
    }
    [unroll] for (int i = 0; i < SLAB_MATRICES; ++i) {
      const Sums front = outputs[i];
      [unroll] for (int next = 1; next < V_SLABS; ++next)
        outputs[(next - 1) * SLAB_MATRICES + i] = outputs[next * SLAB_MATRICES + i];
      outputs[(V_SLABS - 1) * SLAB_MATRICES + i] = front;
    }
  }
}

// The matrices pass through shared memory, one from each subgroup at a time.
void store_outputs() {
  static const int TEAM_CHUNKS = TEAM_COLUMNS / 8;
  [loop] for (int turn = 0; turn * TEAM_CHUNKS < V_CHUNKS; ++turn) {
    [unroll] for (int i = 0; i < V_SLABS * SLAB_MATRICES; ++i)
      if (i == turn)
        outputs[i].Store<BY_ROW>(scores, first_row() * TEAM_COLUMNS + first_column(0), TEAM_COLUMNS);
    barrier();
    for (uint chunk = thread; chunk < ROWS * TEAM_CHUNKS; chunk += THREADS) {
      Chunk values;
      [ForceUnroll] for (int i = 0; i < 4; ++i) {
        values.low[i] = scores[8 * chunk + i];
        values.high[i] = scores[8 * chunk + 4 + i];
      }
      store_output(chunk / TEAM_CHUNKS, turn * TEAM_CHUNKS + chunk % TEAM_CHUNKS, values);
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
  [unroll] for (int i = 0; i < V_SLABS * SLAB_MATRICES; ++i) outputs[i] = Sums(0.0);
  stage_queries();

  KeyWalk tile = KeyWalk();
  if (!tile.is_done()) do {
    compute_scores(tile.first_key);
    barrier();
    softmax.take_tile(tile);
    share_weights();
    add_values(tile.first_key);
  } while (tile.advance());
  softmax.finish(tile, GAIN);
  store_outputs();
}
