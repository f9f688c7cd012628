#include "instructions/matrices/fragments.hpp"

void unpack_left(const Warp& w, const Operand* registers, const Fragment& fragment, LeftMatrix& matrix) {
  if (fragment.type.bits != 16)
    return fragment.for_elements([&](int index, int lane, int shift, int row, int column) {
      matrix[row][column / 8][column % 8] =
          element_value(w.get(registers[index], lane) >> shift, fragment.type);
    });
  const Kind kind = fragment.type.kind;
  for (int index = 0; index < fragment.registers; ++index) {
    const Halves* rows = w.lanes_of<Halves>(registers[index]);
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) widen_halves(rows[row], kind, matrix[index % 2 * 8 + row][index / 2]);
  }
}

void multiply_tile(const Warp& w, const LeftMatrix& a, const Octet* b, int depth, const Operand* c,
                   const Operand* d) {
  // One register may be both a result and another result's addend.
  Octet addends[4][4];
  for (int index = 0; index < 4; ++index)
    for (int pair = 0; pair < 4; ++pair)
      addends[index][pair] = c ? w.lanes_of<Octet>(c[index])[pair] : Octet{};
  // Two rows of results make one vector for each of two registers.
  const auto store = [&](int index, int pair, Octet sums) {
    sums += addends[index][pair];
    const OctetBits is_nan = sums != sums;
    w.lanes_of<Octet>(d[index])[pair] = Octet((OctetBits(sums) & ~is_nan) | (is_nan & 0x7FFFFFFF));
  };
  for (int half = 0; half < 2; ++half) {
    const float* rows = reinterpret_cast<const float*>(a[8 * half]);
    Octet sums[8] = {};
    for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row) add_product(sums[row], rows[32 * row + k], b[k]);
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair) {
      store(2 * half, pair, SHUFFLE(OctetBits, sums[2 * pair], sums[2 * pair + 1], 0, 1, 2, 3, 8, 9, 10, 11));
      store(2 * half + 1, pair,
            SHUFFLE(OctetBits, sums[2 * pair], sums[2 * pair + 1], 4, 5, 6, 7, 12, 13, 14, 15));
    }
  }
}
