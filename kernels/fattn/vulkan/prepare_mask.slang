// Classifies each cell of a mask and, for a prepared mask, copies its biases in the same pass.
//
// A workgroup owns one cell of 64 x 64; a thread owns two columns of it, in every fourth row.
#include "common/elements.slang"

[SpecializationConstant] const int MASK = 1;

// launch/parameters.py declares the same fields.
struct MaskSource {
  Address mask;
  Address values;   // [batch, head, row, columns rounded up to whole cells], or 0
  Address classes;  // [batch, head, cell row, cell column]
  Strides strides;
  uint heads, rows, columns;
  int value_element;  // a type that holds every value of the mask's
}

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void prepare_mask(uniform MaskSource* block, uniform uint first_group, uint group: SV_GroupID,
                  int thread: SV_GroupIndex) {
  const int ROW_THREADS = MASK_CELL / 2;
  const MaskSource source = *block;
  const uint cell = first_group + group;
  const uint cell_columns = (source.columns + MASK_CELL - 1) / MASK_CELL;
  const uint cell_rows = (source.rows + MASK_CELL - 1) / MASK_CELL;
  const uint plane = cell / cell_columns / cell_rows, first_row = cell / cell_columns % cell_rows * MASK_CELL;
  const uint column = cell % cell_columns * MASK_CELL + thread % ROW_THREADS * 2;

  uint cell_class = 0;
  const uint end_row = min(first_row + MASK_CELL, source.rows);
  for (uint row = first_row + thread / ROW_THREADS; row < end_row; row += THREADS / ROW_THREADS) {
    const Address start =
        source.mask + source.strides.offset(plane / source.heads, row, plane % source.heads);
    float2 biases;
    [ForceUnroll] for (int i = 0; i < 2; ++i) {
      // Past the mask's edge a thread repeats the last column, which changes no class.
      biases[i] = load_mask_bias(start + min(column + i, source.columns - 1) * source.strides.column, MASK);
      cell_class |=
          (is_minus_infinity(biases[i]) ? 0 : ANY_VISIBLE) | (magnitude_bits(biases[i]) == 0 ? 0 : ANY_BIAS);
    }
    if (source.values == 0) continue;
    const uint64_t place = (uint64_t(plane) * source.rows + row) * cell_columns * MASK_CELL + column;
    if (source.value_element == FLOAT32) *(float2*)(source.values + 4 * place) = biases;
    else *(uint*)(source.values + 2 * place) = pack(biases, source.value_element == BFLOAT16);
  }
  cell_class = vote(cell_class, thread);
  if (thread == 0) store_in_word(source.classes + cell, 0xFF, cell_class);
}
