#include "fragments.hpp"

void unpack_left(const Warp& w, const Operand* registers, const Fragment& fragment, LeftMatrix& matrix) {
  if (fragment.type.bits != 16)
    return fragment.for_elements([&](int index, int lane, int shift, int row, int column) {
      matrix[row][column] = element_value(w.get(registers[index], lane) >> shift, fragment.type);
    });
  for (int index = 0; index < fragment.registers; ++index) {
    const u16* halves = w.lanes_of<u16>(registers[index]);
    float values[2 * LANES];
    if (fragment.type.kind == Kind::F16)
      for (int n = 0; n < 2 * LANES; ++n) values[n] = half_to_float(halves[n]);
    else
      for (int n = 0; n < 2 * LANES; ++n) values[n] = bfloat_to_float(halves[n]);
    for (int row = 0; row < 8; ++row) memcpy(&matrix[index % 2 * 8 + row][index / 2 * 8], values + 8 * row, 8 * sizeof(float));
  }
}

void multiply_tile(const Warp& w, const LeftMatrix& a, const Octet* b, int depth, const Operand* c, const Operand* d) {
  alignas(64) float results[4][LANES];
  for (int half = 0; half < 2; ++half) {
    Octet sums[8] = {};
    for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row) sums[row] += a[8 * half + row][k] * b[k];
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      const Octet sum = sums[row];
      memcpy(&results[2 * half][4 * row], &sum, 16);
      memcpy(&results[2 * half + 1][4 * row], reinterpret_cast<const float*>(&sum) + 4, 16);
    }
  }
  for (int index = 0; c && index < 4; ++index) {
    const float* addends = w.lanes_of<float>(c[index]);
    for (int lane = 0; lane < LANES; ++lane) results[index][lane] += addends[lane];
  }
  for (int index = 0; index < 4; ++index) {
    float* target = w.lanes_of<float>(d[index]);
    for (int lane = 0; lane < LANES; ++lane) target[lane] = canonical(results[index][lane]);
  }
}
