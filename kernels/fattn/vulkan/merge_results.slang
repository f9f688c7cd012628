// Joins attention results over disjoint keys, weighting each by the exponential of its log-sum-exp.
//
// ROW_THREADS threads own one row of the output. The parts are added in order, so results repeat bit for bit.
#include "common/elements.slang"

static const int ROW_THREADS = 32, MOST_PARTS = 16;

// launch/parameters.py declares the same fields, for both structs.
struct Result {
  Address out, lse;
  Strides out_strides, lse_strides;
  int64_t element;
}

struct Results {
  int queries, heads, size, rows, count, unused;
  Result merged, parts[MOST_PARTS];
}

// FlashAttention marks a row that saw no key with +inf, and we mark it with -inf.
bool saw_no_key(float lse) { return magnitude_bits(lse) == INFINITY_BITS; }

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void merge_results(uniform Results* r, uniform uint first_group, uint group: SV_GroupID,
                   int thread: SV_GroupIndex) {
  const uint row = (first_group + group) * (THREADS / ROW_THREADS) + thread / ROW_THREADS;
  if (row >= r.rows) return;
  const uint head = row % r.heads, query = row / r.heads % r.queries, batch = row / r.heads / r.queries;

  float largest = -3.402823466e38;
  for (int i = 0; i < r.count; ++i) {
    const float lse = *(float*)(r.parts[i].lse + r.parts[i].lse_strides.offset(batch, query, head));
    if (!saw_no_key(lse)) largest = max(largest, lse);
  }

  const Result merged = r.merged;
  for (int column = thread % ROW_THREADS; column < r.size; column += ROW_THREADS) {
    float sum = 0, total = 0;
    for (int i = 0; i < r.count; ++i) {
      const Result part = r.parts[i];
      const float lse = *(float*)(part.lse + part.lse_strides.offset(batch, query, head));
      if (saw_no_key(lse)) continue;  // its output may hold anything
      const Address value =
          part.out + part.out_strides.offset(batch, query, head) + column * part.out_strides.column;
      const float weight = exp2((lse - largest) * LOG2_E);
      total += weight;
      sum += weight * load_float(value, int(part.element));
    }
    const bool is_empty = asuint(total) == 0;
    const float value = is_empty ? 0 : sum / total;
    const Address out =
        merged.out + merged.out_strides.offset(batch, query, head) + column * merged.out_strides.column;
    if (merged.element == FLOAT32) *(float*)out = value;
    else store_in_word(out, 0xFFFF, round_to_16_bits(value, merged.element == BFLOAT16));
    if (column == 0)
      *(float*)(merged.lse + merged.lse_strides.offset(batch, query, head)) =
          is_empty ? minus_infinity() : is_nan(total) ? total : largest + log(total);
  }
}
