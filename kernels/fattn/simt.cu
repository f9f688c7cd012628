// Flash attention on CUDA cores, for GPUs or types without mma.sync.
//
// A block takes one work item of 64 query rows, 16 to a warp, and the V_SIZE output columns that blockIdx.y
// names. Q, K and V pass through shared memory in panels of 64 x 64, widened to fp32 on the way, so
// each element is converted once and any head size fits in 48 KB.
#include "common/epilogue.cuh"
#include "common/mask.cuh"
#include "common/padding.cuh"
#include "common/variants.cuh"
#if QUANTISED
#include "quantised/floats.cuh"
#endif

constexpr int THREADS = 128;
constexpr int SIDE = 64;  // of a panel: the tile's rows, its keys, and the columns staged at once
constexpr u32 PITCH = (SIDE + 4) * 4;  // padded, so that rows start in different banks
constexpr u32 PANEL_BYTES = SIDE * PITCH;
static_assert(V_SIZE % SIDE == 0);

PTXWHEEL_EXPORT(v_size, V_SIZE);
PTXWHEEL_EXPORT(tile_keys, SIDE);
PTXWHEEL_EXPORT(tile_rows, SIDE);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(shared_bytes, 2 * PANEL_BYTES);

// `locate(row, address)` says whether a row may be read; the others, and columns from `columns` on, become
// zeros.
template <class Locate>
INLINE void stage_panel(u32 panel, int rows, int first_column, int columns, i64 column_stride,
                        Locate locate) {
  const int column = first_column + threadIdx.x % 8 * 8;
#pragma unroll 2
  for (int row = threadIdx.x / 8; row < rows; row += THREADS / 8) {
    const char* source;
    uint4 chunk{};
    if (locate(row, source) && column < columns)
      chunk = is_strided() ? gather_chunk(source + column * column_stride, column_stride)
                           : load_global<uint4>(source + 2 * column);
    const auto widen = [](u32 a, u32 b) {
      return float4{to_float(u16(a)), to_float(u16(a >> 16)), to_float(u16(b)), to_float(u16(b >> 16))};
    };
    // Half of a row's threads store their second four values first, so that each store meets every bank once.
    const bool swapped = threadIdx.x & 4;
    if (swapped) chunk = {chunk.z, chunk.w, chunk.x, chunk.y};
    const u32 destination = panel + row * PITCH + threadIdx.x % 8 * 32;
    store_shared(destination + (swapped ? 16 : 0), widen(chunk.x, chunk.y));
    store_shared(destination + (swapped ? 0 : 16), widen(chunk.z, chunk.w));
  }
}

#if QUANTISED
// The same for all rows of a quantised K or V.
template <class Locate>
INLINE void stage_quantised(int format, u32 panel, int first_column, int columns, i64 stride, Locate locate) {
  const int column = first_column + threadIdx.x % 8 * 8;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < SIDE; row += THREADS / 8) {
    const char* source;
    const bool readable = locate(row, source) && column < columns;
    float x[8];
    load_eight_floats(format, readable ? source : nullptr, column, stride, is_strided(), x);
    const float4 first{x[0], x[1], x[2], x[3]}, second{x[4], x[5], x[6], x[7]};
    const bool swapped = threadIdx.x & 4;
    const u32 destination = panel + row * PITCH + threadIdx.x % 8 * 32;
    store_shared(destination + (swapped ? 16 : 0), swapped ? second : first);
    store_shared(destination + (swapped ? 0 : 16), swapped ? first : second);
  }
}
#endif

// `q_rows` is the first of the lane's two rows.
INLINE void score_panel(u32 q_rows, u32 k_panel, float (&scores)[SIDE / 2]) {
#pragma unroll 1
  for (u32 offset = 0; offset < 4 * SIDE; offset += 16) {
    const float4 q[2] = {load_shared<float4>(q_rows + offset),
                         load_shared<float4>(q_rows + 8 * PITCH + offset)};
#pragma unroll
    for (int j = 0; j < SIDE / 4; ++j) {
      const float4 k = load_shared<float4>(k_panel + (lane_column() + fragment_column(j)) * PITCH + offset);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& score = scores[fragment_index(half, j)];
        score = fmaf(q[half].w, k.w, fmaf(q[half].z, k.z, fmaf(q[half].y, k.y, fmaf(q[half].x, k.x, score))));
      }
    }
  }
}

