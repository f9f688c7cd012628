// The two short kernels around the backward pass's main one. `prepare` works out each row's terms and each
// sequence's extremes, and clears the sums of dq. `finish` rounds the sums into the gradients, adding them in
// a fixed order.
//
// A warp owns half a block of rows, with four lanes to a row. All other work is spread over the whole grid.
#include "backward/gradients.cuh"
#include "backward/large_logits.cuh"
#include "common/padding.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(block_rows, BLOCK_ROWS);
PTXWHEEL_EXPORT(row_blocks, WARPS / 2);
PTXWHEEL_EXPORT(shared_bytes, 4 * WARPS);

INLINE i64 grid_thread() { return i64(blockIdx.x) * THREADS + threadIdx.x; }
INLINE i64 grid_threads() { return i64(gridDim.x) * THREADS; }

struct OwnRow {
  bool exists;
  int block = -1;  // in the workspace, or -1 if the warp has none
  WorkItem item;   // the whole sequence
  int warp_first_row, in_block, batch, token, head;

  INLINE OwnRow(const Problem& p, const Gradients& g) {
    const u32 index = blockIdx.x * (WARPS / 2) + threadIdx.x / 64;
    int number = index / g.head_packs;
    in_block = lane_row(threadIdx.x / 32 % 2);
    exists = false;
    if (number >= g.row_blocks) return;
    if (p.cu_seqlens_q) batch = find_packed_sequence(p, BLOCK_ROWS, number);
    else batch = u32(number) / g.sequence_blocks, number -= batch * g.sequence_blocks;
    const u32 first_head = index % g.head_packs * p.packed_heads.value;
    locate_rows(p, batch, first_head / p.group, item);
    item.first_head = first_head;
    if (number < 0 || number >= (item.rows + BLOCK_ROWS - 1) / BLOCK_ROWS) return;
    block = int(first_row_block(p, g, item)) + number;
    warp_first_row = number * BLOCK_ROWS + in_block / 8 * 8;
    exists = number * BLOCK_ROWS + in_block < item.rows;
    const Row row = row_of(p, item, number * BLOCK_ROWS + in_block);
    token = item.first_token + row.query, head = row.head;
  }

  INLINE i64 offset(const Strides& strides) const { return strides.offset(batch, token, head); }
};

template <class Widen> INLINE float dot(uint4 a, uint4 b, float sum, Widen widen) {
  const u32 left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    sum = fmaf(widen(u16(left[i / 2] >> i % 2 * 16)), widen(u16(right[i / 2] >> i % 2 * 16)), sum);
  return sum;
}

// With one branch on the type, which keeps the PTX short.
INLINE float dot(uint4 a, uint4 b, float sum) {
  return is_bf16() ? dot(a, b, sum, bf16_to_float) : dot(a, b, sum, f16_to_float);
}

struct OutputProducts {
  float with_out, with_itself;
};

// The row of d_out times that of out, and times itself. Also copies d_out, where that is wanted.
INLINE OutputProducts multiply_d_out(const Problem& p, const Gradients& g, const OwnRow& row) {
  const char *out = p.out + row.offset(p.out_strides), *d_out = g.d_out + row.offset(g.d_out_strides);
  float with_out = 0.0f, with_itself = 0.0f;
  const auto add = [&](uint4 d_out_chunk, uint4 out_chunk) {
    with_out = dot(d_out_chunk, out_chunk, with_out);
    if (!is_bf16()) with_itself = dot(d_out_chunk, d_out_chunk, with_itself);
  };
  if (g.strided_outputs) {
#pragma unroll 1
    for (int column = threadIdx.x % 4 * 8; column < p.v_size; column += 32) {
      const uint4 chunk = gather_chunk(d_out + column * g.d_out_strides.column, g.d_out_strides.column);
      add(chunk, gather_chunk(out + column * p.out_strides.column, p.out_strides.column));
      if (g.d_out_copy && row.exists)
        store_global(g.d_out_copy + row.offset(g.vector_d_out_strides) + 2 * column, chunk);
    }
  } else {
#pragma unroll 2
    for (int column = threadIdx.x % 4 * 8; column < p.v_size; column += 32)
      add(load_global<uint4>(d_out + 2 * column), load_global<uint4>(out + 2 * column));
  }
  return {sum_over_row(with_out), sum_over_row(with_itself)};
}

// Raises `extreme` to the largest size among the warp's eight rows. Sizes are in the order of their bits.
INLINE void raise_extreme(float& extreme, float of_row) {
  float size = fmaxf(fabsf(of_row), 0.0f);  // which NaN is not
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2)
    size = fmaxf(size, __shfl_xor_sync(ALL_LANES, size, distance));
  if (lane_index() == 0) atomicMax(reinterpret_cast<u32*>(&extreme), __float_as_uint(size));
}

