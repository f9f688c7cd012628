// ld and st, and the hints to caches, which have nothing to do here.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

constexpr u32 WIDEST_ACCESS = 32;

template <class Stored, class Held>
void gather(const Places& places, u32 offset, Held* target) {
  if (places.uniform && places.lanes == ALL_LANES) {
    fill_n(target, LANES, *reinterpret_cast<const Stored*>(places.at[0] + offset));
  } else if (places.lanes == ALL_LANES) {
    for (int lane = 0; lane < LANES; ++lane)
      target[lane] = *reinterpret_cast<const Stored*>(places.at[lane] + offset);
  } else {
    FOR_LANES(lane, places.lanes) target[lane] = *reinterpret_cast<const Stored*>(places.at[lane] + offset);
  }
}

// A vector of 32-bit elements for a whole warp: copying first lets the host sort the elements in vector code.
template <int COUNT>
void gather_words(Warp& w, const Places& places, const Operand* targets) {
  alignas(64) u32 words[LANES][COUNT], sorted[COUNT][LANES];
  for (int lane = 0; lane < LANES; ++lane) memcpy(words[lane], places.at[lane], sizeof words[0]);
  for (int lane = 0; lane < LANES; ++lane)
#pragma GCC unroll 4
    for (int element = 0; element < COUNT; ++element) sorted[element][lane] = words[lane][element];
  for (int element = 0; element < COUNT; ++element) put(w, targets[element], sorted[element], ALL_LANES);
}

// The operands are the address, then the elements. `mode` says that all of those are 32-bit registers.
void load(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.bits / 8;
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, size * i.elements, false);
  if (i.has(STRONG)) w.end_step();
  if (i.has(POLLS)) places.poll();
  // A compiler widens a load over elements that it then ignores, and those race with nothing.
  const Access access = i.has(STRONG) ? Access::STRONG_READ : Access::READ;
  const Operand* targets = i.operands + 1;
  if (i.elements == 1 || all_of(targets, targets + i.elements, [](Operand each) { return !each.unread; })) {
    places.note_reads(access);
  } else {
    for (int element = 0; element < i.elements; ++element)
      if (!targets[element].unread) places.note_reads(access, size * element, size);
  }
  const bool whole = i.mode && lanes == ALL_LANES && size == 4;
  if (whole && i.elements == 4) gather_words<4>(w, places, i.operands + 1);
  else if (whole && i.elements == 2) gather_words<2>(w, places, i.operands + 1);
  else
    for (int element = 0; element < i.elements; ++element) {
      const Operand target = i.operands[1 + element];
      if (size == 4 && target.bytes == 4) gather<u32>(places, 4 * element, w.lanes_of<u32>(target));
      else if (size == 8) gather<u64>(places, 8 * element, w.lanes_of<u64>(target));
      else
        FOR_LANES(lane, lanes) {
          const u8* at = places.at[lane] + size * element;
          w.set(target, lane,
                i.type.extend(size == 1   ? *at
                              : size == 2 ? *reinterpret_cast<const u16*>(at)
                                          : *reinterpret_cast<const u32*>(at)));
        }
    }
  if (places.orders(i)) acquire_flags(w);
}

void store(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.bits / 8;
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, size * i.elements, true);
  u8 data[LANES][WIDEST_ACCESS + 8];
  FOR_LANES(lane, lanes)
    for (int element = 0; element < i.elements; ++element) {
      const u64 value = w.get(i.operands[1 + element], lane);
      memcpy(data[lane] + size * element, &value, 8);
    }
  if (i.has(STRONG)) __atomic_thread_fence(__ATOMIC_SEQ_CST), w.end_step();
  places.store(w.accessor(i.has(STRONG) ? Access::STRONG_WRITE : Access::WRITE), data[0], sizeof data[0]);
  if (places.orders(i)) release_flags(w);
  else if (i.has(STRONG)) w.end_step();
}

template <bool LOADS>
void bind_access(Binder& b) {
  Instruction& i = *b.instruction;
  const bool wide = b.take("b128");  // such a register is a vector of two halves
  i.space = b.space(), i.elements = wide ? 2 : b.vector();
  const Type type = wide ? B64 : b.type();
  i.type = {type.is_signed() ? Kind::SIGNED : Kind::BITS, u8(type.width())};
  b.expect(type.width() >= 8 && type.width() / 8 * i.elements <= int(WIDEST_ACCESS));
  b.ordering();
  if (i.has(STRONG) || b.choose({"cg", "cv"}) >= 0) i.flags |= POLLS;
  if (b.cache_hints()) b.operand(2);
  i.displacement = b.address(b.operand(LOADS ? 1 : 0));
  for (const Node* node : b.elements(b.operand(LOADS ? 0 : 1), i.elements))
    if (LOADS) b.write(*node, type, true);
    else b.read(*node, type, true);
  i.mode = all_of(b.function->operands.end() - i.elements, b.function->operands.end(),
                  [](Operand each) { return each.bytes == 4; });
  use(b, LOADS ? load : store);
}

void bind_hint(Binder& b) {
  b.space(), b.cache_hints();
  b.ignore({"L1", "L2", "tensormap"});
  for (size_t index = 0; index < b.operand_count(); ++index) b.operand(index);
  use(b, do_nothing);
}

// A policy only steers the cache, so any value will do.
void bind_policy(Binder& b) {
  b.ignore({"fractional", "range", "cvt", "L2::evict_unchanged", "b64"});
  bind_hint(b);
  b.write(size_t(0), B64), use(b, SCALAR(0));
}

}  // namespace

const Opcode LOAD_OPCODES[] = {
    {"ld", bind_access<true>}, {"ldu", bind_access<true>},    {"st", bind_access<false>},
    {"prefetch", bind_hint},   {"prefetchu", bind_hint},      {"applypriority", bind_hint},
    {"discard", bind_hint},    {"createpolicy", bind_policy}, {},
};
