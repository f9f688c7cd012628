// Joins attention results over disjoint keys, weighting each by the exponential of its log-sum-exp.
//
// A warp owns one row of the output. The parts are added in order, so results repeat bit for bit.
#include "common/elements.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32, MOST_PARTS = 16;
constexpr int COLUMNS_AT_ONCE = 4;  // for each lane

PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(block_rows, WARPS);
PTXWHEEL_EXPORT(most_parts, MOST_PARTS);

// launch/parameters.py declares the same fields, for both structs.
struct Result {
  char *out, *lse;
  Strides out_strides, lse_strides;
  i64 element;
};

struct Results {
  int queries, heads, size, rows, count, unused;
  Result merged, parts[MOST_PARTS];
};

INLINE void store_float(char* address, int element, float x) {
  if (element == FLOAT32) store_global(address, x);
  else store_global(address, u16(element == BFLOAT16 ? pack_bf16(x, 0.0f) : pack_f16(x, 0.0f)));
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_results(const GRID_CONSTANT Results r) {
  const u32 row = blockIdx.x * WARPS + threadIdx.x / 32;
  if (row >= r.rows) return;
  const int head = row % r.heads, query = row / r.heads % r.queries, batch = row / r.heads / r.queries;

  // FlashAttention marks a row that saw no key with +inf, and we mark it with -inf.
  const auto lse_of = [&](const Result& part) {
    const float lse = load_global<float>(part.lse + part.lse_strides.offset(batch, query, head));
    return lse == -MINUS_INFINITY ? MINUS_INFINITY : lse;
  };
  float largest = MINUS_INFINITY;
#pragma unroll 1
  for (int i = 0; i < r.count; ++i) largest = fmaxf(largest, lse_of(r.parts[i]));

  float total = 0.0f;
#pragma unroll 1
  for (int first = lane_index(); first < r.size; first += 32 * COLUMNS_AT_ONCE) {
    float sums[COLUMNS_AT_ONCE] = {};
    total = 0.0f;
#pragma unroll 2
    for (int i = 0; i < r.count; ++i) {
      const Result& part = r.parts[i];
      const float lse = lse_of(part), weight = exp2_fast((lse - largest) * LOG2_E);
      if (lse == MINUS_INFINITY) continue;  // its output may hold anything
      total += weight;
      const char* values = part.out + part.out_strides.offset(batch, query, head);
#pragma unroll
      for (int j = 0; j < COLUMNS_AT_ONCE; ++j)
        if (const int column = first + 32 * j; column < r.size)
          sums[j] += weight * load_float(values + column * part.out_strides.column, part.element);
    }
    char* out = r.merged.out + r.merged.out_strides.offset(batch, query, head);
#pragma unroll
    for (int j = 0; j < COLUMNS_AT_ONCE; ++j)
      if (const int column = first + 32 * j; column < r.size)
        store_float(out + column * r.merged.out_strides.column, r.merged.element,
                    total == 0.0f ? 0.0f : sums[j] / total);
  }
  if (lane_index() == 0)
    store_global(r.merged.lse + r.merged.lse_strides.offset(batch, query, head), largest + logf(total));
}
