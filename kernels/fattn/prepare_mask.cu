// Classifies each cell of a mask and, for a prepared mask, copies its biases in the same pass.
//
// A block owns one cell of 64 x 64; a thread owns one column of it, in every fourth row.
#include "common/elements.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

PTXWHEEL_EXPORT(threads, THREADS);
PTXWHEEL_EXPORT(shared_bytes, 4 * WARPS);

// launch/parameters.py declares the same fields.
struct MaskSource {
  const char* mask;
  char* values;  // [batch, head, row, columns rounded up to whole cells], or null
  u8* classes;   // [batch, head, cell row, cell column]
  Strides strides;
  u32 heads, rows, columns;
  int value_element;  // a type that holds every value of the mask's
};

// LARGEST_BIAS alone is rounded: upwards in bf16, so that it is read back as itself.
INLINE void store_bias(char* values, u64 index, int element, float bias) {
  if (element == FLOAT32) store_global(values + 4 * index, bias);
  else store_global(values + 2 * index, u16(element == BFLOAT16 ? pack_bf16(bias, 0) : pack_f16(bias, 0)));
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare_mask(const GRID_CONSTANT MaskSource source) {
  constexpr int ROW_STEP = THREADS / MASK_CELL, ROWS = MASK_CELL / ROW_STEP;
  const u32 cell_columns = (source.columns + MASK_CELL - 1) / MASK_CELL,
            cell_rows = (source.rows + MASK_CELL - 1) / MASK_CELL;
  const u32 plane = blockIdx.x / cell_columns / cell_rows;
  const u32 column = blockIdx.x % cell_columns * MASK_CELL + threadIdx.x % MASK_CELL;
  const u32 first_row = blockIdx.x / cell_columns % cell_rows * MASK_CELL + threadIdx.x / MASK_CELL;

  // Past the mask's edge a thread repeats the cell's last row or column, which changes no class.
  const char* mask = source.mask + source.strides.offset(plane / source.heads, 0, plane % source.heads) +
                     min(column, source.columns - 1) * source.strides.column;
  float biases[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    biases[i] = load_mask_bias(mask + min(first_row + i * ROW_STEP, source.rows - 1) * source.strides.row,
                               PTXWHEEL_CONSTANT(MASK));

  bool visible = false, biased = false;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    visible |= biases[i] != MINUS_INFINITY;
    biased |= biases[i] != 0.0f;
    const u32 row = first_row + i * ROW_STEP;
    if (source.values && row < source.rows)
      store_bias(source.values, (u64(plane) * source.rows + row) * cell_columns * MASK_CELL + column,
                 source.value_element, biases[i]);
  }

  u32 cell_class = (__ballot_sync(ALL_LANES, visible) ? ANY_VISIBLE : 0) |
                   (__ballot_sync(ALL_LANES, biased) ? ANY_BIAS : 0);
  if (lane_index() == 0) store_shared(shared_base() + threadIdx.x / 32 * 4, cell_class);
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int warp = 1; warp < WARPS; ++warp) cell_class |= load_shared<u32>(shared_base() + 4 * warp);
  store_global(source.classes + blockIdx.x, u8(cell_class));
}
