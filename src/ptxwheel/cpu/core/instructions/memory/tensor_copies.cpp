// TMA: copies of a tiled tensor's boxes, and the tensor maps that describe them.
#include <stddef.h>

#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

// tensor_map.py packs the same fields. The innermost dimension comes first, and a size of 0 is the
// largest. All lie in the first half, since that is all that the CuTe DSL copies of a map.
struct TensorMap {
  u64 address;
  u32 sizes[5];
  u8 strides[4][5], box[5], steps[5];
  u8 last_dimension, element_type, interleave, swizzle, fills_nan;
  u8 unused[65];
};
static_assert(sizeof(TensorMap) == 128);

// As `tensormap.replace` numbers them.
constexpr Type ELEMENT_TYPES[] = {
    {Kind::UNSIGNED, 8},
    {Kind::UNSIGNED, 16},
    {Kind::UNSIGNED, 32},
    {Kind::SIGNED, 32},
    {Kind::UNSIGNED, 64},
    {Kind::SIGNED, 64},
    {Kind::F16, 16},
    F32,
    F32,
    {Kind::F64, 64},
    {Kind::BF16, 16},
};

struct TensorAddresses : Details {
  i64 map = 0, mbarrier = 0;
  bool to_pair = false;
};

// One lane's copy. The operands are shared memory, the map, the coordinates, and for a load its mbarrier and
// its blocks.
class BoxCopy {
 public:
  BoxCopy(Warp& w, const Instruction& i, int lane) : w(w), lane(lane), rank(i.elements) {
    u64* const counts = exchange(w.counts, nullptr);  // a descriptor is not the kernel's data
    const u8* at = locate(w, lane, Space::GENERIC, w.get(i.operands[1], lane) + i.as<TensorAddresses>().map,
                          sizeof map, 64, false)
                       .at;
    w.counts = counts;
    memcpy(&map, at, sizeof map);
    if (!map.address || map.last_dimension + 1 != rank)
      w.fault("bounds", lane,
              formatted("it goes through a tensor map that was never filled in for %d dimensions", rank));
    if (map.element_type >= count_of(ELEMENT_TYPES) || map.interleave || map.swizzle > 3 ||
        !all_of(map.steps, map.steps + rank, [](u32 step) { return step == 1; }))
      w.fault("unsupported", lane, "a tensor map that interleaves, skips or packs elements");
    type = ELEMENT_TYPES[map.element_type];
    for (int axis = 0; axis < rank; ++axis) box[axis] = u8(map.box[axis] - 1) + 1;
    for (int axis = 1; axis < rank; ++axis)
      memcpy(&strides[axis], map.strides[axis - 1], sizeof map.strides[0]);
    row_bytes = box[0] * type.bits / 8, width = 16 << map.swizzle;
    if (row_bytes % 16 || (map.swizzle && row_bytes != width))
      w.fault("unsupported", lane, "a box whose rows are not as wide as its swizzle");
    bytes = row_bytes;
    for (int axis = 0; axis < rank; ++axis)
      corner[axis] = i32(w.get(i.operands[2 + axis], lane)), bytes *= axis ? box[axis] : 1;
    if (corner[0] * type.bits % 128)
      w.fault("alignment", lane, "the box is misaligned: its rows must start at a multiple of 16 bytes");
  }

