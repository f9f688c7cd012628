// How the lanes of a warp hold a matrix, and the product at the heart of mma and wgmma.
#pragma once

#include "instructions/lanewise.hpp"
#include "instructions/matrices/octets.hpp"

// A matrix is cut into tiles of 8 rows, which follow each other down and then across. In a tile, each row
// belongs to four lanes, and each of those holds a run of neighbouring elements. B is taken as N x K.
struct Fragment {
  int rows, columns, run, registers;
  Type type;

  // An input's run fills one register. Sums come in runs of two.
  static Fragment input(int rows, int columns, Type type) {
    return of(rows, columns, max(32 / type.bits, 1), type);
  }
  static Fragment sums(int rows, int columns, Type type) { return of(rows, columns, 2, type); }

  int per_register() const { return max(32 / type.bits, 1); }
  Type register_type() const { return type.bits == 64 ? B64 : type.kind == Kind::F32 ? F32 : B32; }
  bool is_whole() const { return rows % 8 == 0 && columns % (4 * run) == 0 && registers > 0; }

  // Calls `visit(register, lane, shift, row, column)` for each element. Registers beyond the matrix repeat
  // it.
  template <class Visit>
  void for_elements(Visit visit) const {
    const int tiles = rows / 8 * columns / (4 * run);
    for (int element = 0; element < registers * per_register(); ++element) {
      const int tile = element / run % tiles, row = tile % (rows / 8) * 8,
                column = tile / (rows / 8) * 4 * run + element % run;
      for (int lane = 0; lane < LANES; ++lane)
        visit(element / per_register(), lane, element % per_register() * type.bits, row + lane / 4,
              column + lane % 4 * run);
    }
  }

 private:
  static Fragment of(int rows, int columns, int run, Type type) {
    return {rows, columns, run, rows * columns * type.bits / LANES / max<int>(type.bits, 32), type};
  }
};

inline double element_value(u64 bits, Type type) {
  return type.is_float() ? widen(bits, type.kind) : i64(type.extend(bits));
}

inline u64 element_bits(double value, Type type, bool saturates) {
  if (type.is_float()) return narrow(value, type.kind, Rounding::NEAREST, saturates);
  return u32(i64(saturates ? clamp<double>(value, INT32_MIN, INT32_MAX) : value));
}

// Replaces one element of a register.
inline void set_element(const Warp& w, Operand operand, int lane, int shift, Type type, u64 bits) {
  w.set(operand, lane, shift ? low_bits(w.get(operand, lane), shift) | bits << shift : bits);
}

// The rows of A, or the columns of B, that have an undefined element. With integers a zero makes one
// harmless, so those are not followed.
struct UndefinedLines {
  bool lines[256];
  Mark mark{};

  void add(u32 line, Mark found) {
    if (!mark) memset(lines, 0, sizeof lines);
    lines[line] = true, mark.join(found);
  }
  bool has(u32 line) const { return mark && lines[line]; }
};

// Up to 32 columns of 16 rows.
using LeftMatrix = Octet[16][4];

void unpack_left(const Warp& w, const Operand* registers, const Fragment& fragment, LeftMatrix& matrix);

// Four registers of f32 sums: d = a (16 x depth) * b (depth x 8) + c. With no `c`, it is zero.
void multiply_tile(const Warp& w, const LeftMatrix& a, const Octet* b, int depth, const Operand* c,
                   const Operand* d);
