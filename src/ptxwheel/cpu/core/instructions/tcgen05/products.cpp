// tcgen05.mma, and the copies and commits that share its queue. One thread issues each of them, for its block
// or for a pair of blocks.
#include "instructions/matrices/fragments.hpp"
#include "instructions/tcgen05/tensor_memory.hpp"

namespace {

constexpr u32 PRODUCT_DEPTH_BYTES = 32, WIDEST_PRODUCT = 256;

// An operand's values by K, and then by row of A or column of B. The padding spreads K over the host's cache.
using Panel = Octet[PRODUCT_DEPTH_BYTES][WIDEST_PRODUCT / 8 + 2];

// A matrix in shared memory, which is read 16 bytes at a time.
class DescribedMatrix {
 public:
  struct Line {
    Halves values;
    const u8* origins;

    bool is_defined() const {
      u64 halves[2];
      return memcpy(halves, origins, sizeof halves), !(halves[0] | halves[1]);
    }
  };

  DescribedMatrix(const TensorAccess& access, Block& block, u64 descriptor)
      : block(block),
        by(access.shared_reader()),
        start(field(descriptor)),
        leading(field(descriptor >> 16)),
        stride(field(descriptor >> 32)),
        width(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16) {
    if ((descriptor >> 46 & 7) != 1)
      access.w.fault(
          "descriptor", access.lane,
          formatted("the matrix descriptor %#llx does not have 1 in bits 46 to 48, as tcgen05 needs",
                    (unsigned long long)descriptor));
    if (descriptor >> 49 & 15 || descriptor >> 61 & 1)
      access.w.fault(
          "unsupported", access.lane,
          "a matrix descriptor with a base offset, an absolute address or a swizzle of 32-byte atoms");
  }

  // One half of a row's K.
  Line along_depth(u32 row, u32 half) const {
    return read(start + row / 8 * stride + row % 8 * width + half * (width == 16 ? leading : 16));
  }

  // Of a transposed matrix: the rows that start `byte` bytes along one K.
  Line along_rows(u32 byte, u32 k) const {
    const u32 next_rows = width == 16 ? stride : leading, next_depth = width == 16 ? leading : stride;
    return read(start + (byte & (width - 1)) + (byte >> __builtin_ctz(width)) * next_rows + k % 8 * width +
                k / 8 * next_depth);
  }

 private:
  static u32 field(u64 bits) { return (bits & 0x3FFF) << 4; }

  Line read(u32 plain) const {
    const u32 address = swizzled(plain, width), offset = address - SHARED_BASE;
    if (u64(offset) + 16 > block.shared_bytes)
      locate(*by.warp, by.stamp.lane, Space::SHARED, address, 16, 16, false);
    block.shadow.read(by, offset, 16);
    Line line{{}, block.shadow.origins() + offset};
    memcpy(&line.values, block.shared.data() + offset, 16);
    return line;
  }

  Block& block;
  const Accessor by;
  const u32 start, leading, stride, width;
};

enum ProductKind : u8 { KIND_F16, KIND_TF32, KIND_F8, KIND_I8 };

// What an instruction descriptor says.
struct ProductForm {
  struct Input {
    Type type;
    bool transposed;
  };

  ProductForm(const TensorAccess& access, ProductKind kind, u32 blocks, u32 bits)
      : a{input_type(kind, bits >> 7 & 7), bool(bits >> 15 & 1)},
        b{input_type(kind, bits >> 10 & 7), bool(bits >> 16 & 1)},
        rows((bits >> 24 & 31) * 16 / blocks),
        columns((bits >> 17 & 63) * 8),
        sum_kind(bits >> 4 & 2   ? Kind::SIGNED
                 : bits >> 4 & 1 ? Kind::F32
                                 : Kind::F16),
        saturates(bits >> 3 & 1),
        negated((bits >> 13 ^ bits >> 14) & 1) {
    const auto refuse = [&](const char* why) {
      access.w.fault("descriptor", access.lane,
                     formatted("the instruction descriptor %#x has %s", bits, why));
    };
    if (kind == KIND_F8 && !(a.type.bits && b.type.bits))
      access.w.fault("unsupported", access.lane, "4-bit and 6-bit floats");
    if (kind == KIND_TF32 && (a.transposed || b.transposed))
      access.w.fault("unsupported", access.lane, "transposed tf32, which needs a swizzle of 32-byte atoms");
    const bool may_sum_halves = kind == KIND_F8 || a.type.kind == Kind::F16;
    if (!a.type.bits || !b.type.bits || (sum_kind == Kind::SIGNED) != (kind == KIND_I8) ||
        (sum_kind == Kind::F16 && !may_sum_halves) || bits & 4)
      refuse("types or sparsity that do not suit the instruction");
    if ((rows != 64 && rows != 128) || !columns || columns > WIDEST_PRODUCT || columns % (8 * blocks))
      refuse(formatted("M = %u and N = %u, which is no shape of .cta_group::%u", rows * blocks, columns,
                       blocks));
  }

