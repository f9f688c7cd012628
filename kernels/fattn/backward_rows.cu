// The two short kernels around the backward pass's main one. `prepare` works out each row's terms and clears
// the sums of dq. `finish` rounds the sums into the gradients, adding them in a fixed order.
//
// A warp owns half a block of rows, with four lanes to a row. All other work is spread over the whole grid.
#include "backward/gradients.cuh"
#include "common/fragment.cuh"
#include "common/padding.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Past this, the log-sum-exp is too coarse to give a row's weights within 3%, unless its sink takes them all.
// The row's gradients are then NaN, which cannot go unnoticed as wrong ones could.
constexpr float LARGEST_LSE = 131072.0f;

PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(block_rows, BLOCK_ROWS);
PTXWHEEL_EXPORT(row_blocks, WARPS / 2);
PTXWHEEL_EXPORT(shared_bytes, 4 * WARPS);

INLINE i64 grid_thread() { return i64(blockIdx.x) * THREADS + threadIdx.x; }
INLINE i64 grid_threads() { return i64(gridDim.x) * THREADS; }

struct OwnRow {
  bool exists;
  i64 block = -1;  // in the workspace, or -1 if the warp has none
  int in_block, batch, token, head;

  INLINE OwnRow(const Problem& p, const Gradients& g) {
    const u32 index = blockIdx.x * (WARPS / 2) + threadIdx.x / 64;
    int number = index / g.kv_heads;
    in_block = lane_row(threadIdx.x / 32 % 2);
    exists = false;
    if (number >= g.row_blocks) return;
    if (p.cu_seqlens_q) batch = find_packed_sequence(p, BLOCK_ROWS, number);
    else batch = u32(number) / g.sequence_blocks, number -= batch * g.sequence_blocks;
    WorkItem item;
    locate_rows(p, batch, index % g.kv_heads, item);
    if (number < 0 || number >= (item.rows + BLOCK_ROWS - 1) / BLOCK_ROWS) return;
    block = first_row_block(p, g, item) + number;
    exists = number * BLOCK_ROWS + in_block < item.rows;
    const Row row = row_of(p, item, number * BLOCK_ROWS + in_block);
    token = item.first_token + row.query, head = row.head;
  }

  INLINE i64 offset(const Strides& strides) const { return strides.offset(batch, token, head); }
};

INLINE float dot(uint4 a, uint4 b, float sum) {
  const u32 left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    sum = fmaf(to_float(u16(left[i / 2] >> i % 2 * 16)), to_float(u16(right[i / 2] >> i % 2 * 16)), sum);
  return sum;
}

