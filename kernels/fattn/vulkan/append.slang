// Appends new keys and values to a cache, and applies rotary embedding to the keys and the queries.
//
// A workgroup owns one head of one new token, counting the KV heads first. Each row passes through shared
// memory in the tensors' type, so a quantised cache is made from the very values that a plain one would hold.
#include "common/problem.slang"

// The new length of a sequence whose tokens do not all have a place.
static const int FAILED = -1;
static const int LARGEST_HEAD = 576, MOST_HEADS_AT_ONCE = 65535;

// launch/parameters.py declares the same fields.
struct Append {
  Address q, k, v, rotated_q, k_cache, v_cache, new_lengths;
  Address rotary_cos, rotary_sin, kv_lengths, kv_batch_index, block_table;

  Strides q_strides, k_strides, v_strides, rotated_q_strides, k_cache_strides, v_cache_strides;
  int64_t cos_row_stride, cos_column_stride, sin_row_stride, sin_column_stride;
  int64_t kv_lengths_stride, kv_batch_index_stride;
  Paging paging;

  int tokens, queries, new_keys, heads, kv_heads, qk_size, v_size, kv_batch, capacity;
  int rotary_pairs, rotary_positions, rotary_element, interleaved, queries_in_sequence;

  HeadScale k_scale, v_scale;  // only if the cache is quantised
}

struct Vector {
  Address start;
  int64_t stride;

  Address at(int column) { return start + column * stride; }
}

static Append* a;
groupshared uint staged[LARGEST_HEAD];

float staged_value(int column) { return unpack(staged[column]).x; }

// A position that the tables lack gives NaN.
uint rotated(Vector source, int column, uint position) {
  if (position >= a.rotary_positions) return NAN_PAIR & 0xFFFF;
  const int step = a.interleaved != 0 ? 1 : a.rotary_pairs;
  const bool is_second = a.interleaved != 0 ? column % 2 == 1 : column >= step;
  const int first = is_second ? column - step : column, pair = a.interleaved != 0 ? first / 2 : first;
  const float cosine =
      load_float(a.rotary_cos + position * a.cos_row_stride + pair * a.cos_column_stride, a.rotary_element);
  const float sine =
      load_float(a.rotary_sin + position * a.sin_row_stride + pair * a.sin_column_stride, a.rotary_element);
  const float x = unpack(load_short(source.at(first))).x, y = unpack(load_short(source.at(first + step))).x;
  const float value =
      exact_sum(exact_product(x, is_second ? sine : cosine), exact_product(y, is_second ? cosine : -sine));
  return round_to_16_bits(value);
}

// Rounds to nearest even, and saturates.
uint to_e4m3(float x) {
  if (is_nan(x)) return 0x7F;
  const uint magnitude = min(magnitude_bits(x), asuint(448.0));
  const uint bits = magnitude < asuint(0x1p-6) ? uint(nearest_even(asfloat(magnitude) * 512))
                                               : without_low_bits(magnitude, 20) - (120 << 3);
  return asuint(x) >> 24 & 0x80 | bits;
}

uint level_of(int format, float value, float inverse_scale) {
  const float scaled = exact_product(value, inverse_scale);
  if (magnitude_bits(scaled) >= INFINITY_BITS) return 0;
  if (format == Q4_0) return min(int(exact_sum(scaled, 8.5)), 15);
  const float whole = trunc(scaled);
  return int(whole) + (abs(scaled - whole) >= 0.5 ? sign(scaled) : 0);
}

// One byte of a row of blocks, by the arithmetic of ggml's reference code.
uint block_byte(int format, int byte) {
  const int first = byte / block_bytes(format) * BLOCK_VALUES;
  const int place = byte % block_bytes(format) - BLOCK_SCALE_BYTES;
  float extreme = staged_value(first);  // the first of the largest magnitudes, among which NaN counts
  for (int i = 1; i < BLOCK_VALUES; ++i)
    if (magnitude_bits(staged_value(first + i)) > magnitude_bits(extreme)) extreme = staged_value(first + i);
  const float scale = format == Q8_0 ? exact_quotient(abs(extreme), 127) : extreme * -0.125;
  const float inverse = magnitude_bits(scale) == 0 ? 0 : exact_quotient(1, scale);
  if (place >= 0) {
    const uint level = level_of(format, staged_value(first + place), inverse);
    return format == Q8_0 ? level : level | level_of(format, staged_value(first + place + 16), inverse) << 4;
  }
  // Where the scale overflows, ggml stores infinity. That could make a score -inf, which hides its key.
  if (magnitude_bits(scale) >= asuint(65520.0)) return NAN_PAIR >> 8 * (place + BLOCK_SCALE_BYTES);
  // fp16's largest value would have the scale 516, and 127 times that is infinite in fp16.
  const float stored = format == Q8_0 && !BFLOAT ? min(scale, 515.5) : scale;
  return round_to_16_bits(stored, false) >> 8 * (place + BLOCK_SCALE_BYTES);
}