  static Type input_type(ProductKind kind, u32 code) {
    static constexpr Type TYPES[4][3] = {{{Kind::F16, 16}, {Kind::BF16, 16}},
                                         {{}, {}, {Kind::TF32, 32}},
                                         {{Kind::E4M3, 8}, {Kind::E5M2, 8}},
                                         {{Kind::UNSIGNED, 8}, {Kind::SIGNED, 8}}};
    return code < 3 ? TYPES[kind][code] : Type{};
  }

  const Input a, b;
  const u32 rows, columns;  // of one block
  const Kind sum_kind;
  const bool saturates, negated;
};

float element_in(const void* elements, u32 index, Type type) {
  return element_value(
      type.bits == 8 ? static_cast<const u8*>(elements)[index] : static_cast<const u32*>(elements)[index],
      type);
}

// Puts the matrix's first `rows` into the panel's, from `first` on.
void read_panel(const DescribedMatrix& matrix, ProductForm::Input input, u32 rows, u32 first, Panel& panel,
                UndefinedLines& undefined) {
  const Type type = input.type;
  const u32 per_line = 128 / type.bits;
  const auto line_at = [&](u32 row, u32 k) {
    const DescribedMatrix::Line line =
        input.transposed ? matrix.along_rows(row * type.bits / 8, k) : matrix.along_depth(row, k >= per_line);
    for (u32 byte = 0; !line.is_defined() && byte < 16; ++byte)
      if (const u32 own = row + input.transposed * 8 * byte / type.bits; line.origins[byte] && own < rows)
        undefined.add(first + own, {line.origins[byte]});
    return line.values;
  };
  if (type.bits == 16) {
    for (u32 row = 0; row < rows; row += 8)
      for (u32 half = 0; half < 2; ++half) {
        Halves lines[8];
        for (u32 line = 0; line < 8; ++line)
          lines[line] = input.transposed ? line_at(row, 8 * half + line) : line_at(row + line, 8 * half);
        if (!input.transposed) transpose(lines);
        for (u32 k = 0; k < 8; ++k) widen_halves(lines[k], type.kind, panel[8 * half + k][(first + row) / 8]);
      }
    return;
  }
  for (u32 row = 0; row < rows; row += input.transposed ? per_line : 1)
    for (u32 k = 0; k < 2 * per_line; k += input.transposed ? 1 : per_line) {
      const Halves line = line_at(row, k);
      for (u32 index = 0; index < per_line; ++index) {
        const u32 place = first + row + index * input.transposed;
        panel[k + index * !input.transposed][place / 8][place % 8] = element_in(&line, index, type);
      }
    }
}

// One strip of A, which has its K packed into eight columns. It goes to the panel's first rows.
void read_strip(const TensorMemory& memory, u32 strip, u32 first_column, Type type, Panel& panel) {
  const u32 per_word = 32 / type.bits;
  for (u32 column = 0; column < PRODUCT_DEPTH_BYTES / 4; ++column)
    for (u32 octet = 0; octet < 2; ++octet) {
      const u32* words = &memory.words[first_column + column][strip * STRIP_LANES + 8 * octet];
      if (type.bits == 16) {
        Halves pairs[2];
        memcpy(pairs, words, sizeof pairs);
        widen_halves(SHUFFLE(Halves, pairs[0], pairs[1], 0, 2, 4, 6, 8, 10, 12, 14), type.kind,
                     panel[2 * column][octet]);
        widen_halves(SHUFFLE(Halves, pairs[0], pairs[1], 1, 3, 5, 7, 9, 11, 13, 15), type.kind,
                     panel[2 * column + 1][octet]);
      } else {
        for (u32 index = 0; index < 8 * per_word; ++index)
          panel[per_word * column + index % per_word][octet][index / per_word] =
              element_in(words, index, type);
      }
    }
}

u8 first_origin(u32 of_bytes) { return of_bytes >> __builtin_ctz(of_bytes) / 8 * 8; }

void find_undefined_rows(const TensorMemory& memory, u32 strip, u32 first_column, UndefinedLines& rows) {
  for (u32 column = first_column; column < first_column + PRODUCT_DEPTH_BYTES / 4; ++column)
    for (u32 row = 0; memory.doubtful[strip][column] && row < STRIP_LANES; ++row)
      if (const u32 origins = memory.origins[column][strip * STRIP_LANES + row])
        rows.add(row, {first_origin(origins)});
}

// How one strip's products join what it holds.
struct Accumulation {
  const ProductForm& form;
  bool adds;
  float scale;  // of the earlier sums
  u32 disabled_lanes;