// Each warp takes runs of keys of one sequence and KV head.
INLINE void find_v_norms(const Problem& p, const Gradients& g) {
  constexpr int KEYS = 16;
  const u32 sequence_runs = (p.kv_rows + KEYS - 1) / KEYS;
  const i64 runs = p.cu_seqlens_k ? p.kv_rows / KEYS + p.batch : i64(p.batch) * sequence_runs;
#pragma unroll 1
  for (i64 index = grid_thread() / 32; index < runs * g.kv_heads; index += grid_threads() / 32) {
    int run = int(index / g.kv_heads), batch;
    const int kv_head = int(index - i64(run) * g.kv_heads);
    if (p.cu_seqlens_k) batch = find_sequence_of_keys<KEYS>(p, run);
    else batch = u32(run) / sequence_runs, run -= batch * sequence_runs;
    WorkItem item;
    locate_rows(p, batch, kv_head, item);
    if (run < 0) continue;
    float largest = 0.0f;
#pragma unroll 1
    for (int first = run * KEYS; first < (run + 1) * KEYS; first += 8) {
      const char* v = key_address(p.v, p.v_strides, place_of_key(p, item, first + lane_row(0)), kv_head);
      float square = 0.0f;
#pragma unroll 2
      for (int column = threadIdx.x % 4 * 8; v && column < p.v_size; column += 32) {
        const uint4 chunk = is_strided() ? gather_chunk(v + column * p.v_strides.column, p.v_strides.column)
                                         : load_global<uint4>(v + 2 * column);
        square = dot(chunk, chunk, square);
      }
      largest = fmaxf(largest, sum_over_row(square));
    }
    raise_extreme(extremes_of(g, item)->v_norm, sqrtf(largest));
  }
}

INLINE void note_disorder(const Problem& p, const Gradients& g) {
  if (grid_thread() >= p.batch) return;
  const u32 threads = min(grid_threads(), i64(p.batch));
  if ((p.cu_seqlens_q && some_descend(p, p.cu_seqlens_q, p.cu_seqlens_q_stride, grid_thread(), threads)) ||
      (p.cu_seqlens_k && some_descend(p, p.cu_seqlens_k, p.cu_seqlens_k_stride, grid_thread(), threads)))
    atomicMax(disorder_flag(p, g), 1u);
}

// As many blocks at a time as do not spill, to keep enough loads in flight.
#if __CUDA_ARCH__ >= 1000
constexpr int PREPARE_BLOCKS = 3;
#else
constexpr int PREPARE_BLOCKS = 4;
#endif

extern "C" __global__ void __launch_bounds__(THREADS, PREPARE_BLOCKS)
    prepare(const GRID_CONSTANT Problem p, const GRID_CONSTANT Gradients g,
            const GRID_CONSTANT Dropout dropout) {
#pragma unroll 1
  for (i64 chunk = grid_thread(); chunk < g.dq_copies * g.dq_copy_bytes / 16; chunk += grid_threads())
    store_global(g.dq_sums + 16 * chunk, uint4{});
  if (p.next_item && grid_thread() == 0) *p.next_item = 0;
  if (!is_bf16()) find_v_norms(p, g);
  note_disorder(p, g);

  const OwnRow row(p, g);
  if (row.block < 0) return;
  const float lse = load_global<float>(p.lse + row.offset(p.lse_strides));
  const bool has_weights = row.exists && lse != MINUS_INFINITY;
  bool is_large = has_weights && fabsf(lse) > LARGEST_LSE;
  ExactRow exact{};
  if (__any_sync(ALL_LANES, is_large)) {
    exact = recompute_row(p, g, dropout, row.item, row.warp_first_row);
    is_large &= exact.accounts_for(lse);
    if (lane_index() == 0) atomicMax(&extremes_of(g, row.item)->has_row_maxima, 1u);
  }

  const float d_lse = g.d_lse ? load_global<float>(g.d_lse + row.offset(g.d_lse_strides)) : 0.0f;
  const OutputProducts products = multiply_d_out(p, g, row);
  RowTerms terms{fmaf(lse, LOG2_E, -log2_weight_gain()), products.with_out - d_lse};
  if (is_large) terms = {-log2_fast(exact.maximum_weight) - log2_weight_gain(), exact.output_product - d_lse};
  // A row with no weight at all may have been given any gradient of its log-sum-exp, even NaN.
  if (!has_weights) terms = {};
  if (!is_bf16()) {
    Extremes& extremes = *extremes_of(g, row.item);
    raise_extreme(extremes.d_out_norm, sqrtf(products.with_itself));
    raise_extreme(extremes.mean_gradient, terms.mean_gradient);
  }

  if (threadIdx.x % 4) return;
  const int place = g.for_wgmma ? transposed_place(row.in_block) : row.in_block;
  char* const block_terms = g.row_terms + i64(row.block) * BLOCK_TERMS_BYTES;
  if (g.for_wgmma) {
    store_global(block_terms + place * sizeof(float), -terms.log2_total);
    store_global(block_terms + (BLOCK_ROWS + place) * sizeof(float), -terms.mean_gradient);
  } else {
    store_global(block_terms + place * sizeof(RowTerms), terms);
  }
  const float maximum = is_large ? exact.maximum : 0.0f;
  store_global(g.row_maxima + (i64(row.block) * BLOCK_ROWS + place) * sizeof(float), maximum);
  if (!g.d_sinks || !row.exists) return;
  const float sink = load_float(p.sinks + row.head * p.sink_stride, p.sink_element);
  const float sink_weight = is_large ? exact.sink_weight : __saturatef(exp2_fast((sink - lse) * LOG2_E));
  const i64 token = (p.cu_seqlens_q ? 0 : i64(row.batch) * p.q_rows) + row.token;
  store_global(g.sink_terms + 4 * (i64(row.head) * g.tokens + token), -sink_weight * terms.mean_gradient);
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

// Adds eight columns of a row, from one copy of their block's sums.
INLINE void add_dq_columns(const Gradients& g, const char* columns, float (&sums)[8]) {
  if (g.for_wgmma) {
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float2 pair = load_global<float2>(columns + lane * 16);
      sums[2 * lane] += pair.x, sums[2 * lane + 1] += pair.y;
    }
  } else {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float4 four = load_global<float4>(columns + odd * DQ_VALUE_BYTES);
      sums[odd] += four.x, sums[2 + odd] += four.y, sums[4 + odd] += four.z, sums[6 + odd] += four.w;
    }
  }
}

