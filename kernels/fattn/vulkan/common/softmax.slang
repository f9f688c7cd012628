// Online softmax and the output, for every family. It uses no subgroup operation.
//
// A family puts a tile's scores in shared memory, in whatever way suits its products. Here thread t owns row
// t % ROWS, and OWN_KEYS neighbouring keys of each tile.
#pragma once

#include "mask.slang"

// A score is the sum of this many parts, which different threads computed.
[SpecializationConstant] const int PARTS = 1;

static const int ROW_THREADS = THREADS / ROWS;
static const int OWN_KEYS = (KEYS + ROW_THREADS - 1) / ROW_THREADS;

// After the last tile, a family may use `scores` for anything. It holds at least a chunk for each thread.
static const int SCORE_CHUNKS = (PARTS * KEYS * ROWS + 8 * THREADS - 1) / (8 * THREADS) * THREADS;
groupshared float scores[8 * SCORE_CHUNKS];
groupshared int maxima[ROWS];     // as `ordered` gives them
groupshared float factors[ROWS];  // what each row's output is to be multiplied by next

static float weights[OWN_KEYS];

int score_index(int key, int row, int part = 0) { return (part * KEYS + key) * ROWS + row; }
int own_row() { return thread & ROWS - 1; }
int first_own_key() { return int(uint(thread) / ROWS) * OWN_KEYS; }
bool owns_keys() { return KEYS >= ROW_THREADS || first_own_key() < KEYS; }

// Floats compare as these integers do. The function is its own inverse.
int ordered(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

struct Softmax {
  RowMask mask;
  float log2_unit, maximum;
  float sum;  // of this thread's keys

  __init() {
    mask = RowMask(row_of(own_row()));
    log2_unit = p.log2_unit;
    maximum = LOWEST_SCORE;
    sum = 0;
    if (thread < ROWS) maxima[thread] = ordered(asint(LOWEST_SCORE));
  }

  // Turns `scores` into this thread's `weights`, and sets `factors`. Call it between two barriers.
  [mutating] void take_tile(KeyWalk tile) {
    unpark();
    if (PARKED) mask = RowMask(row_of(own_row()));
    float largest = maximum;
    [unroll] for (int i = 0; i < OWN_KEYS; ++i) {
      const int key = owns_keys() ? first_own_key() + i : 0;
      float score = scores[score_index(key, own_row())];
      [unroll] for (int part = 1; part < PARTS; ++part) score += scores[score_index(key, own_row(), part)];
      weights[i] = owns_keys() ? mask.apply(score, tile.first_key + key, tile.is_mixed) : LOWEST_SCORE;
      largest = max(largest, weights[i]);
    }
    if (largest > maximum) InterlockedMax(maxima[own_row()], ordered(asint(largest)));
    barrier();

    largest = asfloat(ordered(maxima[own_row()]));
    const float factor = weight_below(largest, maximum, log2_unit);
    if (thread < ROWS) factors[thread] = factor;
    // A tile's weights are added up first, or a large sum would swallow small ones singly.
    float in_tile = 0;
    [unroll] for (int i = 0; i < OWN_KEYS; ++i) {
      weights[i] =
          asuint(weights[i]) == asuint(LOWEST_SCORE) ? 0 : weight_below(largest, weights[i], log2_unit);
      in_tile += weights[i];
    }
    sum = fma(sum, factor, in_tile);
    maximum = largest;
  }

  // Writes the log-sum-exp, or a split's totals, and sets `factors` for `store_output`. `gain` is what the
  // family multiplied the weights by. A walk that some driver cut short gives NaN.
  void finish(KeyWalk walk, float gain = 1) {
    barrier();
    unpark();
    scores[thread] = sum;
    barrier();
    if (thread < item.rows) {
      float total = item.is_valid && walk.is_done() ? 0 : asfloat(NAN_PAIR), factor = 1, log_sum_exp;
      for (int other = thread; other < THREADS; other += ROWS) total += scores[other];
      const Row row = row_of(thread);
      if (p.partials != 0) {
        *partial_total(item.split, output_row(row)) = float2(maximum, total);
      } else {
        factor = total_row(row.head, maximum, total, log_sum_exp);
        if (p.lse != 0)
          *(float*)(p.lse + p.lse_strides.offset(item.batch, item.first_token + row.query, row.head)) =
              log_sum_exp;
      }
      factors[thread] =
          factor / gain * (V_FORMAT == FP8 ? scale_of(&p.v_scale, item.batch, item.kv_head) : 1);
    }
    barrier();
  }
}

int64_t output_row(Row row) {
  return ((is_packed() ? item.first_token : int64_t(item.batch) * p.q_rows) + row.query) * p.heads + row.head;
}

// An output whose rows are not aligned vectors is written by the merge.
void store_output(int tile_row, int chunk, Chunk sums) {
  if (tile_row >= item.rows || chunk >= V_CHUNKS) return;
  const Row row = row_of(tile_row);
  Chunk values = sums;
  values.scale(factors[tile_row]);
  if (p.partials != 0) {
    float4* place = (float4*)partial_output(item.split, output_row(row)) + 2 * chunk;
    storeAligned<16>(place, values.low);
    storeAligned<16>(place + 1, values.high);
  } else {
    const Address out = p.out + p.out_strides.offset(item.batch, item.first_token + row.query, row.head);
    const uint4 pairs =
        uint4(pack(values.low.xy), pack(values.low.zw), pack(values.high.xy), pack(values.high.zw));
    storeAligned<16>((uint4*)out + chunk, pairs);
  }
}