  bool is_plain() const {
    return form.sum_kind == Kind::F32 && !disabled_lanes && !form.negated && scale == 1;
  }

  [[gnu::noinline]] void join_slowly(u32* words, const float* products) const {
    const Type type{form.sum_kind, u8(form.sum_kind == Kind::F16 ? 16 : 32)};
    FOR_LANES(lane, u16(~disabled_lanes)) {
      const double earlier = adds ? element_value(words[lane], type) * scale : 0;
      words[lane] = element_bits(earlier + (form.negated ? -products[lane] : products[lane]), type,
                                 form.saturates && !type.is_float());
    }
  }
};

// Sums of 8-bit integers over one instruction's K are exact in f32 too.
void multiply_strip(const Panel& a, u32 first_row, const Panel& b, u32 first_column, u32 columns,
                    const Accumulation& accumulation, u32* words) {
  const u32 depth = 8 * PRODUCT_DEPTH_BYTES / accumulation.form.a.type.bits;
  const bool is_plain = accumulation.is_plain(), adds = accumulation.adds;
  for (u32 column = first_column; column < first_column + columns; column += 4) {
    Octet sums[8] = {};
    for (u32 k = 0; k < depth; ++k) {
      const Octet* left = a[k] + first_row / 8;
      const float* right = reinterpret_cast<const float*>(b[k]) + column;
#pragma GCC unroll 8
      for (int each = 0; each < 8; ++each) add_product(sums[each], right[each / 2], left[each % 2]);
    }
#pragma GCC unroll 4
    for (int each = 0; each < 8; each += 2, words += TENSOR_LANES) {
      Octet joined[2] = {sums[each], sums[each + 1]}, earlier;
      if (!is_plain) {
        accumulation.join_slowly(words, reinterpret_cast<const float*>(joined));
        continue;
      }
#pragma GCC unroll 2
      for (int octet = 0; octet < 2; ++octet) {
        memcpy(&earlier, words + 8 * octet, sizeof earlier);
        const Octet sum = adds ? sums[each + octet] + earlier : sums[each + octet];
        const OctetBits is_nan = sum != sum, bits = (OctetBits(sum) & ~is_nan) | (is_nan & 0x7FFFFFFF);
        memcpy(words + 8 * octet, &bits, sizeof bits);
      }
    }
  }
}

// A sum is undefined if its row of A, its column of B or what it adds to is.
[[gnu::cold]] void mark_strip(TensorMemory& memory, const UndefinedLines& a, u32 first_row,
                              const UndefinedLines& b, u32 first_column, u32 columns,
                              const Accumulation& accumulation, const u32* words) {
  const bool is_float = accumulation.form.sum_kind != Kind::SIGNED;
  for (u32 column = 0; column < columns; ++column)
    FOR_LANES(lane, u16(~accumulation.disabled_lanes)) {
      const u32* word = words + column * TENSOR_LANES + lane;
      u32 earlier = accumulation.adds ? memory.origins_of(word) : 0;
      if (accumulation.form.sum_kind == Kind::F16) earlier = u16(earlier);
      const u8 origin = earlier                                    ? first_origin(earlier)
                        : is_float && a.has(first_row + lane)      ? a.mark.origin
                        : is_float && b.has(first_column + column) ? b.mark.origin
                                                                   : DEFINED;
      memory.set_origins(word, origin ? (origin | COMPUTED) * 0x01010101u : 0);
    }
}

struct TensorProduct : Details {
  bool a_in_tensor_memory = false;
  i64 a_displacement = 0;
  float scale = 1;
};

// The operands are the sums, A, B, the instruction descriptor, whether to add, and any masks of disabled
// lanes.
//
// With 128 rows in a block, row i is in lane i. With 64, a lone block has 16 rows in each quarter of the
// lanes, and each block of a pair has the left half of its rows in lanes 0 to 63 and the right half above.
void multiply_in_tensor_memory(Warp& w, const Instruction& i, int lane) {
  const TensorProduct& product = i.as<TensorProduct>();
  const auto operand = [&](int index) { return w.get(i.operands[index], lane); };
  const TensorAccess access(w, lane, TensorUse::PRODUCT);
  const ProductForm form(access, ProductKind(i.mode), i.elements, operand(3));
  Block* blocks[2] = {w.block, i.elements == 2 ? &peer_block(w, lane) : w.block};
  if (w.block->rank % 2) swap(blocks[0], blocks[1]);

  const bool is_spread = form.rows == 64 && i.elements == 1, is_folded = form.rows == 64 && i.elements == 2;
  const u32 sums = operand(0) + i.displacement, left = operand(1) + product.a_displacement;
  if (lane_in(sums) != (is_spread ? lane_in(sums) & STRIP_LANES : 0) ||
      (product.a_in_tensor_memory && lane_in(left) != lane_in(sums)))
    w.fault(
        "alignment", lane,
        "its matrices must start in lane 0 of tensor memory, or with M = 64 all in lane 0 or all in lane 16");
  if (product.a_in_tensor_memory && form.a.transposed)
    w.fault("descriptor", lane, "the instruction descriptor transposes A, which is in tensor memory");

  Panel a, b;
  UndefinedLines of_a, of_b;
  const u32 share = form.columns / i.elements, columns = form.columns >> is_folded;
  for (u32 rank = 0; rank < i.elements; ++rank)
    read_panel(DescribedMatrix(access, *blocks[rank], operand(2)), form.b, share, rank * share, b, of_b);
  for (u32 rank = 0; rank < i.elements; ++rank) {
    Block& block = *blocks[rank];
    TensorMemory& memory = tensor_memory_of(block);
    of_a.mark = {};
    if (!product.a_in_tensor_memory)
      read_panel(DescribedMatrix(access, block, operand(1)), form.a, form.rows, 0, a, of_a);
    for (u32 strip = lane_in(sums) / STRIP_LANES; strip < STRIPS; strip += 1 + is_spread) {
      u32 row = (strip >> is_spread) * STRIP_LANES % form.rows;
      if (product.a_in_tensor_memory) {
        access.touch(block, strip, column_in(left), PRODUCT_DEPTH_BYTES / 4, false);
        read_strip(memory, strip, column_in(left), form.a.type, a), row = 0;
        of_a.mark = {}, find_undefined_rows(memory, strip, column_in(left), of_a);
      }
      const u32 disabled =
          i.count > 5 ? u16(operand(5 + 4 * rank + strip / 2) >> strip % 2 * STRIP_LANES) : 0;
      if (disabled == 0xFFFF) continue;
      access.touch(block, strip, column_in(sums), columns, true);
      const Accumulation accumulation{form, bool(operand(4)), product.scale, disabled};
      const u32 first = is_folded && strip >= STRIPS / 2 ? columns : 0;
      u32* const words = &memory.words[column_in(sums)][strip * STRIP_LANES];
      multiply_strip(a, row, b, first, columns, accumulation, words);
      if (!accumulation.adds && !disabled) memory.define(strip, column_in(sums), columns);
      if (of_a.mark || of_b.mark || memory.is_doubtful(strip, column_in(sums), columns))
        mark_strip(memory, of_a, row, of_b, first, columns, accumulation, words);
    }
  }
}

// In the order of bind_tensor_copy's names.
enum CopyShape : u8 { WIDE_ROWS, NARROW_ROWS, TO_WARPS_02_13, TO_WARPS_01_23, TO_ALL_WARPS };

// The operands are the address and the descriptor. Each block of a pair copies from its own shared memory.
void copy_to_tensor_memory(Warp& w, const Instruction& i, int lane) {
  const TensorAccess access(w, lane, TensorUse::PRODUCT);
  const u32 address = w.get(i.operands[0], lane) + i.displacement, halves = i.mode == WIDE_ROWS ? 2 : 1;
  if (lane_in(address)) w.fault("alignment", lane, "its copy must start in lane 0 of tensor memory");
  for (u32 rank = 0; rank < i.elements; ++rank) {
    Block& block = rank ? peer_block(w, lane) : *w.block;
    TensorMemory& memory = tensor_memory_of(block);
    const DescribedMatrix matrix(access, block, w.get(i.operands[1], lane));
    for (u32 strip = 0; strip < STRIPS; ++strip) access.touch(block, strip, address, 4 * halves, true);
    for (u32 target = 0; target < TENSOR_LANES; ++target) {
      const u32 rows[] = {target, target, target % 64, target / 64 * 32 + target % 32, target % 32};
      for (u32 half = 0; half < halves; ++half) {
        const DescribedMatrix::Line line = matrix.along_depth(rows[i.mode], half);
        for (u32 index = 0; index < 4; ++index) {
          u32& word = memory.words[address + 4 * half + index][target];
          word = reinterpret_cast<const u32*>(&line.values)[index];
          memory.set_origins(&word, reinterpret_cast<const u32*>(line.origins)[index]);
        }
      }
    }
  }
}

// The mbarrier's phase will vouch for this thread's products so far. The operands are its address and blocks.
void commit_to_mbarrier(Warp& w, const Instruction& i, int lane) {
  const TensorQueue& queue = tensor_user(w).products[lane];
  const u64 address = w.get(i.operands[0], lane) + i.displacement;
  FOR_LANES(rank, i.has(MULTICAST) ? u16(w.get(i.operands[1], lane)) : 1) {
    Mbarrier& barrier = find_mbarrier(w, lane, i.space, i.has(MULTICAST) ? in_block(address, rank) : address);
    barrier.gathering.learn(queue.agent, queue.step);
    arrive(w, lane, barrier, 1);
  }
}

template <void (*ISSUE)(Warp&, const Instruction&, int lane)>
void issue_in_each_thread(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) ISSUE(w, i, lane);
}

