// wgmma. The four warps of a warpgroup meet at each product, and the last to come computes it. Its registers
// and its shared memory then count as in use until a wait says otherwise.
#include "fragments.hpp"
#include "memory.hpp"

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
    if (values[lane] != values[0]) w.fault("divergence", lane, "the warp's lanes disagree on a matrix descriptor");
  return values[0];
}

// Calls `put(row, k, value)` for `rows` rows of an operand in shared memory, from `first_row` on.
template <class Put>
void read_shared_matrix(Warp& w, const Knowledge& known, u64 descriptor, Type type, bool transposed, int first_row, int rows, Put put) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  if (descriptor >> 49 & 7) w.fault("unsupported", 0, "a matrix descriptor with a base offset");
  Accessor by = w.async_accessor(Access::ASYNC_READ, group_agent(w), w.products.open, 24 + w.index / WARPGROUP_WARPS % 4);
  by.knowledge = &known;

  // Each 16 bytes run along K, or if transposed along the rows.
  const int per_chunk = 128 / type.bits, depth = 2 * per_chunk;
  for (int row = first_row; row < first_row + rows; row += transposed ? 8 : 1)
    for (int k = 0; k < depth; k += transposed ? 1 : per_chunk) {
      u32 offset;
      if (!transposed) offset = row % 8 * width + row / 8 * stride + k / per_chunk * (width == 16 ? leading : 16);
      else if (width == 16) offset = k % 8 * 16 + row / 8 * stride + k / 8 * leading;
      else offset = row * 2 % width + row * 2 / width * leading + k % 8 * width + k / 8 * stride;
      const u32 address = swizzled(start + offset, width), place = address - SHARED_BASE;
      if (u64(place) + 16 > w.block->shared_bytes) locate(w, 0, Space::SHARED, address, 16, 16, false);
      w.block->shadow.read(by, place, 16);

      const u8* chunk = w.block->shared.data() + place;
      const u16* halves = reinterpret_cast<const u16*>(chunk);
      float values[16];
      if (type.kind == Kind::F16) for (int n = 0; n < 8; ++n) values[n] = half_to_float(halves[n]);
      else if (type.kind == Kind::BF16) for (int n = 0; n < 8; ++n) values[n] = bfloat_to_float(halves[n]);
      else for (int n = 0; n < per_chunk; ++n) values[n] = element_value(type.bits == 8 ? chunk[n] : reinterpret_cast<const u32*>(chunk)[n], type);
      if (transposed) for (int n = 0; n < 8; ++n) put(row - first_row + n, k, values[n]);
      else for (int n = 0; n < per_chunk; ++n) put(row - first_row, k + n, values[n]);
    }
}

void multiply_for_warp(Warp& w, const Instruction& i, const Octet (*b)[DEPTH_BYTES]) {
  const GroupProduct& product = i.as<GroupProduct>();
  const int depth = product.a.columns;
  LeftMatrix a;
  if (product.a_in_registers) unpack_left(w, product.a_of(i), product.a, a);
  else read_shared_matrix(w, w.knowledge, uniform_descriptor(w, *product.a_of(i)), product.a.type, product.a_transposed,
                          16 * (w.index % WARPGROUP_WARPS), 16, [&](int row, int k, float value) { a[row][k] = value; });
  const bool adds = w.get(i.operands[i.count - 1], 0);
  const Type type = product.d.type;
  if (type.kind == Kind::F32) {
    for (int tile = 0; tile < product.d.columns / 8; ++tile)
      multiply_tile(w, a, b[tile], depth, adds ? i.operands + 4 * tile : nullptr, i.operands + 4 * tile);
    return;
  }
  double sums[16][256];
  product.d.for_elements([&](int index, int lane, int shift, int row, int column) {
    double& sum = sums[row][column] = adds ? element_value(w.get(i.operands[index], lane) >> shift, type) : 0;
    for (int k = 0; k < depth; ++k) sum += a[row][k] * b[column / 8][k][octet_place(column % 8)];
  });
  product.d.for_elements([&](int index, int lane, int shift, int row, int column) {
    set_element(w, i.operands[index], lane, shift, type, element_bits(sums[row][column], type, i.has(FINITE)));
  });
}

void multiply_for_group(Warp& last, const Instruction& i, Warp* const* group) {
  const GroupProduct& product = i.as<GroupProduct>();
  const u64 descriptor = uniform_descriptor(last, product.b_of(i));
  // Every warp reads all of B, so each must know that it is ready.
  Knowledge common = last.knowledge, joint;
  for (int index = 0; index < WARPGROUP_WARPS; ++index) {
    if (uniform_descriptor(*group[index], product.b_of(i)) != descriptor)
      group[index]->fault("divergence", 0, "the warpgroup's warps disagree on B's matrix descriptor");
    common.keep_common(group[index]->knowledge);
  }
  Octet b[32][DEPTH_BYTES];
  float* flat = reinterpret_cast<float*>(b);
  const float sign = product.negated ? -1 : 1;
  read_shared_matrix(last, common, descriptor, product.b_type, product.b_transposed, 0, product.d.columns,
                     [&](u32 n, u32 k, float value) { flat[(n / 8 * DEPTH_BYTES + k) * 8 + octet_place(n % 8)] = sign * value; });
  for (int index = 0; index < WARPGROUP_WARPS; ++index) multiply_for_warp(*group[index], i, b), group[index]->publish(joint);
  // Kernels release a buffer from one thread for the whole warpgroup, so the hardware must have gathered it.
  for (int index = 0; index < WARPGROUP_WARPS; ++index) group[index]->knowledge.learn(joint), group[index]->blocked_at = nullptr;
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
      w.fault("async", 0, "it takes as A a register whose value is not ready before a wait for the wgmma", watch.product);
    fenced &= watch.touched_at <= w.product_fences;
    (index < sums ? watch.written_until : watch.read_until) = step, watch.product = &i;
  }
  // A compiler may move a register's last write below the fence, and the assembler puts that right.
  if (!fenced && !w.fenced_since_wait) w.fault("fence", 0, "there is no wgmma.fence since its registers were written");
}

