// Flash attention on CUDA cores, for GPUs or types without mma.sync.
//
// A block takes one work of 64 query rows, 16 to a warp, and the V_SIZE output columns that blockIdx.y
// names. Q, K and V pass through shared memory in panels of 64 x 64, widened to fp32 on the way, so
// each element is converted once and any head size fits in 48 KB.
#include "common/epilogue.cuh"
#include "common/mask.cuh"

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
    const u32 destination = panel + row * PITCH + threadIdx.x % 8 * 32;
    store_shared(destination, widen(chunk.x, chunk.y));
    store_shared(destination + 16, widen(chunk.z, chunk.w));
  }
}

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

INLINE void sum_panel(u32 weight_rows, u32 v_panel, float* output) {
#pragma unroll 2
  for (int key = 0; key < SIDE; ++key) {
    const float upper = load_shared<float>(weight_rows + 4 * key),
                lower = load_shared<float>(weight_rows + 8 * PITCH + 4 * key);
#pragma unroll
    for (int i = 0; i < SIDE / 2; i += 4) {
      const float2 v = load_shared<float2>(v_panel + key * PITCH + 4 * (lane_column() + 2 * i));
      output[i] += upper * v.x, output[i + 1] += upper * v.y;
      output[i + 2] += lower * v.x, output[i + 3] += lower * v.y;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention(const GRID_CONSTANT Problem p) {
  const Work work = locate_work<SIDE>(p, blockIdx.x, SIDE);
  if (work.rows <= 0) return;
  const int first_row = threadIdx.x / 32 * 16, first_column = blockIdx.y * V_SIZE;
  const bool has_rows = first_row < work.rows;  // the other warps only help to load
  const u32 row_panel = shared_base(), key_panel = row_panel + PANEL_BYTES;
  const u32 own_rows = row_panel + (first_row + lane_row(0)) * PITCH;
  Softmax softmax;
  float output[V_SIZE / 2] = {};

#pragma unroll 1
  for (KeyWalk<SIDE> walk(p, work); !walk.done(); walk.advance(p, work)) {
    const KeyTile tile = walk.tile();
    const auto stage_keys = [&](const char* tensor, const Strides& strides, int column, int columns) {
      stage_panel(key_panel, SIDE, column, columns, strides.column, [&](int row, const char*& address) {
        return key_address(p, work, tensor, strides, tile.first_key + row, address);
      });
    };

    float scores[SIDE / 2] = {};
#pragma unroll 1
    for (int column = 0; column < p.qk_size; column += SIDE) {
      stage_panel(row_panel, (work.rows + 15) / 16 * 16, column, p.qk_size, p.q_strides.column,
                  [&](int row, const char*& address) { return query_address(p, work, row, address); });
      stage_keys(p.k, p.k_strides, column, p.qk_size);
      __syncthreads();
      if (has_rows) score_panel(own_rows, key_panel, scores);
      __syncthreads();
    }

    // The weights take Q's place, so that a lane can read those of its whole rows.
    if (has_rows) {
      apply_mask(p, work, first_row, tile, scores);
      softmax.raise_top(p, scores);
      softmax.weigh(p, scores);
      softmax.rescale_output(output);
#pragma unroll
      for (int i = 0; i < SIDE / 2; i += 2)
        store_shared(own_rows + i / 2 % 2 * 8 * PITCH + 4 * (lane_column() + i / 4 * 8),
                     float2{scores[i], scores[i + 1]});
    }

#pragma unroll
    for (int column = 0; column < V_SIZE; column += SIDE) {
      stage_keys(p.v, p.v_strides, first_column + column, p.v_size);
      __syncthreads();
      if (has_rows) sum_panel(own_rows, key_panel, output + column / 2);
      __syncthreads();
    }
  }

  normalise_rows(p, work, first_row, first_column == 0, softmax, output);
  store_rows(p, work, first_row, first_column, output);
}