  // Calls `visit(shared, global, size)` for each 16 bytes. The last two are the part that is inside the
  // tensor. It notes a load's reads itself, a row at a time.
  template <class Visit>
  void for_chunks(Space space, u64 address, bool writes_global, Visit visit) {
    const Accessor reader = w.async_accessor(Access::ASYNC_READ, 0, 0);
    const Place tile = locate(w, lane, space, address, bytes, 128, !writes_global);
    const u32 start = SHARED_BASE + tile.offset();
    const i64 first = corner[0] * type.bits / 8, begin = max<i64>(first, 0);
    const i64 end = min<i64>(first + row_bytes, size_of(0) * type.bits / 8);
    for (u32 row = 0; row < bytes / row_bytes; ++row) {
      u64 row_start = map.address;
      bool inside = begin < end;
      for (u32 axis = 1, rest = row; axis < u32(rank); rest /= box[axis++]) {
        const i64 index = corner[axis] + rest % box[axis];
        inside &= index >= 0 && index < size_of(axis), row_start += index * strides[axis];
      }
      Place global = inside
                         ? locate(w, lane, Space::GLOBAL, row_start + begin, end - begin, 16, writes_global)
                         : Place{};
      if (inside && !writes_global) {
        global.note_read(reader, end - begin);
        if (!global.undefined(end - begin)) global.origins = nullptr;
      }
      for (i64 column = first; column < first + row_bytes; column += 16) {
        const u32 offset = swizzled(start + row * row_bytes + (column - first), width) - SHARED_BASE;
        if (offset + 16 > tile.block->shared_bytes)
          w.fault("bounds", lane, "the swizzled box is out of bounds in shared memory");
        const u32 size = inside && column >= begin ? clamp<i64>(end - column, 0, 16) : 0;
        visit(tile + (i64(offset) - tile.offset()), size ? global + (column - begin) : Place{}, size);
      }
    }
  }

  TensorMap map;
  Type type;
  u64 bytes;

 private:
  Warp& w;
  const int lane, rank;
  u32 row_bytes, width, box[5];
  u64 strides[5] = {};
  i64 corner[5];

  i64 size_of(int axis) const { return i64(u32(map.sizes[axis] - 1)) + 1; }
};

void load_box(Warp& w, const Instruction& i, u32 lanes) {
  const TensorAddresses& more = i.as<TensorAddresses>();
  FOR_LANES(lane, lanes) {
    BoxCopy copy(w, i, lane);
    const Operand* rest = i.operands + 2 + i.elements;
    FOR_LANES(rank, i.has(MULTICAST) ? u16(w.get(rest[1], lane)) : 1) {
      const auto there = [&](u64 own) { return i.has(MULTICAST) ? in_block(own, rank) : own; };
      // With .cta_group::2, the mbarrier's address chooses either block of the pair that gets the data.
      const u64 given = w.get(rest[0], lane) + more.mbarrier, peer_bit = u64(more.to_pair) << RANK_SHIFT;
      Mbarrier& barrier = find_mbarrier(w, lane, more.to_pair ? Space::CLUSTER : i.space,
                                        (there(given) & ~peer_bit) | (given & peer_bit));
      const Accessor by = begin_copy(w, lane, barrier);
      copy.for_chunks(i.space, there(w.get(i.operands[0], lane) + i.displacement), false,
                      [&](Place shared, Place global, u32 size) {
                        u8 data[16];
                        if (size == 16) memcpy(data, global.at, 16);
                        else memset(data, copy.map.fills_nan ? 0xFF : 0, 16), copy_n(global.at, size, data);
                        shared.block->shadow.write(by, shared.offset(), 16, data);
                        memcpy(shared.at, data, 16);
                        if (global.origins)
                          shared.block->shadow.note_undefined(shared.offset(), size, global.origins);
                      });
      complete_bytes(w, barrier, copy.bytes);
    }
  }
}

void store_box(Warp& w, const Instruction& i, u32 lanes) {
  const int first = first_lane(lanes);
  FOR_LANES(lane, lanes) {
    // Where a whole warp issues the same store, the assembler makes one of it.
    const auto repeats = [&](Operand each) { return w.get(each, lane) == w.get(each, first); };
    if (lane != first && !i.has(STRONG) && all_of(i.operands, i.operands + i.count, repeats)) continue;
    BoxCopy copy(w, i, lane);
    Instruction reduction = i;
    reduction.type = copy.type;
    if (i.has(STRONG) && copy.type.bits < 16) w.fault("unsupported", lane, "a reduction of single bytes");
    const Accessor by = begin_bulk_store(w, lane);
    copy.for_chunks(Space::SHARED, w.get(i.operands[0], lane) + i.displacement, true,
                    [&](Place shared, Place global, u32 size) {
                      if (size) copy_to_global(by, reduction, global, shared, size);
                    });
  }
}