// The whole workgroup calls this.
void write_row(Vector source, Vector target, int size, int rotary_pairs, uint position, int format,
               float scale) {
  barrier();
  for (int column = thread; column < size; column += THREADS)
    staged[column] =
        column < 2 * rotary_pairs ? rotated(source, column, position) : load_short(source.at(column));
  barrier();
  if (format == PLAIN) {
    for (int column = 2 * thread; column < size; column += 2 * THREADS)
      store_pair(target.at(column), target.stride, staged[column] | staged[column + 1] << 16);
  } else if (format == FP8) {
    for (int column = thread; column < size; column += THREADS) {
      const float scaled = exact_quotient(staged_value(column), scale);
      store_in_word(target.at(column), 0xFF, to_e4m3(scaled));
    }
  } else {
    for (int byte = thread; byte < size / BLOCK_VALUES * block_bytes(format); byte += THREADS)
      store_in_word(target.at(byte), 0xFF, block_byte(format, byte));
  }
}

Vector vector_of(Address tensor, Strides strides, int batch, int row, int head) {
  return Vector(tensor + strides.offset(batch, row, head), strides.column);
}

// A token whose page does not exist is not written.
void append_token(int batch, int slot, int token, int head, int position) {
  int row = position;
  if (a.block_table != 0) {
    slot = a.paging.page_of(a.block_table, slot, position, row);
    if (!a.paging.has(slot)) return;
  }
  write_row(vector_of(a.k, a.k_strides, batch, token, head),
            vector_of(a.k_cache, a.k_cache_strides, slot, row, head), a.qk_size, a.rotary_pairs, position,
            K_FORMAT, K_FORMAT == FP8 ? scale_of(&a.k_scale, batch, head) : 1);
  write_row(vector_of(a.v, a.v_strides, batch, token, head),
            vector_of(a.v_cache, a.v_cache_strides, slot, row, head),
            a.v_size, 0, 0, V_FORMAT, V_FORMAT == FP8 ? scale_of(&a.v_scale, batch, head) : 1);
}

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void append(uniform Append* block, uniform uint first_group, uint group: SV_GroupID,
            int index: SV_GroupIndex) {
  a = block;
  thread = index;
  const uint all_heads = clamp(a.kv_heads + a.heads, 1, MOST_HEADS_AT_ONCE), number = first_group + group;
  const int first_head = number % all_heads;
  const int token = number / all_heads % a.tokens, batch = number / all_heads / a.tokens;
  const int slot =
      a.kv_batch_index != 0 ? load_index(a.kv_batch_index, a.kv_batch_index_stride, batch) : batch;
  // Every negative length becomes 2^31, which stays out of range whatever token is added to it.
  const uint length = min(uint(load_index(a.kv_lengths, a.kv_lengths_stride, batch)), SIGN_BIT);
  const uint end = length + a.new_keys;
  const bool fits = end <= (uint(slot) < a.kv_batch ? a.capacity : 0);
  if (token == 0 && first_head == 0) {
    const bool lacks_page =
        fits && a.block_table != 0 && a.paging.lacks_page(a.block_table, slot, length, end, thread);
    const bool failed = vote(uint(lacks_page || !fits), thread) != 0;
    if (thread == 0) ((int*)a.new_lengths)[batch] = failed ? FAILED : int(end);
  }

  int head = first_head;
  do {  // tested at its end, as KeyWalk.advance explains
    const int q_head = head - a.kv_heads;
    if (q_head < 0 && token < a.new_keys && fits) append_token(batch, slot, token, head, length + token);
    if (q_head >= 0 && q_head < a.heads && token < a.queries)
      write_row(vector_of(a.q, a.q_strides, batch, token, q_head),
                vector_of(a.rotated_q, a.rotated_q_strides, batch, token, q_head), a.qk_size, a.rotary_pairs,
                length + (a.queries_in_sequence != 0 ? token : 0), PLAIN, 1);
    head += MOST_HEADS_AT_ONCE;
  } while (head < a.kv_heads + a.heads);
}
