// Appends new keys and values to a cache, and applies rotary embedding to the keys and the queries.
//
// A block owns one head of one new token. blockIdx.y counts through the KV heads, then the query heads.
#include "common/problem.cuh"
#include "common/variants.cuh"
#if QUANTISED
#include "quantised/writing.cuh"
#endif

constexpr int THREADS = 128;
// The new length of a sequence whose tokens do not all have a place. Attention gives NaN for it, and later
// appends keep it.
constexpr int FAILED = -1;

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

// The two rotated values, rounded to the tensors' type, and their columns. The multiply-adds are spelt out,
// so that a quantised cache is made from the very values that a 16-bit one would hold.
INLINE u32 rotate_pair(const Append& a, int position, const char* row, i64 stride, int pair, int& first,
                       int& second) {
  const float cos =
      load_float(a.rotary_cos + position * a.cos_row_stride + pair * a.cos_column_stride, a.rotary_element);
  const float sin =
      load_float(a.rotary_sin + position * a.sin_row_stride + pair * a.sin_column_stride, a.rotary_element);
  first = a.interleaved ? 2 * pair : pair, second = first + (a.interleaved ? 1 : a.rotary_pairs);
  const float x = load_float(row + first * stride, tensor_element());
  const float y = load_float(row + second * stride, tensor_element());
  return pack(fmaf(x, cos, -y * sin), fmaf(x, sin, y * cos));
}

// A position that the tables lack gives NaN.
INLINE void rotate_row(const Append& a, u32 position, const char* source, i64 source_stride, char* target,
                       i64 target_stride) {
  const bool has_angles = position < u32(a.rotary_positions);
  for (int pair = threadIdx.x; pair < a.rotary_pairs; pair += THREADS) {
    int first, second;
    u32 rotated = rotate_pair(a, has_angles ? position : 0, source, source_stride, pair, first, second);
    if (!has_angles) rotated = NAN_PAIR;
    store_global(target + first * target_stride, u16(rotated));
    store_global(target + second * target_stride, u16(rotated >> 16));
  }
  copy_row(source, source_stride, target, target_stride, 2 * a.rotary_pairs, a.qk_size);
}

#if QUANTISED
// Each warp takes 32 columns at a time.
INLINE void quantise_row(const Append& a, bool values, float scale, int position, const char* source,
                         i64 source_stride, char* target, i64 target_stride) {
  const int format = format_of(values), size = values ? +a.v_size : +a.qk_size;
#pragma unroll 1
  for (int column = threadIdx.x; column < size; column += THREADS) {
    u16 bits;
    if (!values && column < 2 * a.rotary_pairs) {
      const int pair = a.interleaved ? column / 2 : column - (column < a.rotary_pairs ? 0 : a.rotary_pairs);
      int first, second;
      const u32 rotated = rotate_pair(a, position, source, source_stride, pair, first, second);
      bits = u16(column == first ? rotated : rotated >> 16);
    } else {
      bits = load_global<u16>(source + column * source_stride);
    }
    if (format == PLAIN) store_global(target + column * target_stride, bits);
    else if (format == FP8)
      store_global(target + column * target_stride, float_to_e4m3(__fdiv_rn(to_float(bits), scale)));
    else
      write_block(format, to_float(bits),
                  target + column / BLOCK_VALUES * block_bytes(format) * target_stride, target_stride);
  }
}
#endif

// A token whose page does not exist is not written. `write` takes the token's rows of K and V, and theirs in
// the caches.
template <class Write>
INLINE void append_token(const Append& a, int batch, int slot, int token, int head, int position,
                         Write write) {
  int row = position;
  if (a.block_table) {
    slot = a.paging.page_of(a.block_table, slot, position, row);
    if (slot == a.paging.pages) return;
  }
  write(a.k + a.k_strides.offset(batch, token, head), a.v + a.v_strides.offset(batch, token, head),
        a.k_cache + a.k_cache_strides.offset(slot, row, head),
        a.v_cache + a.v_cache_strides.offset(slot, row, head));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    append(const GRID_CONSTANT Append a VARIANT_PARAMETER) {
  const int batch = blockIdx.x / a.tokens, token = blockIdx.x % a.tokens;
  const int slot = a.kv_batch_index ? load_index(a.kv_batch_index, a.kv_batch_index_stride, batch) : batch;
  // Every negative length becomes 2^31, which stays out of range whatever token is added to it.
  const u32 length = min(u32(load_index(a.kv_lengths, a.kv_lengths_stride, batch)), 1u << 31);
  const u32 end = length + a.new_keys;
  const bool fits = end <= u32(u32(slot) < u32(a.kv_batch) ? a.capacity : 0);
  if (token == 0 && blockIdx.y == 0) {
    const bool lacks_page = any_in_block(
        fits && a.block_table && a.paging.lacks_page(a.block_table, slot, length, end, threadIdx.x, THREADS));
    if (threadIdx.x == 0) store_global(a.new_lengths + batch, fits && !lacks_page ? int(end) : FAILED);
  }

  for (int head = blockIdx.y; head < a.kv_heads + a.heads; head += gridDim.y) {
    const int q_head = head - a.kv_heads;
    const auto write = [&](const char* k, const char* v, char* k_row, char* v_row) {
#if QUANTISED
      quantise_row(a, false, scales.of(false, batch, head), length + token, k, a.k_strides.column, k_row,
                   a.k_cache_strides.column);
      quantise_row(a, true, scales.of(true, batch, head), 0, v, a.v_strides.column, v_row,
                   a.v_cache_strides.column);
#else
      rotate_row(a, length + token, k, a.k_strides.column, k_row, a.k_cache_strides.column);
      copy_row(v, a.v_strides.column, v_row, a.v_cache_strides.column, 0, a.v_size);
#endif
    };
    if (q_head < 0 && token < a.new_keys && fits)
      append_token(a, batch, slot, token, head, length + token, write);
    if (q_head >= 0 && token < a.queries)
      rotate_row(a, length + (a.queries_in_sequence ? token : 0),
                 a.q + a.q_strides.offset(batch, token, q_head), a.q_strides.column,
                 a.rotated_q + a.rotated_q_strides.offset(batch, token, q_head), a.rotated_q_strides.column);
  }
}
