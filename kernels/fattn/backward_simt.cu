// The backward pass on CUDA cores, for GPUs or types without mma.sync.
//
// A block owns a tile of 64 keys of one KV head, and the 128 columns of the gradients that blockIdx.y names.
// It walks over the tiles of 32 rows that see those keys. Each warp owns 16 keys of dk and dv, and a quarter
// of the tile's scores and of its dq. The tensors pass through shared memory in panels of 64 columns, widened
// to fp32 on the way, so any head size fits in 48 KB.
#include "backward/results.cuh"
#include "backward/row_walk.cuh"
#include "backward/softmax_gradient.cuh"

constexpr int THREADS = 128, ROWS = 32, KEYS = 64;
constexpr int PANEL_COLUMNS = 64, PANELS = 2;
constexpr u32 PITCH = (PANEL_COLUMNS + 4) * 4;  // padded, so that rows start in different banks
constexpr int SCORES = 16;                      // that a lane has, of its warp's 16 rows and 32 keys
constexpr u32 PANEL_BYTES = (KEYS + 3 * ROWS) * PITCH;  // of the four panels together
using Result = KeyGradients<KEYS, PANEL_COLUMNS, THREADS>;
static_assert(Result::BYTES <= PANEL_BYTES);

PTXWHEEL_EXPORT(columns, PANELS * PANEL_COLUMNS);
PTXWHEEL_EXPORT(panel_columns, PANEL_COLUMNS);
PTXWHEEL_EXPORT(item_keys, KEYS);
PTXWHEEL_EXPORT(tile_rows, ROWS);
PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(fixed_bytes, ITEM_BYTES + PANEL_BYTES);

INLINE u32 key_panel() { return shared_base() + ITEM_BYTES; }
INLINE u32 row_panel() { return key_panel() + KEYS * PITCH; }
INLINE u32 weight_panel() { return row_panel() + ROWS * PITCH; }
INLINE u32 gradient_panel() { return weight_panel() + ROWS * PITCH; }

// Sixteen threads widen each row. `locate` and `gathers` are as in backward/mma_loads.cuh.
template <class Locate>
INLINE void widen_rows(u32 panel, int rows, int first_column, int columns, bool gathers, i64 stride,
                       Locate locate) {
  const int column = first_column + threadIdx.x % 16 * 4;
  constexpr int STEP = THREADS / 16;
  const auto widen = [&](int row, uint2 pairs) {
    const u16 a = pairs.x, b = pairs.x >> 16, c = pairs.y, d = pairs.y >> 16;
    store_shared(panel + row * PITCH + threadIdx.x % 16 * 16,
                 is_bf16() ? float4{bf16_to_float(a), bf16_to_float(b), bf16_to_float(c), bf16_to_float(d)}
                           : float4{f16_to_float(a), f16_to_float(b), f16_to_float(c), f16_to_float(d)});
  };
  const auto load = [&](int row) {
    const char* source;
    if (!locate(row, source) || column >= columns) return uint2{};
    if (!gathers) return load_global<uint2>(source + 2 * column);
    u64 bits = 0;
#pragma unroll 1
    for (int i = 3; i >= 0; --i) bits = bits << 16 | load_global<u16>(source + (column + i) * stride);
    return uint2{u32(bits), u32(bits >> 32)};
  };
#pragma unroll 1
  for (int row = threadIdx.x / 16; row < rows; row += 2 * STEP) {
    const uint2 first = load(row), second = load(row + STEP);
    widen(row, first), widen(row + STEP, second);
  }
}

// These fill a panel with K or V, and with Q or d_out.
template <bool VALUES> INLINE void stage_keys(const Problem& p, int first_column) {
  const Strides& strides = VALUES ? p.v_strides : p.k_strides;
  widen_rows(
      key_panel(), KEYS, first_column, VALUES ? p.v_size : p.qk_size, is_strided(), strides.column,
      [&](int key, const char*& at) { return tile_key_address(VALUES ? p.v : p.k, strides, key, at); });
}

template <bool VALUES>
INLINE void stage_rows(const Problem& p, const Gradients& g, int first_row, int first_column) {
  const Strides& strides = VALUES ? g.vector_d_out_strides : p.q_strides;
  widen_rows(row_panel(), ROWS, first_column, VALUES ? p.v_size : p.qk_size, !VALUES && is_strided(),
             strides.column, [&](int row, const char*& at) {
               at = (VALUES ? saved_item().d_out : saved_item().q) + row_offset(p, strides, first_row + row);
               return first_row + row < saved_item().row_end;
             });
}

// Where the warp's quarter starts: in the tile's rows, and in its keys or in a panel's columns.
INLINE int quarter_row() { return threadIdx.x / 64 * 16; }
INLINE int quarter_column() { return threadIdx.x / 32 % 2 * 32; }

// Q K^T or d_out V^T.
template <bool VALUES>
INLINE void multiply_rows_by_keys(const Problem& p, const Gradients& g, int first_row,
                                  float (&sums)[SCORES]) {
  const u32 rows = row_panel() + (quarter_row() + lane_row(0)) * PITCH;
  const u32 keys = key_panel() + (quarter_column() + lane_column()) * PITCH;
#pragma unroll 1
  for (int column = 0; column < (VALUES ? p.v_size : p.qk_size); column += PANEL_COLUMNS) {
    stage_rows<VALUES>(p, g, first_row, column), stage_keys<VALUES>(p, column);
    __syncthreads();
#pragma unroll 1
    for (u32 offset = 0; offset < 4 * PANEL_COLUMNS; offset += 16)
#pragma unroll
      for (int i = 0; i < SCORES; ++i) {
        const float4 a = load_shared<float4>(rows + i / 2 % 2 * 8 * PITCH + offset);
        const float4 b = load_shared<float4>(keys + (i / 4 * 8 + i % 2) * PITCH + offset);
        sums[i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sums[i]))));
      }
    __syncthreads();
  }
}