// Of every eight keys, the weights of the even ones come first, so that storing them meets every bank once.
INLINE u32 weight_offset(u32 key) { return 4 * (key / 8 * 8 + key % 2 * 4 + key % 8 / 2); }

INLINE void sum_panel(u32 weight_rows, u32 v_panel, float* output) {
#pragma unroll 2
  for (int key = 0; key < SIDE; ++key) {
    const float upper = load_shared<float>(weight_rows + weight_offset(key)),
                lower = load_shared<float>(weight_rows + 8 * PITCH + weight_offset(key));
#pragma unroll
    for (int i = 0; i < SIDE / 2; i += 4) {
      const float2 v = load_shared<float2>(v_panel + key * PITCH + 4 * (lane_column() + 2 * i));
      output[i] += upper * v.x, output[i + 1] += upper * v.y;
      output[i + 2] += lower * v.x, output[i + 3] += lower * v.y;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention(const GRID_CONSTANT Problem p VARIANT_PARAMETER) {
  if (!write_uncovered_tokens(p) || p.work_items == 0) return;
  const WorkItem item = locate_block_item<SIDE>(p, SIDE);
  if (item.rows <= 0) return;
  const int first_row = threadIdx.x / 32 * 16, first_column = blockIdx.y * V_SIZE;
  const bool has_rows = first_row < item.rows;  // the other warps only help to load
  const u32 row_panel = shared_base(), key_panel = row_panel + PANEL_BYTES;
  const u32 own_rows = row_panel + (first_row + lane_row(0)) * PITCH;
  Softmax softmax;
  float output[V_SIZE / 2] = {};

#pragma unroll 1
  for (KeyWalk<SIDE> walk(p, item); !walk.done(); walk.advance(p, item)) {
    const KeyTile tile = walk.tile();
    const auto stage_keys = [&](bool values, const char* tensor, const Strides& strides, int column,
                                int columns) {
      const auto locate = [&](int row, const char*& address) {
        address = key_address(tensor, strides, place_of_key(p, item, tile.first_key + row), item.kv_head);
        return address != nullptr;
      };
#if QUANTISED
      if (format_of(values) != PLAIN)
        return stage_quantised(format_of(values), key_panel, column, columns, strides.column, locate);
#endif
      stage_panel(key_panel, SIDE, column, columns, strides.column, locate);
    };

    float scores[SIDE / 2] = {};
#pragma unroll 1
    for (int column = 0; column < p.qk_size; column += SIDE) {
      stage_panel(row_panel, (item.rows + 15) / 16 * 16, column, p.qk_size, p.q_strides.column,
                  [&](int row, const char*& address) { return query_address(p, item, row, address); });
      stage_keys(false, p.k, p.k_strides, column, p.qk_size);
      __syncthreads();
      if (has_rows) score_panel(own_rows, key_panel, scores);
      __syncthreads();
    }

    // The weights take Q's place, so that a lane can read those of its whole rows.
    if (has_rows) {
#if QUANTISED
      if (format_of(false) == FP8) scale_fragment(scores, scales.of(false, item.batch, item.kv_head));
#endif
      apply_mask(p, item, first_row, tile, scores);
      if (__any_sync(ALL_LANES, softmax.find_largest(p, scores)))
        softmax.raise_maximum(p, scores), softmax.rescale_output(output);
      softmax.exponentiate(p, scores);
#if DROPOUT
      drop_weights(p, dropout, item, first_row, tile.first_key, scores);
#endif
#pragma unroll
      for (int i = 0; i < SIDE / 2; ++i)
        store_shared(own_rows + i / 2 % 2 * 8 * PITCH + 2 * lane_column() + weight_offset(i / 4 * 8 + i % 2),
                     scores[i]);
    }

#pragma unroll
    for (int column = 0; column < V_SIZE; column += SIDE) {
      stage_keys(true, p.v, p.v_strides, first_column + column, p.v_size);
      __syncthreads();
      if (has_rows) sum_panel(own_rows, key_panel, output + column / 2);
      __syncthreads();
    }
  }

#if DROPOUT
  scale_fragment(output, dropout.keep_scale);
#elif QUANTISED
  if (format_of(true) == FP8) scale_fragment(output, scales.of(true, item.batch, item.kv_head));
#endif
  normalise_rows(p, item, first_row, first_column == 0, softmax, output);
  store_rows(p, item, first_row, first_column, output);
}
