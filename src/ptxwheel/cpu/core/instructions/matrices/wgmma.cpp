// wgmma. The four warps of a warpgroup meet at each product, and the last to come computes it. Its registers
// and its shared memory then count as in use until a wait says otherwise.
#include "instructions/matrices/fragments.hpp"
#include "machine/memory.hpp"

namespace {

constexpr int WARPGROUP_WARPS = 4, DEPTH_BYTES = 32;

// The operands are the sums, A's registers or its descriptor, B's descriptor, and whether to add to the sums.
struct GroupProduct : Details {
  Fragment d, a;
  Type b_type;
  bool a_in_registers, negated, a_transposed, b_transposed;

  const Operand* a_of(const Instruction& i) const { return i.operands + d.registers; }
  Operand b_of(const Instruction& i) const { return i.operands[i.count - 2]; }
};

u32 group_agent(const Warp& w) { return w.agent - w.index % WARPGROUP_WARPS * AGENTS_PER_WARP + PRODUCTS; }

u64 uniform_descriptor(const Warp& w, Operand operand) {
  const u64* values = w.lanes_of<u64>(operand);
  for (int lane = 1; lane < LANES; ++lane)
    if (values[lane] != values[0])
      w.fault("divergence", lane, "the warp's lanes disagree on a matrix descriptor");
  return values[0];
}

// An operand in shared memory, read in core matrices of 8 x 16 bytes.
class SharedMatrix {
 public:
  SharedMatrix(Warp& w, const Knowledge& known, u64 descriptor, bool transposed)
      : w(w),
        start(field(descriptor)),
        leading(field(descriptor >> 16)),
        stride(field(descriptor >> 32)),
        width(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        transposed(transposed),
        by(w.async_accessor(Access::ASYNC_READ, group_agent(w), w.products.open,
                            PRODUCT_SLOTS + w.index / WARPGROUP_WARPS % 4)) {
    if (descriptor >> 49 & 7) w.fault("unsupported", 0, "a matrix descriptor with a base offset");
    by.knowledge = &known;
  }

  // Of rows 8 x group on, and one half of K. Each 16 bytes run along K, or if transposed along the rows.
  void read_core(u32 group, u32 half, Halves (&lines)[8], UndefinedLines& undefined) const {
    u32 first = start + group * stride + half * (width == 16 ? leading : 16);
    if (transposed && width > 16)
      first = start + 16 * group % width + 16 * group / width * leading + half * stride;
    Block& block = *w.block;
    for (u32 line = 0; line < 8; ++line) {
      const u32 address = swizzled(first + line * width, width), offset = address - SHARED_BASE;
      if (u64(offset) + 16 > block.shared_bytes) locate(w, 0, Space::SHARED, address, 16, 16, false);
      block.shadow.read(by, offset, 16);
      memcpy(&lines[line], block.shared.data() + offset, 16);
    }
    if (!has_poison<sizeof lines>(lines) && !block.shadow.has_single_bytes()) return;
    for (u32 line = 0; line < 8; ++line) {
      const u8* origins = block.shadow.origins() + swizzled(first + line * width, width) - SHARED_BASE;
      for (u32 byte = 0; byte < 16; ++byte)
        if (origins[byte])
          undefined.add(8 * group + (transposed ? byte / 2 : line), Mark::at(*w.current, origins[byte]));
    }
  }

 private:
  static u32 field(u64 bits) { return (bits & 0x3FFF) << 4; }

  Warp& w;
  const u32 start, leading, stride, width;
  const bool transposed;
  Accessor by;
};

// Calls `put(line, k, value)` for a core matrix of 8-bit or 32-bit elements, which is never transposed.
template <class Put>
void widen_core(const Halves (&lines)[8], Type type, int half, Put put) {
  const int count = 128 / type.bits;
  for (int index = 0; index < 8 * count; ++index) {
    const u32 bits = type.bits == 8 ? reinterpret_cast<const u8*>(lines)[index]
                                    : reinterpret_cast<const u32*>(lines)[index];
    put(index / count, half * count + index % count, element_value(bits, type));
  }
}

void read_left(Warp& w, const GroupProduct& product, u64 descriptor, LeftMatrix& a, UndefinedLines& rows) {
  const SharedMatrix matrix(w, w.knowledge, descriptor, product.a_transposed);
  const Type type = product.a.type;
  for (int group = 0; group < 2; ++group)
    for (int half = 0; half < 2; ++half) {
      Halves lines[8];
      matrix.read_core(2 * (w.index % WARPGROUP_WARPS) + group, half, lines, rows);
      if (product.a_transposed) transpose(lines);
      if (type.bits == 16)
        for (int row = 0; row < 8; ++row) widen_halves(lines[row], type.kind, a[8 * group + row][half]);
      else
        widen_core(lines, type, half,
                   [&](int row, int k, float value) { a[8 * group + row][k / 8][k % 8] = value; });
    }
}

void read_right(const SharedMatrix& matrix, const GroupProduct& product, Octet (*b)[DEPTH_BYTES],
                UndefinedLines& columns) {
  const Type type = product.b_type;
  for (int group = 0; group < product.d.columns / 8; ++group) {
    for (int half = 0; half < 2; ++half) {
      Halves lines[8];
      matrix.read_core(group, half, lines, columns);
      if (type.bits != 16)
        widen_core(lines, type, half,
                   [&](int n, int k, float value) { b[group][k][octet_place(n)] = value; });
      else if (!product.b_transposed) widen_columns(lines, type.kind, b[group] + 8 * half);
      else
        for (int k = 0; k < 8; ++k) widen_halves(in_octet_order(lines[k]), type.kind, b[group][8 * half + k]);
    }
    for (int k = 0; product.negated && k < product.a.columns; ++k) b[group][k] = -b[group][k];
  }
}

void mark_sums(Warp& w, const Instruction& i, bool adds, UndefinedLines& rows,
               const UndefinedLines& columns) {
  const GroupProduct& product = i.as<GroupProduct>();
  UndefinedBits& undefined = w.frame->undefined;
  const u32 first_row = 16 * (w.index % WARPGROUP_WARPS);
  const Operand* a = product.a_of(i);
  if (i.touches & undefined.filter) {
    for (int index = 0; !adds && index < product.d.registers; ++index)
      undefined.define(i.operands[index], ALL_LANES);
    if (product.a_in_registers &&
        !all_of(a, a + product.a.registers, [&](Operand each) { return !undefined.mark_of(each); }))
      product.a.for_elements([&](int index, int lane, int shift, int row, int) {
        if (low_bits(undefined.bits(a[index], lane) >> shift, product.a.type.bits))
          rows.add(first_row + row, undefined.mark_of(a[index]));
      });
  }
  Mark mark = rows.mark;
  mark.join(columns.mark);
  if (!mark || !product.a.type.is_float()) return;
  mark.origin |= COMPUTED;
  LaneBits bits;
  product.d.for_elements([&](int index, int lane, int shift, int row, int column) {
    if (!shift) bits[lane] = undefined.bits(i.operands[index], lane);
    if (rows.has(first_row + row) || columns.has(column))
      bits[lane] |= low_bits(~u64(0), product.d.type.bits) << shift;
    if (lane == LANES - 1 && shift + product.d.type.bits == 32)
      undefined.set(i.operands[index], ALL_LANES, bits, mark);
  });
}

void multiply_for_warp(Warp& w, const Instruction& i, const Octet (*b)[DEPTH_BYTES],
                       const UndefinedLines& columns) {
  const GroupProduct& product = i.as<GroupProduct>();
  const int depth = product.a.columns;
  LeftMatrix a;
  UndefinedLines rows;
  if (product.a_in_registers) unpack_left(w, product.a_of(i), product.a, a);
  else read_left(w, product, uniform_descriptor(w, *product.a_of(i)), a, rows);
  const bool adds = w.get(i.operands[i.count - 1], 0);
  mark_sums(w, i, adds, rows, columns);
  const Type type = product.d.type;
  if (type.kind == Kind::F32) {
    for (int tile = 0; tile < product.d.columns / 8; ++tile)
      multiply_tile(w, a, b[tile], depth, adds ? i.operands + 4 * tile : nullptr, i.operands + 4 * tile);
    return;
  }
  double sums[16][256];
  product.d.for_elements([&](int index, int lane, int shift, int row, int column) {
    double& sum = sums[row][column] = adds ? element_value(w.get(i.operands[index], lane) >> shift, type) : 0;
    for (int k = 0; k < depth; ++k) sum += a[row][k / 8][k % 8] * b[column / 8][k][octet_place(column % 8)];
  });
  product.d.for_elements([&](int index, int lane, int shift, int row, int column) {
    set_element(w, i.operands[index], lane, shift, type,
                element_bits(sums[row][column], type, i.has(FINITE)));
  });
}

void multiply_for_group(Warp& last, const Instruction& i, Warp* const* group) {
  const GroupProduct& product = i.as<GroupProduct>();
  const u64 descriptor = uniform_descriptor(last, product.b_of(i));
  // Every warp reads all of B, so each must know that it is ready.
  Local<Knowledge> common, joint;
  common.learn(last.knowledge);
  for (int index = 0; index < WARPGROUP_WARPS; ++index) {
    if (uniform_descriptor(*group[index], product.b_of(i)) != descriptor)
      group[index]->fault("divergence", 0, "the warpgroup's warps disagree on B's matrix descriptor");
    common.keep_common(group[index]->knowledge);
  }
  Octet b[32][DEPTH_BYTES];
  UndefinedLines columns;
  read_right(SharedMatrix(last, common, descriptor, product.b_transposed), product, b, columns);
  for (int index = 0; index < WARPGROUP_WARPS; ++index)
    multiply_for_warp(*group[index], i, b, columns), group[index]->publish(joint);
  // Kernels release a buffer from one thread for the whole warpgroup, so the hardware must have gathered it.
  for (int index = 0; index < WARPGROUP_WARPS; ++index)
    group[index]->knowledge.learn(joint), group[index]->blocked_at = nullptr;
  ++last.block->cluster->changes;
}

void claim_registers(Warp& w, const Instruction& i) {
  const int sums = i.as<GroupProduct>().d.registers;
  const u32 step = w.products.issue(i);
  bool fenced = w.product_fences;
  for (int index = 0; index < i.count; ++index) {
    if (!i.operands[index].watched) continue;
    Watch& watch = w.watches[i.operands[index].watched];
    if (index >= sums && watch.written_until > w.products.waited)
      w.fault("async", 0, "it takes as A a register whose value is not ready before a wait for the wgmma",
              watch.product);
    fenced &= watch.touched_at <= w.product_fences;
    (index < sums ? watch.written_until : watch.read_until) = step, watch.product = &i;
  }
  // A compiler may move a register's last write below the fence, and the assembler puts that right.
  if (!fenced && !w.fenced_since_wait)
    w.fault("fence", 0, "there is no wgmma.fence since its registers were written");
}

void issue_product(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const u32 first = w.index / WARPGROUP_WARPS * WARPGROUP_WARPS;
  Warp* const* group = w.block->warps + first;
  if (first + WARPGROUP_WARPS > w.block->warp_count)
    w.fault("divergence", 0, "wgmma needs a whole warpgroup of 128 threads");
  claim_registers(w, i);
  w.block_at_current();
  int arrived = 0;
  for (int index = 0; index < WARPGROUP_WARPS; ++index) {
    const Instruction* other = group[index]->blocked_at;
    if (!group[index]->alive)
      w.fault("divergence", 0, formatted("the warpgroup has diverged: warp %u has exited", first + index));
    if (other && other != &i && other->has(IS_WGMMA))
      w.fault("divergence", 0,
              formatted("the warpgroup has diverged: warp %u is at another wgmma", first + index), other);
    arrived += other == &i;
  }
  if (arrived == WARPGROUP_WARPS) multiply_for_group(w, i, group);
}

void bind_group_product(Binder& b) {
  GroupProduct& product = b.details<GroupProduct>();
  int m, n, k;
  b.ignore({"sync", "aligned"}), b.shape(m, n, k), b.flag("satfinite", FINITE);
  const Type d = b.type(), left = b.type();
  product.b_type = b.type();
  b.expect(m == 64 && n % 8 == 0 && n >= 8 && n <= 256 && k * left.bits == 8 * DEPTH_BYTES &&
           left.bits == product.b_type.bits);
  b.expect(left.bits >= 8 && left.bits <= 32 && (left.is_float() || left.bits == 8) && d.bits >= 16 &&
           d.bits <= 32 && d.count * left.count == 1);
  product.d = Fragment::sums(16, n, d), product.a = Fragment::input(16, k, left);
  const size_t first = b.function->operands.size();
  for (const Node* node : b.elements(b.operand(0), product.d.registers)) b.write(*node, B32);
  if ((product.a_in_registers = b.operand(1).tag == Tag::LIST))
    for (const Node* node : b.elements(b.operand(1), product.a.registers)) b.carry(*node, B32);
  else b.read(1, B64);
  b.read(2, B64), b.read(3, PRED);
  size_t next = 4;
  if (left.is_float()) product.negated = b.immediate(4, -1, 1) * b.immediate(5, -1, 1) < 0, next = 6;
  if (left.bits == 16 && !product.a_in_registers) product.a_transposed = b.immediate(next++, 0, 1);
  if (left.bits == 16) product.b_transposed = b.immediate(next, 0, 1);
  for (int index = 0; index < product.d.registers; ++index)
    b.function->operands[first + index].role = Role::DATA;
  b.instruction->flags |= IS_WGMMA, use(b, issue_product);
}

void fence_products(Warp& w, const Instruction&, u32 lanes) {
  if (w.converge_whole(lanes)) ++w.product_fences, w.fenced_since_wait = true;
}

void commit_products(Warp& w, const Instruction&, u32 lanes) {
  if (w.converge_whole(lanes)) w.products.commit();
}

void wait_for_products(Warp& w, const Instruction& i, u32 lanes) {
  if (w.converge_whole(lanes))
    w.knowledge.learn(group_agent(w), w.products.wait(i.displacement)), w.fenced_since_wait = false;
}

void bind_group_step(Binder& b, Handler handler) { b.ignore({"sync", "aligned"}), use(b, handler); }

}  // namespace

// Compilers copy the sums while a product runs, and the assembler removes those copies. So a copy is no use
// of a value, and only passes on that it is not ready.
void check_product_registers(Warp& w, const Instruction& i, u32 lanes) {
  Watch passed_on{0, 0, w.product_fences + 1, nullptr};
  u32 loaded_at = 0;
  for (const bool written : {false, true})
    for (int index = 0; index < i.count; ++index) {
      if (!i.operands[index].watched || i.operands[index].written != written) continue;
      Watch& watch = w.watches[i.operands[index].watched];
      if (max(watch.written_until, written ? watch.read_until : 0) > w.products.waited &&
          !i.has(COPIES_REGISTERS))
        w.fault("async", first_lane(lanes),
                formatted("it %s a register before the wait for the wgmma that is using it",
                          written ? "writes" : "reads"),
                watch.product);
      if (!written && watch.loaded_at && !i.has(COPIES_REGISTERS))
        note_use_of_tensor_load(w, exchange(watch.loaded_at, 0));
      if (!written) loaded_at = max(loaded_at, watch.loaded_at);
      if (written) watch = passed_on, watch.loaded_at = loaded_at;
      else if (i.has(COPIES_REGISTERS) &&
               (!passed_on.product || watch.written_until > passed_on.written_until))
        passed_on = {watch.written_until, 0, watch.touched_at, watch.product};
    }
}

const Opcode WGMMA_OPCODES[] = {
    {"wgmma.mma_async", bind_group_product},
    {"wgmma.fence", [](Binder& b) { bind_group_step(b, fence_products); }},
    {"wgmma.commit_group", [](Binder& b) { bind_group_step(b, commit_products); }},
    {"wgmma.wait_group",
     [](Binder& b) {
       b.instruction->displacement = b.immediate(0, 0, 1 << 16), bind_group_step(b, wait_for_products);
     }},
    {},
};