void bind_tensor_product(Binder& b) {
  Instruction& i = *b.instruction;
  TensorProduct& product = b.details<TensorProduct>();
  bind_block_group(b), i.mode = b.require({"kind::f16", "kind::tf32", "kind::f8f6f4", "kind::i8"});
  b.ignore({"collector::a::fill", "collector::a::use", "collector::a::lastuse", "collector::a::discard"});
  use(b, issue_in_each_thread<multiply_in_tensor_memory>);
  if (b.choose({"sp", "ws"}) >= 0) b.unsupported();
  i.displacement = b.address(b.operand(0));
  if ((product.a_in_tensor_memory = b.operand(1).tag == Tag::ADDRESS))
    product.a_displacement = b.address(b.operand(1));
  else b.read(1, B64);
  const bool has_masks = b.operand(4).tag == Tag::LIST;
  b.read(2, B64), b.read(3, B32), b.read(4 + has_masks, PRED);
  if (has_masks)
    for (const Node* node : b.elements(b.operand(4), 4 * i.elements)) b.read(*node, B32);
  if (b.operand_count() > 5u + has_masks) product.scale /= 1 << b.immediate(5 + has_masks, 0, 15);
}

void bind_tensor_copy(Binder& b) {
  Instruction& i = *b.instruction;
  bind_block_group(b),
      i.mode = b.choose({"128x256b", "128x128b", "warpx2::02_13", "warpx2::01_23", "warpx4"});
  b.expect(i.mode <= NARROW_ROWS || (i.mode <= TO_ALL_WARPS && b.choose({"64x128b", "32x128b"}) >= 0));
  i.displacement = b.address(b.operand(0)), b.read(1, B64);
  use(b, issue_in_each_thread<copy_to_tensor_memory>);
}

void bind_tensor_commit(Binder& b) {
  Instruction& i = *b.instruction;
  bind_block_group(b), b.require({"mbarrier::arrive::one"}), b.require({"b64"});
  i.space = b.space(), i.displacement = b.address(b.operand(0));
  if (b.flag("multicast::cluster", MULTICAST)) b.read(1, B16);
  use(b, issue_in_each_thread<commit_to_mbarrier>);
}

}  // namespace

const Opcode TENSOR_PRODUCT_OPCODES[] = {
    {"tcgen05.mma", bind_tensor_product},
    {"tcgen05.cp", bind_tensor_copy},
    {"tcgen05.commit", bind_tensor_commit},
    {},
};