void issue_product(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge_whole(lanes)) return;
  const u32 first = w.index / WARPGROUP_WARPS * WARPGROUP_WARPS;
  Warp* const* group = w.block->warps + first;
  if (first + WARPGROUP_WARPS > w.block->warp_count) w.fault("divergence", 0, "wgmma needs a whole warpgroup of 128 threads");
  claim_registers(w, i);
  w.block_at_current();
  int arrived = 0;
  for (int index = 0; index < WARPGROUP_WARPS; ++index) {
    const Instruction* other = group[index]->blocked_at;
    if (!group[index]->alive) w.fault("divergence", 0, formatted("the warpgroup has diverged: warp %u has exited", first + index));
    if (other && other != &i && other->has(IS_WGMMA))
      w.fault("divergence", 0, formatted("the warpgroup has diverged: warp %u is at another wgmma", first + index), other);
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
  b.expect(m == 64 && n % 8 == 0 && n >= 8 && n <= 256 && k * left.bits == 8 * DEPTH_BYTES && left.bits == product.b_type.bits);
  b.expect(left.bits >= 8 && left.bits <= 32 && (left.is_float() || left.bits == 8) && d.bits >= 16 && d.bits <= 32 && d.count * left.count == 1);
  product.d = Fragment::sums(16, n, d), product.a = Fragment::input(16, k, left);
  for (const Node* node : b.elements(b.operand(0), product.d.registers)) b.write(*node, B32);
  if ((product.a_in_registers = b.operand(1).tag == Tag::LIST))
    for (const Node* node : b.elements(b.operand(1), product.a.registers)) b.read(*node, B32);
  else b.read(1, B64);
  b.read(2, B64), b.read(3, PRED);
  size_t next = 4;
  if (left.is_float()) product.negated = b.immediate(4, -1, 1) * b.immediate(5, -1, 1) < 0, next = 6;
  if (left.bits == 16 && !product.a_in_registers) product.a_transposed = b.immediate(next++, 0, 1);
  if (left.bits == 16) product.b_transposed = b.immediate(next, 0, 1);
  b.instruction->flags |= IS_WGMMA, use(b, issue_product);
}

void fence_products(Warp& w, const Instruction&, u32 lanes) {
  if (w.converge_whole(lanes)) ++w.product_fences, w.fenced_since_wait = true;
}

void commit_products(Warp& w, const Instruction&, u32 lanes) {
  if (w.converge_whole(lanes)) w.products.commit();
}

void wait_for_products(Warp& w, const Instruction& i, u32 lanes) {
  if (w.converge_whole(lanes)) w.knowledge.learn(group_agent(w), w.products.wait(i.displacement)), w.fenced_since_wait = false;
}

void bind_group_step(Binder& b, Handler handler) { b.ignore({"sync", "aligned"}), use(b, handler); }

}  // namespace

// Compilers copy the sums while a product runs, and the assembler removes those copies. So a copy is no use
// of a value, and only passes on that it is not ready.
void check_product_registers(Warp& w, const Instruction& i, u32 lanes) {
  Watch passed_on{0, 0, w.product_fences + 1, nullptr};
  for (const bool written : {false, true})
    for (int index = 0; index < i.count; ++index) {
      if (!i.operands[index].watched || i.operands[index].written != written) continue;
      Watch& watch = w.watches[i.operands[index].watched];
      if (std::max(watch.written_until, written ? watch.read_until : 0) > w.products.waited && !i.has(COPIES_REGISTERS))
        w.fault("async", first_lane(lanes), formatted("it %s a register before the wait for the wgmma that is using it", written ? "writes" : "reads"), watch.product);
      if (written) watch = passed_on;
      else if (i.has(COPIES_REGISTERS) && (!passed_on.product || watch.written_until > passed_on.written_until))
        passed_on = {watch.written_until, 0, watch.touched_at, watch.product};
    }
}

const Opcode WGMMA_OPCODES[] = {
    {"wgmma.mma_async", bind_group_product},
    {"wgmma.fence", [](Binder& b) { bind_group_step(b, fence_products); }},
    {"wgmma.commit_group", [](Binder& b) { bind_group_step(b, commit_products); }},
    {"wgmma.wait_group", [](Binder& b) { b.instruction->displacement = b.immediate(0, 0, 1 << 16), bind_group_step(b, wait_for_products); }},
    {},
};
