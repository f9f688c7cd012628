// A warp's matrix instructions: ldmatrix, stmatrix, movmatrix, mma and wmma.
#include <math.h>

#include "instructions/matrices/fragments.hpp"
#include "machine/memory.hpp"

namespace {

// An 8 x 8 matrix of 16-bit elements is exactly one register of all lanes, and its rows follow each other.
struct alignas(64) Matrices {
  u8 bytes[4][128];

  // From rows to registers, or back. `mode` says that the elements are bytes, which are always transposed.
  void rearrange(const Instruction& i, bool loads) {
    for (int index = 0; index < i.elements && !i.mode && i.has(TRANSPOSED); ++index)
      transpose(reinterpret_cast<Halves*>(bytes[index]));
    if (!i.mode) return;
    const Matrices old = *this;
    // A lane loads one column in four of sixteen rows. It stores two, eight apart, in two of eight rows.
    for (int index = 0; index < i.elements; ++index)
      for (int at = 0; at < 128; ++at)
        if (loads)
          bytes[index][at] = old.bytes[index / 2 * 2 + at / 8 % 2][at % 8 * 16 + index % 2 * 8 + at / 16];
        else bytes[index][(at / 4 % 4 * 2 + at % 2) * 16 + at / 2 % 2 * 8 + at / 16] = old.bytes[index][at];
  }
};

// The operands are the address of each lane's row, then the registers.
void load_matrices(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Places rows(w, i.space, i.operands[0], i.displacement, low_bits(ALL_LANES, 8 * i.elements), 16,
                    false);
  rows.note_reads(Access::READ), w.end_step();
  Matrices data, origins;
  for (int row = 0; row < 8 * i.elements; ++row) memcpy(data.bytes[row / 8] + row % 8 * 16, rows.at[row], 16);
  data.rearrange(i, true);
  for (int index = 0; index < i.elements; ++index)
    memcpy(w.lanes_of<u8>(i.operands[1 + index]), data.bytes[index], 128);
  memset(data.bytes + i.elements, 0, 128 * (4 - i.elements));
  if (!(rows.hides_poison() || has_poison<sizeof data>(&data)) || !rows.read_origins(origins.bytes[0]))
    return;
  origins.rearrange(i, true);
  for (int index = 0; index < i.elements; ++index) {
    LaneBits bits;
    Mark mark{};
    for (int lane = 0; lane < LANES; ++lane)
      bits[lane] = bits_from_origins(i, origins.bytes[index] + 4 * lane, 4, mark);
    w.frame->undefined.set(i.operands[1 + index], ALL_LANES, bits, mark);
  }
}

void store_matrices(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Places rows(w, i.space, i.operands[0], i.displacement, low_bits(ALL_LANES, 8 * i.elements), 16, true);
  const UndefinedBits& undefined = w.frame->undefined;
  const bool may_be_undefined = undefined.has_marked_operand(i);
  Matrices data, origins;
  for (int index = 0; index < i.elements; ++index) {
    const Operand source = i.operands[1 + index];
    memcpy(data.bytes[index], w.lanes_of<u8>(source), 128);
    for (int lane = 0; lane < LANES && may_be_undefined; ++lane)
      origins_from_bits(undefined.bits(source, lane), undefined.mark_of(source), false, 4,
                        origins.bytes[index] + 4 * lane, data.bytes[index] + 4 * lane);
  }
  data.rearrange(i, false);
  if (may_be_undefined) origins.rearrange(i, false);
  rows.store(w.accessor(Access::WRITE), data.bytes[0], may_be_undefined ? origins.bytes[0] : nullptr),
      w.end_step();
}

void move_matrix(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  memmove(w.lanes_of<u16>(i.operands[0]), w.lanes_of<u16>(i.operands[1]), 128);
  transpose(w.lanes_of<Halves>(i.operands[0]));
}

void take_small_matrix(Binder& b) {
  b.ignore({"sync", "aligned"}), b.require({"m8n8"}), b.require({"b16"}), b.flag("trans", TRANSPOSED);
}

template <bool LOADS>
void bind_matrices(Binder& b) {
  Instruction& i = *b.instruction;
  const bool of_bytes = b.take(LOADS ? "m16n16" : "m16n8");
  if (of_bytes) b.ignore({"sync", "aligned"}), b.require({"trans"}), b.require({"b8"});
  else take_small_matrix(b);
  i.space = b.space(), i.elements = (LOADS && of_bytes ? 2 : 1) << b.require({"x1", "x2", "x4"});
  b.expect(i.elements <= 4);
  i.displacement = b.address(b.operand(LOADS));
  for (const Node* node : b.elements(b.operand(!LOADS), i.elements))
    if (LOADS) b.write(*node, B32);
    else b.carry(*node, B32);
  i.mode = of_bytes, use(b, LOADS ? load_matrices : store_matrices);
}

// The operands are the registers of d, a, b and c.
struct Product : Details {
  Fragment d, a, b, c;
  bool a_by_columns = false, b_by_rows = false;