template <bool REDUCES>
void bind_box_copy(Binder& b) {
  Instruction& i = *b.instruction;
  i.elements = b.require({"1d", "2d", "3d", "4d", "5d"}) + 1, i.space = b.space();
  const bool loads = !REDUCES && (i.space == Space::SHARED || i.space == Space::CLUSTER);
  b.expect(loads ? b.space() == Space::GLOBAL : i.space == Space::GLOBAL && b.space() == Space::SHARED);
  b.require({loads ? "mbarrier::complete_tx::bytes" : "bulk_group"}), b.ignore({"tile", "cta_group::1"});
  if (b.choose({"im2col", "im2col_no_offs", "tile::gather4", "tile::scatter4"}) >= 0) b.unsupported();
  if (REDUCES) i.flags |= STRONG, bind_atomic_operation(b);
  TensorAddresses& more = b.details<TensorAddresses>();
  more.to_pair = loads && b.take("cta_group::2");
  i.displacement = b.address(b.operand(!loads));
  const Node& tensor = b.operand(loads);
  more.map = b.address(tensor);
  for (const Node* node : b.elements(b.part(tensor, 1), i.elements)) b.read(*node, B32);
  if (loads) more.mbarrier = b.address(b.operand(2));
  if (loads && b.flag("multicast::cluster", MULTICAST)) b.read(3, B16);
  if (b.cache_hints()) b.operand(b.operand_count() - 1);
  use(b, loads ? load_box : store_box);
}

// The operands are the map and the value. `mode` is the field's offset, and `elements` its size.
void replace_field(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const u64 value = w.get(i.operands[1], lane);
    memcpy(locate(w, lane, i.space, w.get(i.operands[0], lane) + i.displacement, 128, 64, true).at + i.mode,
           &value, i.elements);
  }
}

void bind_replace(Binder& b) {
  static const struct {
    u8 offset, size, count;
  } FIELDS[] = {
      {offsetof(TensorMap, address), 8},      {offsetof(TensorMap, strides), 5, 4},
      {offsetof(TensorMap, sizes), 4, 5},     {offsetof(TensorMap, box), 1, 5},
      {offsetof(TensorMap, steps), 1, 5},     {offsetof(TensorMap, last_dimension), 1},
      {offsetof(TensorMap, element_type), 1}, {offsetof(TensorMap, interleave), 1},
      {offsetof(TensorMap, swizzle), 1},      {offsetof(TensorMap, fills_nan), 1},
  };
  Instruction& i = *b.instruction;
  const int field = b.require({"global_address", "global_stride", "global_dim", "box_dim", "element_stride",
                               "rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode"});
  const Type type = field < 2 ? B64 : B32;
  b.ignore({"tile", "b1024", field < 2 ? "b64" : "b32"});
  i.space = b.space(), i.displacement = b.address(b.operand(0));
  i.elements = FIELDS[field].size;
  i.mode = FIELDS[field].offset +
           (FIELDS[field].count ? b.immediate(1, 0, FIELDS[field].count - 1) * i.elements : 0);
  b.read(FIELDS[field].count ? 2 : 1, type), use(b, replace_field);
}

void publish_map(Warp& w, const Instruction& i, u32 lanes) {
  if (!w.converge(lanes)) return;
  const int lane = first_lane(lanes);
  memcpy(
      locate(w, lane, Space::GLOBAL, w.get(i.operands[0], lane) + i.displacement, 128, 64, true).at,
      locate(w, lane, Space::SHARED, w.get(i.operands[1], lane) + i.as<TensorAddresses>().map, 128, 64, false)
          .at,
      128);
}

void bind_publish(Binder& b) {
  b.ordering(), b.ignore({"global", "shared::cta", "tensormap::generic", "sync", "aligned"}),
      b.immediate(2, 128, 128);
  b.instruction->displacement = b.address(b.operand(0));
  b.details<TensorAddresses>().map = b.address(b.operand(1));
  use(b, publish_map);
}

}  // namespace

const Opcode TENSOR_OPCODES[] = {
    {"cp.async.bulk.tensor", bind_box_copy<false>},
    {"cp.reduce.async.bulk.tensor", bind_box_copy<true>},
    {"tensormap.replace", bind_replace},
    {"tensormap.cp_fenceproxy", bind_publish},
    {},
};
