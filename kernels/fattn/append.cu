// Appends new keys and values to a cache, and applies rotary embedding to the keys and the queries.
//
// A block owns one head of one new token. blockIdx.y counts through the KV heads, then the query heads.
#include "common/problem.cuh"

constexpr int THREADS = 128;

PTXWHEEL_EXPORT(threads, THREADS);

// launch/parameters.py declares the same fields. Optional arrays are null; strides are in bytes.
struct Append {
  const char *q, *k, *v;
  char *rotated_q, *k_cache, *v_cache;
  int* new_lengths;
  const char *rotary_cos, *rotary_sin, *kv_lengths, *kv_batch_index, *block_table;

  Strides q_strides, k_strides, v_strides, rotated_q_strides, k_cache_strides, v_cache_strides;
  i64 cos_row_stride, cos_column_stride, sin_row_stride, sin_column_stride, kv_lengths_stride,
      kv_batch_index_stride;
  Paging paging;

  int tokens, queries, new_keys, heads, kv_heads, qk_size, v_size, kv_batch, capacity;
  int rotary_pairs, rotary_positions, rotary_element, interleaved, queries_in_sequence;
};

INLINE void copy_row(const char* source, i64 source_stride, char* target, i64 target_stride, int first,
                     int columns) {
  for (int column = first + threadIdx.x; column < columns; column += THREADS)
    store_global(target + column * target_stride, load_global<u16>(source + column * source_stride));
}

INLINE void rotate_row(const Append& a, int position, const char* source, i64 source_stride, char* target,
                       i64 target_stride) {
  position = min(position, a.rotary_positions - 1);  // only for a token that the cache has no room for
  for (int pair = threadIdx.x; pair < a.rotary_pairs; pair += THREADS) {
    const float cos = load_float(a.rotary_cos + position * a.cos_row_stride + pair * a.cos_column_stride,
                                 a.rotary_element);
    const float sin = load_float(a.rotary_sin + position * a.sin_row_stride + pair * a.sin_column_stride,
                                 a.rotary_element);
    const int first = a.interleaved ? 2 * pair : pair, second = first + (a.interleaved ? 1 : a.rotary_pairs);
    const float x = load_float(source + first * source_stride, tensor_element());
    const float y = load_float(source + second * source_stride, tensor_element());
    const u32 rotated = pack(x * cos - y * sin, x * sin + y * cos);
    store_global(target + first * target_stride, u16(rotated));
    store_global(target + second * target_stride, u16(rotated >> 16));
  }
  copy_row(source, source_stride, target, target_stride, 2 * a.rotary_pairs, a.qk_size);
}

// A position, cache row or page out of range drops the token.
INLINE void append_token(const Append& a, int batch, int token, int head, int position) {
  int slot = a.kv_batch_index ? load_index(a.kv_batch_index, a.kv_batch_index_stride, batch) : batch,
      row = position;
  if (position >= a.capacity || u32(slot) >= u32(a.kv_batch)) return;
  if (a.block_table) {
    slot = a.paging.page_of(a.block_table, slot, position, row);
    if (slot == a.paging.pages) return;
  }
  rotate_row(a, position, a.k + a.k_strides.offset(batch, token, head), a.k_strides.column,
             a.k_cache + a.k_cache_strides.offset(slot, row, head), a.k_cache_strides.column);
  copy_row(a.v + a.v_strides.offset(batch, token, head), a.v_strides.column,
           a.v_cache + a.v_cache_strides.offset(slot, row, head), a.v_cache_strides.column, 0, a.v_size);
}

extern "C" __global__ void __launch_bounds__(THREADS) append(const GRID_CONSTANT Append a) {
  const int batch = blockIdx.x / a.tokens, token = blockIdx.x % a.tokens;
  const int length = clamp(load_index(a.kv_lengths, a.kv_lengths_stride, batch), 0, a.capacity);
  if (token == 0 && blockIdx.y == 0 && threadIdx.x == 0)
    store_global(a.new_lengths + batch, min(length + a.new_keys, a.capacity));

  for (int head = blockIdx.y; head < a.kv_heads + a.heads; head += gridDim.y) {
    const int q_head = head - a.kv_heads;
    if (q_head < 0 && token < a.new_keys) append_token(a, batch, token, head, length + token);
    if (q_head >= 0 && token < a.queries)
      rotate_row(a, length + (a.queries_in_sequence ? token : 0),
                 a.q + a.q_strides.offset(batch, token, q_head), a.q_strides.column,
                 a.rotated_q + a.rotated_q_strides.offset(batch, token, q_head), a.rotated_q_strides.column);
  }
}