INLINE void round_dq(const Problem& p, const Gradients& g) {
  const OwnRow row(p, g);
  if (!row.exists) return;
  const float gain = extremes_of(g, row.item)->gradient_gain(g);
  const float scale = row.item.is_invalid() ? NOT_A_NUMBER : g.dqk_scale * inverse_power(gain);
  const u32 upper = row.in_block % 8, half = row.in_block / 8;
  const char* const row_sums =
      g.dq_sums + i64(row.block) * g.dq_block_bytes +
      (g.for_wgmma ? upper * 64 + half * 8 : half * 2 * DQ_VALUE_BYTES + upper * 16);
  char* const dq = g.dq + row.offset(g.dq_strides);
#pragma unroll 1
  for (int column = threadIdx.x % 4 * 8; column < p.qk_size; column += 32) {
    const char* columns = row_sums + column * DQ_COLUMN_BYTES;
    float sums[8] = {-0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f};  // adding to these is free
    add_dq_columns(g, columns, sums);
#pragma unroll 1
    for (int copy = 1; copy < g.dq_copies; ++copy) add_dq_columns(g, columns += g.dq_copy_bytes, sums);
    // Adding 0 gives every zero the same sign, whatever the order in which other zeros were added to it.
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(sums[i], scale, 0.0f);
    u32 pairs[4];
    pack_pairs(sums, pairs);
    store_global(dq + 2 * column, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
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

// Boundaries that are out of order leave some rows with several sequences and some with none, so they make
// every gradient NaN. Returns whether that happened.
INLINE bool invalidate_if_out_of_order(const Problem& p, const Gradients& g) {
  if (!(p.cu_seqlens_q || p.cu_seqlens_k) || !__any_sync(ALL_LANES, load_global<u32>(disorder_flag(p, g))))
    return false;
  const auto fill = [&](char* gradient, i64 words) {
#pragma unroll 1
    for (i64 i = grid_thread(); i < words; i += grid_threads()) store_global(gradient + 4 * i, NAN_PAIR);
  };
  fill(g.dq, p.output_rows * p.qk_size / 2), fill(g.dk, g.dk_elements / 2), fill(g.dv, g.dv_elements / 2);
  if (g.d_sinks) fill(g.d_sinks, p.heads);  // the pair's bits are NaN in fp32 too
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    finish(const GRID_CONSTANT Problem p, const GRID_CONSTANT Gradients g) {
  if (invalidate_if_out_of_order(p, g)) return;
#pragma unroll 1
  for (u32 head = blockIdx.x; g.d_sinks && head < p.heads; head += gridDim.x) sum_sink_terms(p, g, head);
  round_dq(p, g);
  if (p.cu_seqlens_q) clear_padding_of_dq(p, g);
  if (!p.cu_seqlens_k && p.splits == 1) return;
  finish_keys(p, g.dk, g.dk_partials, g.dk_elements, i64(g.kv_heads) * p.qk_size);
  finish_keys(p, g.dv, g.dv_partials, g.dv_elements, i64(g.kv_heads) * p.v_size);
}
