// Vectors of eight values, in which the matrix instructions do their work.
#pragma once

#include "numbers.hpp"

using Octet = float __attribute__((vector_size(32)));
using OctetBits = i32 __attribute__((vector_size(32)));
using Halves = u16 __attribute__((vector_size(16)));

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

// Three rounds of interleaving transpose 8 x 8 elements.
inline void transpose(Halves* rows) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Halves mixed[8];
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      mixed[2 * row] = SHUFFLE(Halves, rows[row], rows[row + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * row + 1] = SHUFFLE(Halves, rows[row], rows[row + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) rows[row] = mixed[row];
  }
}

inline void widen_halves(Halves halves, Kind kind, Octet& values) {
  if (kind == Kind::BF16) return void(values = Octet(__builtin_convertvector(halves, OctetBits) << 16));
#ifdef __F16C__
  asm("vcvtph2ps %1, %0" : "=x"(values) : "x"(halves));
#else
  for (int index = 0; index < 8; ++index) values[index] = half_to_float(halves[index]);
#endif
}

// The products of matrix elements are exact in f32, so fusing changes no result.
inline void add_product(Octet& sum, float factor, const Octet& values) {
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(factor - Octet{}), "x"(values));
#else
  sum += factor * values;
#endif
}

// A row of B goes in the order 0, 2, 4, 6, 1, 3, 5, 7, so that each half of a product is what four lanes
// hold.
inline int octet_place(int column) { return column % 2 * 4 + column / 2; }
inline Halves in_octet_order(Halves row) { return SHUFFLE(Halves, row, row, 0, 2, 4, 6, 1, 3, 5, 7); }

// Eight rows of B, from its eight columns of 16-bit elements.
inline void widen_columns(const Halves* columns, Kind kind, Octet* rows) {
  Halves arranged[8];
#pragma GCC unroll 8
  for (int column = 0; column < 8; ++column) arranged[octet_place(column)] = columns[column];
  transpose(arranged);
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) widen_halves(arranged[row], kind, rows[row]);
}