// Of every eight keys the even ones come first, so that storing a fragment meets every bank once.
INLINE u32 key_offset(u32 key) { return key / 8 * 32 + key % 2 * 16 + key % 8 / 2 * 4; }

INLINE void share_scores(u32 panel, const float (&values)[SCORES]) {
  const u32 own =
      panel + (quarter_row() + lane_row(0)) * PITCH + key_offset(quarter_column() + lane_column());
#pragma unroll
  for (int i = 0; i < SCORES; ++i)
    store_shared(own + i / 2 % 2 * 8 * PITCH + key_offset(i / 4 * 8 + i % 2), values[i]);
}

// pieces += left x right, over `depth` rows of the right panel. `left(half, i)` is a factor's address.
template <int PIECES, class Left>
INLINE void accumulate(Left left, u32 right, int depth, float (&pieces)[PIECES][8]) {
#pragma unroll 2
  for (int i = 0; i < depth; ++i) {
    const float upper = load_shared<float>(left(0, i)), lower = load_shared<float>(left(1, i));
#pragma unroll
    for (int eight = 0; eight < 2 * PIECES; ++eight) {
      const float2 pair = load_shared<float2>(right + i * PITCH + 4 * (8 * eight + lane_column()));
      float* sums = pieces[eight / 2] + eight % 2 * 4;
      sums[0] += upper * pair.x, sums[1] += upper * pair.y, sums[2] += lower * pair.x,
          sums[3] += lower * pair.y;
    }
  }
}

// dv += weights^T d_out, or dk += gradients^T Q.
INLINE void sum_over_rows(u32 factors, int panel, float (&sums)[PANELS][PANEL_COLUMNS / 16][8]) {
  const u32 own = factors + key_offset(threadIdx.x / 32 * 16 + lane_row(0));
  const auto factor = [&](int half, int row) { return own + row * PITCH + key_offset(8 * half); };
#pragma unroll
  for (int each = 0; each < PANELS; ++each)  // registers cannot be indexed
    if (each == panel) accumulate(factor, row_panel(), ROWS, sums[each]);
}

INLINE void add_panel_to_dq(const Gradients& g, int first_row, int first_column) {
  const u32 own = gradient_panel() + (quarter_row() + lane_row(0)) * PITCH;
  float dq[2][8] = {};
  accumulate([&](int half, int key) { return own + 8 * half * PITCH + key_offset(key); },
             key_panel() + 4 * quarter_column(), KEYS, dq);
  add_to_dq<16>(g, first_row, quarter_row(), first_column + quarter_column(), dq);
}

INLINE void share_weights_and_gradients(const Problem& p, const Gradients& g, const Dropout& dropout,
                                        int first_row, KeyTile tile) {
  tile.first_key += quarter_column();
  SoftmaxGradient<1, SCORES> softmax(p, dropout, first_row + quarter_row(), tile.first_key);
  multiply_rows_by_keys<false>(p, g, first_row, softmax.values[0]);
  RowTerms terms[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(first_row + quarter_row() + lane_row(half), saved_item().row_end - 1);
    const float2 both = load_global<float2>(saved_item().row_terms + row * sizeof(RowTerms));
    terms[half] = first_row + quarter_row() + lane_row(half) == row ? RowTerms{both.x, both.y} : RowTerms{};
  }
  softmax.mask(p, first_row + quarter_row(), tile);
  softmax.weigh(p, 0, terms);
  share_scores(weight_panel(), softmax.values[0]);
  float gradients[SCORES] = {};
  multiply_rows_by_keys<true>(p, g, first_row, gradients);
  softmax.differentiate(dropout, 0, 0, terms, gradients);
  share_scores(gradient_panel(), gradients);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    backward(const GRID_CONSTANT Problem p, const GRID_CONSTANT Gradients g,
             const GRID_CONSTANT Dropout dropout) {
  const int first_column = blockIdx.y * PANELS * PANEL_COLUMNS;
#pragma unroll 1
  for (int turn = 0; begin_item<KEYS>(p, g, turn); ++turn) {
    float dk[PANELS][PANEL_COLUMNS / 16][8] = {}, dv[PANELS][PANEL_COLUMNS / 16][8] = {};
#pragma unroll 1
    for (RowWalk<ROWS, KEYS> walk(p); !walk.done(); walk.advance(p)) {
      const int first_row = walk.first_row();
      share_weights_and_gradients(p, g, dropout, first_row, walk.tile(first_row, walk.is_mixed()));
#pragma unroll 1
      for (int panel = 0; panel < PANELS; ++panel) {
        const int column = first_column + panel * PANEL_COLUMNS;
        if (column < p.v_size) {
          stage_rows<true>(p, g, first_row, column);
          __syncthreads();
          sum_over_rows(weight_panel(), panel, dv);
          __syncthreads();
        }
        if (column < p.qk_size) {
          stage_rows<false>(p, g, first_row, column), stage_keys<false>(p, column);
          __syncthreads();
          sum_over_rows(gradient_panel(), panel, dk);
          add_panel_to_dq(g, first_row, column);
          __syncthreads();
        }
      }
    }
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int column = first_column + panel * PANEL_COLUMNS;
      Result::collect<16>(threadIdx.x / 32 * 16, 0, dk[panel]), Result::store<false>(p, g, column);
      Result::collect<16>(threadIdx.x / 32 * 16, 0, dv[panel]), Result::store<true>(p, g, column);
    }
  }
}