// The row of d_out times that of out. Also copies d_out, where that is wanted.
INLINE float output_product(const Problem& p, const Gradients& g, const OwnRow& row) {
  const char *out = p.out + row.offset(p.out_strides), *d_out = g.d_out + row.offset(g.d_out_strides);
  float sum = 0.0f;
  if (g.strided_outputs) {
#pragma unroll 1
    for (int column = threadIdx.x % 4 * 8; column < p.v_size; column += 32) {
      const uint4 chunk = gather_chunk(d_out + column * g.d_out_strides.column, g.d_out_strides.column);
      sum = dot(chunk, gather_chunk(out + column * p.out_strides.column, p.out_strides.column), sum);
      if (g.d_out_copy && row.exists)
        store_global(g.d_out_copy + row.offset(g.vector_d_out_strides) + 2 * column, chunk);
    }
  } else {
#pragma unroll 2
    for (int column = threadIdx.x % 4 * 8; column < p.v_size; column += 32)
      sum = dot(load_global<uint4>(d_out + 2 * column), load_global<uint4>(out + 2 * column), sum);
  }
  sum += __shfl_xor_sync(ALL_LANES, sum, 1);
  return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    prepare(const GRID_CONSTANT Problem p, const GRID_CONSTANT Gradients g) {
#pragma unroll 1
  for (i64 chunk = grid_thread(); chunk < g.dq_copies * g.dq_copy_bytes / 16; chunk += grid_threads())
    store_global(g.dq_sums + 16 * chunk, uint4{});

  const OwnRow row(p, g);
  if (row.block < 0) return;
  const float lse = load_global<float>(p.lse + row.offset(p.lse_strides));
  const float d_lse = g.d_lse ? load_global<float>(g.d_lse + row.offset(g.d_lse_strides)) : 0.0f;
  float mean_gradient = output_product(p, g, row) - d_lse;
  if (threadIdx.x % 4) return;
  const float sink =
      p.sinks ? load_float(p.sinks + row.head * p.sink_stride, p.sink_element) : MINUS_INFINITY;
  if (fabsf(lse) > LARGEST_LSE && lse != sink) mean_gradient = __int_as_float(0x7FFFFFFF);
  // A row with no weight at all may have been given any gradient of its log-sum-exp, even NaN.
  const bool has_weights = row.exists && lse != MINUS_INFINITY;
  const RowTerms terms = has_weights ? RowTerms{lse * LOG2_E, mean_gradient} : RowTerms{};
  store_global(g.row_terms + (row.block * BLOCK_ROWS + row.in_block) * sizeof(RowTerms), terms);
  if (!g.d_sinks || !row.exists) return;
  const i64 token = (p.cu_seqlens_q ? 0 : i64(row.batch) * p.q_rows) + row.token;
  store_global(g.sink_terms + 4 * (i64(row.head) * g.tokens + token),
               -__saturatef(exp2_fast((sink - lse) * LOG2_E)) * terms.mean_gradient);
}

// The sum of `count` vectors that lie `step` bytes apart.
INLINE float4 sum_copies(const char* first, int count, i64 step) {
  float4 sum = load_global<float4>(first);
#pragma unroll 1
  for (int copy = 1; copy < count; ++copy) {
    const float4 next = load_global<float4>(first += step);
    sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
  }
  return sum;
}

INLINE void round_dq(const Problem& p, const Gradients& g) {
  const OwnRow row(p, g);
  if (!row.exists) return;
  const char* sums = g.dq_sums + row.block * g.dq_block_bytes + row.in_block / 8 * 2 * DQ_VALUE_BYTES +
                     row.in_block % 8 * 16;
  // Adding 0 gives every zero the same sign, whatever the order in which other zeros were added to it.
  const auto pair = [&](float a, float b) {
    return pack(fmaf(a, g.dqk_scale, 0.0f), fmaf(b, g.dqk_scale, 0.0f));
  };
#pragma unroll 1
  for (int column = threadIdx.x % 4 * 8; column < p.qk_size; column += 32) {
    const float4 even = sum_copies(sums + column * DQ_COLUMN_BYTES, g.dq_copies, g.dq_copy_bytes);
    const float4 odd =
        sum_copies(sums + column * DQ_COLUMN_BYTES + DQ_VALUE_BYTES, g.dq_copies, g.dq_copy_bytes);
    store_global(g.dq + row.offset(g.dq_strides) + 2 * column,
                 uint4{pair(even.x, odd.x), pair(even.y, odd.y), pair(even.z, odd.z), pair(even.w, odd.w)});
  }
}

INLINE void clear_padding_of_dq(const Problem& p, const Gradients& g) {
  const i64 token_bytes = i64(p.heads) * p.qk_size * 2;
#pragma unroll 1
  for (i64 token = grid_thread() / 32; token < p.q_rows; token += grid_threads() / 32)
    if (is_padding(p, int(token)))
#pragma unroll 1
      for (i64 byte = 16 * lane_index(); byte < token_bytes; byte += 16 * 32)
        store_global(g.dq + token * token_bytes + byte, uint4{});
}

// Adds up the splits of dk or dv, if there are any, and clears the packed keys that are in no sequence.
INLINE void finish_keys(const Problem& p, char* result, const char* partials, i64 elements,
                        i64 key_elements) {
  const i64 begin = p.cu_seqlens_k ? key_boundary(p, 0) * key_elements : 0;
  const i64 end = p.cu_seqlens_k ? max(key_boundary(p, p.batch) * key_elements, begin) : elements;
#pragma unroll 1
  for (i64 i = 4 * grid_thread(); i < elements - (end - begin); i += 4 * grid_threads())
    store_global(result + 2 * (i < begin ? i : i - begin + end), uint2{});
  if (p.splits == 1) return;
#pragma unroll 1
  for (i64 i = begin + 4 * grid_thread(); i < end; i += 4 * grid_threads()) {
    const float4 sum = sum_copies(partials + 4 * i, p.splits, 4 * elements);
    store_global(result + 2 * i, uint2{pack(sum.x, sum.y), pack(sum.z, sum.w)});
  }
}

// A whole block sums the terms of one head.
INLINE void sum_sink_terms(const Problem& p, const Gradients& g, int head) {
  float sum = 0.0f;
#pragma unroll 1
  for (int token = threadIdx.x; token < g.tokens; token += THREADS)
    if (!is_padding(p, token)) sum += load_global<float>(g.sink_terms + 4 * (i64(head) * g.tokens + token));
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (lane_index() == 0) store_shared(shared_base() + threadIdx.x / 32 * 4, sum);
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) sum += load_shared<float>(shared_base() + 4 * warp);
    store_global(g.d_sinks + 4 * i64(head), sum);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS)
    finish(const GRID_CONSTANT Problem p, const GRID_CONSTANT Gradients g) {
#pragma unroll 1
  for (u32 head = blockIdx.x; g.d_sinks && head < p.heads; head += gridDim.x) sum_sink_terms(p, g, head);
  round_dq(p, g);
  if (p.cu_seqlens_q) clear_padding_of_dq(p, g);
  if (!p.cu_seqlens_k && p.splits == 1) return;
  finish_keys(p, g.dk, g.dk_partials, g.dk_elements, i64(g.kv_heads) * p.qk_size);
  finish_keys(p, g.dv, g.dv_partials, g.dv_elements, i64(g.kv_heads) * p.v_size);
}
