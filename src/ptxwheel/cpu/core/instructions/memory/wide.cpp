// 128-bit registers, each of which the decoder has made a vector of two halves.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

// The operands are two or four parts of the result, then those of the source. `mode` counts the former.
void move_wide(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    u8 whole[16];
    u8* at = whole;
    for (const Operand* part = i.operands + i.mode; part != i.operands + i.count; at += part++->bytes) {
      const u64 value = w.get(*part, lane);
      memcpy(at, &value, part->bytes);
    }
    at = whole;
    for (const Operand* part = i.operands; part != i.operands + i.mode; at += part++->bytes) {
      u64 value = 0;
      memcpy(&value, at, part->bytes), w.set(*part, lane, value);
    }
  }
}

void bind_wide_move(Binder& b) {
  for (const bool writes : {true, false}) {
    const Nodes parts = b.elements(b.operand(!writes));
    if (parts.size() != 2 && parts.size() != 4) b.unsupported("this shape of operands");
    const Type type = parts.size() == 2 ? B64 : B32;
    for (const Node* node : parts)
      if (writes) b.write(*node, type), ++b.instruction->mode;
      else b.read(*node, type);
  }
  b.instruction->flags |= COPIES_REGISTERS, use(b, move_wide);
}

SpinLock wide_lock;  // not every host has atomics this wide

// The operands are the address, then the halves of the result, of the new value and of the expected one.
void exchange_wide(Warp& w, const Instruction& i, u32 lanes) {
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, 16, true);
  release_to_grid(w), acquire_flags(w);
  {
    SpinLock::Holder hold(wide_lock);
    FOR_LANES(lane, lanes) {
      const auto half = [&](int operand) { return w.get(i.operands[operand], lane); };
      u64 made[LANES][2];
      made[lane][0] = half(3), made[lane][1] = half(4);
      u64 old[2];
      memcpy(old, places.at[lane], 16);
      if (i.count == 5 || (old[0] == half(5) && old[1] == half(6)))
        Places(w, i.space, i.operands[0], i.displacement, 1u << lane, 16, true)
            .store(w.accessor(Access::STRONG_WRITE), reinterpret_cast<const u8*>(made));
      w.set(i.operands[1], lane, old[0]), w.set(i.operands[2], lane, old[1]);
    }
  }
  places.poll(), places.take_time(false), places.take_time(true), release_flags(w);
}

}  // namespace

void bind_wide_atomic(Binder& b) {
  Instruction& i = *b.instruction;
  i.space = b.space(), b.ordering();
  const bool compares = b.require({"exch", "cas"});
  if (b.cache_hints()) b.operand(b.operand_count() - 1);
  i.displacement = b.address(b.operand(1));
  for (const Node* half : b.elements(b.operand(0), 2)) b.write(*half, B64);
  for (size_t index = 2 + compares; index >= 2; --index)
    for (const Node* half : b.elements(b.operand(index), 2)) b.read(*half, B64);
  use(b, exchange_wide);
}

const Opcode WIDE_OPCODES[] = {{"mov.b128", bind_wide_move}, {}};
