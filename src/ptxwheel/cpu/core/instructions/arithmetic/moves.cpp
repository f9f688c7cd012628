// mov, and the instructions that turn one kind of address into another.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

// `type` is that of one part. Each gets only its own bits, or an undefined neighbour would mark it too.
void unpack(Warp& w, const Instruction& i, u32 lanes) {
  const int parts = i.count - 1;
  FOR_LANES(lane, lanes) {
    const u64 whole = w.get(i.operands[parts], lane);
    for (int part = 0; part < parts; ++part)
      w.set(i.operands[part], lane, low_bits(whole >> part * i.type.bits, i.type.bits));
  }
}

template <class Whole>
void unpack_halves(Warp& w, const Instruction& i, u32 lanes) {
  const Whole* whole = w.lanes_of<Whole>(i.operands[2]);
  alignas(64) u32 low[LANES], high[LANES];
  for (int lane = 0; lane < LANES; ++lane)
    low[lane] = low_bits(whole[lane], 4 * sizeof(Whole)), high[lane] = whole[lane] >> 4 * sizeof(Whole);
  put(w, i.operands[0], low, lanes), put(w, i.operands[1], high, lanes);
}

u64 pack(const Instruction& i, Values v) {
  u64 whole = 0;
  for (u64 part : {v.d, v.c, v.b, v.a}) whole = whole << i.type.bits | low_bits(part, i.type.bits);
  return whole;
}

void bind_move(Binder& b) {
  const Type type = b.type();
  const auto targets = b.elements(b.operand(0)), sources = b.elements(b.operand(1));
  const size_t parts = targets.size() * sources.size();
  if (!parts || parts > 4 || parts == 3 || (targets.size() > 1 && sources.size() > 1) ||
      (parts > 1 && type.width() < 8 * int(parts)))
    b.unsupported("this shape of operands");
  const Type part = b.instruction->type = parts == 1 ? type : Type{Kind::BITS, u8(type.width() / parts)};
  for (const Node* node : targets) b.write(*node, targets.size() > 1 ? part : type);
  for (const Node* node : sources) b.read(*node, sources.size() > 1 ? part : type);
  if (sources[0]->tag == Tag::REGISTER) b.instruction->flags |= COPIES_REGISTERS;

  if (targets.size() == 2 && part.bits == 32) use(b, unpack_halves<u64>);
  else if (targets.size() == 2 && part.bits == 16) use(b, unpack_halves<u32>);
  else if (targets.size() > 1) use(b, unpack);
  else if (parts == 2 && part.bits == 32) use(b, BINARY(u64, u32, u32, a | u64(b) << 32));
  else if (parts == 2 && part.bits == 16) use(b, BINARY(u32, u32, u32, (a & 0xFFFF) | b << 16));
  else if (parts > 1) use(b, pack);
  else if (type.kind == Kind::PREDICATE)
    use(b, Handler([](Warp& w, const Instruction& i, u32 lanes) {
          w.set_mask(i.operands[0], w.mask(i.operands[1]), lanes);
        }));
  else use(b, type.width() == 64 ? UNARY(u64, u64, a) : UNARY(u32, u32, a));
}

void bind_convert_address(Binder& b) {
  const bool from_generic = b.take("to");
  const Space space = b.space();
  b.expect(space != Space::GENERIC && b.take("u64"));
  b.operands(B64, {B64});
  use(b, space == Space::GLOBAL ? UNARY(u64, u64, a)
         : from_generic         ? UNARY(u64, u64, u32(a))
                                : UNARY(u64, u64, u32(a) | WINDOW));
}

void test_space(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const u64 address = w.get(i.operands[1], lane);
    const u32 low = address;
    const Space space = is_windowed(address) ? space_of(low) : Space::GLOBAL;
    // The windows of the parameters and of a block's own shared memory lie inside others.
    const bool within =
        (i.space == Space::GLOBAL && space == Space::PARAM) ||
        (i.space == Space::SHARED && space == Space::CLUSTER && low >> RANK_SHIFT == w.block->rank);
    w.set(i.operands[0], lane, space == i.space || within);
  }
}

Type cluster_address_type(Binder& b) {
  b.ignore({"shared::cluster"});
  return b.require({"u32", "u64"}) ? B64 : B32;
}

}  // namespace

const Opcode MOVE_OPCODES[] = {
    {"mov", bind_move},
    {"cvta", bind_convert_address},
    {"isspacep",
     [](Binder& b) { b.instruction->space = b.space(), b.operands(PRED, {B64}), use(b, test_space); }},
    {"mapa",
     [](Binder& b) {
       const Type type = cluster_address_type(b);
       b.operands(type, {type, B32}), use(b, SCALAR(in_block(v.a, v.b & 0xFF)));
     }},
    {"getctarank",
     [](Binder& b) { b.operands(B32, {cluster_address_type(b)}), use(b, SCALAR(u32(v.a) >> RANK_SHIFT)); }},
    {},
};