  const Operand* a_of(const Instruction& i) const { return i.operands + d.registers; }
  const Operand* b_of(const Instruction& i) const { return a_of(i) + a.registers; }
  const Operand* c_of(const Instruction& i) const { return b_of(i) + b.registers; }
};

// 16-bit inputs and f32 sums, which attention uses.
void multiply_halves(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Product& product = i.as<Product>();
  LeftMatrix a;
  unpack_left(w, product.a_of(i), product.a, a);
  Octet b[16];
  for (int index = 0; index < product.b.registers; ++index)
    widen_columns(w.lanes_of<Halves>(product.b_of(i)[index]), product.b.type.kind, b + 8 * index);
  multiply_tile(w, a, b, product.a.columns, product.c_of(i), i.operands);
}

// Every other shape and type. Single bits are combined by AND, which is their product, or by XOR.
void multiply_any(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Product& product = i.as<Product>();
  double a[16 * 256], b[8 * 256], c[16 * 16];
  const auto unpack = [&](const Fragment& fragment, const Operand* registers, double* matrix) {
    fragment.for_elements([&](int index, int lane, int shift, int row, int column) {
      matrix[row * fragment.columns + column] =
          element_value(w.get(registers[index], lane) >> shift, fragment.type);
    });
  };
  unpack(product.a, product.a_of(i), a), unpack(product.b, product.b_of(i), b),
      unpack(product.c, product.c_of(i), c);
  const int depth = product.a.columns;
  const bool doubles = product.d.type.kind == Kind::F64;
  product.d.for_elements([&](int index, int lane, int shift, int row, int column) {
    const double *x = a + row * depth, *y = b + column * depth;
    double sum = c[row * product.c.columns + column];
    for (int k = 0; k < depth; ++k)
      sum = doubles ? fma(x[k], y[k], sum) : sum + (i.mode ? x[k] != y[k] : x[k] * y[k]);
    set_element(w, i.operands[index], lane, shift, product.d.type,
                element_bits(sum, product.d.type, i.has(FINITE)));
  });
}

// Volta's m8n8k4: four separate products, each by four lanes and the four that are 16 further on.
void multiply_in_quad_pairs(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Product& product = i.as<Product>();
  double a[4][8][4], b[4][8][4], c[4][8][8];
  const auto value = [&](const Operand* registers, Type type, int lane, int element) {
    return widen(w.get(registers[element * type.bits / 32], lane) >> element * type.bits % 32, type.kind);
  };
  const auto sum_at = [&](Type type, int lane, int element) -> double& {
    const int upper = lane / 16 * 4;
    if (type.bits == 16) return c[lane / 4 % 4][lane % 4 + upper][element];
    return c[lane / 4 % 4][(lane & 1) + (element & 2) + upper][(element & 5) + (lane & 2)];
  };
  for (int lane = 0; lane < LANES; ++lane) {
    const int pair = lane / 4 % 4, upper = lane / 16 * 4;
    for (int element = 0; element < 4; ++element) {
      (product.a_by_columns ? a[pair][element + upper][lane % 4] : a[pair][lane % 4 + upper][element]) =
          value(product.a_of(i), product.a.type, lane, element);
      (product.b_by_rows ? b[pair][element + upper][lane % 4] : b[pair][lane % 4 + upper][element]) =
          value(product.b_of(i), product.b.type, lane, element);
    }
    for (int element = 0; element < 8; ++element)
      sum_at(product.c.type, lane, element) = value(product.c_of(i), product.c.type, lane, element);
  }
  for (int index = 0; index < 4 * 8 * 8; ++index)
    for (int k = 0; k < 4; ++k)
      c[index / 64][index / 8 % 8][index % 8] +=
          a[index / 64][index / 8 % 8][k] * b[index / 64][index % 8][k];
  const Type type = product.d.type;
  for (int lane = 0; lane < LANES; ++lane)
    for (int element = 0; element < 8; ++element)
      set_element(w, i.operands[element * type.bits / 32], lane, element * type.bits % 32, type,
                  narrow(sum_at(type, lane, element), type.kind));
}

// wmma keeps fp16 inputs in eight registers whatever their shape.
Fragment wmma_input(int rows, int columns, Type type) {
  Fragment fragment = Fragment::input(rows, columns, type);
  if (type.kind == Kind::F16) fragment.registers = 8;
  return fragment;
}

void take_registers(Binder& b, size_t index, const Fragment& fragment, bool written) {
  for (const Node* node : b.elements(b.operand(index), fragment.registers))
    if (written) b.write(*node, fragment.register_type());
    else b.carry(*node, fragment.register_type());
}

template <bool WMMA>
void bind_product(Binder& b) {
  Instruction& i = *b.instruction;
  Product& product = b.details<Product>();
  int m, n, k;
  b.ignore({"sync", "aligned", "rn"}), b.shape(m, n, k), b.flag("satfinite", FINITE);
  if (b.choose({"sp", "sp::ordered_metadata"}) >= 0) b.unsupported();
  product.a_by_columns = b.require({"row", "col"}), product.b_by_rows = b.require({"col", "row"});
  Type d = b.type(), left = b.type(), right = b.optional_type(), c = b.optional_type();
  if (WMMA && right.kind == Kind::NONE) c = left, left = right = {Kind::F16, 16};
  if (left.bits == 1) i.mode = b.require({"and", "xor"}), b.require({"popc"});
  b.expect(d.bits >= 16 && c.bits >= 16 && left.bits && left.bits == right.bits &&
           d.count * c.count * left.count * right.count == 1);
  b.expect(m > 0 && n > 0 && k > 0 && m * n <= 256 && m * k <= 16 * 256 && n * k <= 8 * 256);
  const auto input = WMMA ? wmma_input : Fragment::input;
  product.d = Fragment::sums(m, n, d), product.a = input(m, k, left), product.b = input(n, k, right),
  product.c = Fragment::sums(m, n, c);

  if (!WMMA && m == 8 && n == 8 && k == 4 && left.kind == Kind::F16) {
    product.a.registers = product.b.registers = 2;
    product.d.registers = d.bits / 4, product.c.registers = c.bits / 4;
    b.expect(d.is_float() && c.is_float() && d.bits <= 32 && c.bits <= 32), use(b, multiply_in_quad_pairs);
  } else {
    b.expect(product.a.is_whole() && product.b.is_whole() && product.d.is_whole() &&
             (WMMA || !(product.a_by_columns || product.b_by_rows)) &&
             max(max(product.a.registers, product.b.registers),
                 max(product.c.registers, product.d.registers)) <= 8);
    const bool halves = !WMMA && m == 16 && n == 8 && k <= 16 && left.is_float() && left.bits == 16 &&
                        d.kind == Kind::F32 && c.kind == Kind::F32;
    use(b, halves ? multiply_halves : multiply_any);
  }
  i.flags |= PURE | ALIGNED, i.type = {d.kind, d.bits, u8(product.d.per_register())};
  take_registers(b, 0, product.d, true), take_registers(b, 1, product.a, false);
  take_registers(b, 2, product.b, false), take_registers(b, 3, product.c, false);
}

struct StoredFragment : Details {
  Fragment fragment;
};

// The operands are the address, the stride in elements, and the registers.
template <bool LOADS>
void move_fragment(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const Fragment& fragment = i.as<StoredFragment>().fragment;
  const u32 bits = fragment.type.bits, size = max(bits / 8, 1u);
  const u64 start = w.get(i.operands[0], 0) + i.displacement, stride = w.get(i.operands[1], 0);
  if (start % 16 || stride * bits % 128)
    w.fault("alignment", 0, "the matrix is misaligned: its address and stride must be multiples of 16 bytes");
  Accessor by = w.accessor(LOADS ? Access::READ : Access::WRITE);
  UndefinedBits& undefined = w.frame->undefined;
  LaneBits loaded[8] = {};
  Mark mark{};
  fragment.for_elements([&](int index, int lane, int shift, int row, int column) {
    const u64 bit = (i.has(TRANSPOSED) ? column * stride + row : row * stride + column) * bits;
    const Place place = locate(w, lane, i.space, start + bit / 8, size, size, !LOADS, i.objects[0]);
    const Operand own = i.operands[2 + index];
    u64 value = LOADS ? 0 : w.get(own, lane) >> shift;
    by.stamp.lane = lane;
    if (LOADS) {
      place.note_read(by, size), memcpy(&value, place.at, size);
      set_element(w, own, lane, shift, fragment.type, low_bits(value >> bit % 8, bits));
      if (place.undefined(size))
        loaded[index][lane] |= low_bits(bits_from_origins(i, place.origins, size, mark), bits) << shift;
    } else {
      u8 origins[8], *const data = reinterpret_cast<u8*>(&value);
      const u64 unknown = low_bits(undefined.bits(own, lane) >> shift, bits);
      if (unknown) origins_from_bits(unknown, undefined.mark_of(own), place.is_global, size, origins, data);
      place.write(by, size, data, unknown ? origins : nullptr, undefined.mark_of(own));
    }
  });
  for (int index = 0; mark && index < fragment.registers; ++index)
    undefined.set(i.operands[2 + index], ALL_LANES, loaded[index], mark);
  w.end_step();
}

template <bool LOADS>
void bind_fragment(Binder& b) {
  Instruction& i = *b.instruction;
  int m, n, k;
  b.ignore({"sync", "aligned"}), b.shape(m, n, k);
  const int matrix = LOADS ? b.require({"a", "b", "c"}) : b.require({"d"}) + 2;
  if ((b.require({"row", "col"}) == 1) != (matrix == 1)) i.flags |= TRANSPOSED;
  const Type type = b.type();
  b.expect(type.count == 1 && (matrix < 2 || type.bits >= 16));
  Fragment& fragment = b.details<StoredFragment>().fragment;
  fragment = matrix == 2 ? Fragment::sums(m, n, type) : wmma_input(matrix ? n : m, k, type);
  b.expect(fragment.rows > 0 && fragment.columns > 0 && fragment.is_whole() && fragment.registers <= 8);
  i.space = b.space(), i.displacement = b.address(b.operand(LOADS));
  if (b.operand_count() > 2) b.read(2, B32);
  else b.read_constant(i.has(TRANSPOSED) ? fragment.rows : fragment.columns);
  take_registers(b, !LOADS, fragment, LOADS);
  use(b, move_fragment<LOADS>);
}

}  // namespace

const Opcode MATRIX_OPCODES[] = {
    {"ldmatrix", bind_matrices<true>},
    {"stmatrix", bind_matrices<false>},
    {"movmatrix",
     [](Binder& b) {
       take_small_matrix(b), b.operands(B32, {B32}), b.instruction->flags |= PURE | MOVES_BITS | ALIGNED,
           use(b, move_matrix);
     }},
    {"mma", bind_product<false>},
    {"wmma.mma", bind_product<true>},
    {"wmma.load", bind_fragment<true>},
    {"wmma.store", bind_fragment<false>},
    {},
};
