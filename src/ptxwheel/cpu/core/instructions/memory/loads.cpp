// ld and st, and the hints to caches, which have nothing to do here.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

#ifdef __AVX512BW__
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

// The host's own gathers are slower than one load at a time, so the compiler must not see through this.
inline const u8* opaque(const u8* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class Stored>
void gather(const Places& places, Stored* target) {
  if (places.lanes != ALL_LANES)
    FOR_LANES(lane, places.lanes) target[lane] = *reinterpret_cast<const Stored*>(places.at[lane]);
  else if (places.shape == Spread::UNIFORM)
    fill_n(target, LANES, *reinterpret_cast<const Stored*>(places.at[0]));
  else if (places.shape == Spread::CONTIGUOUS) memcpy(target, places.at[0], LANES * sizeof(Stored));
  else
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; ++lane)
      target[lane] = *reinterpret_cast<const Stored*>(opaque(places.at[lane]));
}

// A vector of 32-bit elements: copying first lets the host sort the elements in vector code.
template <int COUNT>
bool gather_words(Warp& w, const Places& places, const Operand* targets) {
  alignas(64) u32 words[LANES][COUNT], sorted[COUNT][LANES];
#pragma GCC unroll 8
  for (int lane = 0; lane < LANES; ++lane) memcpy(words[lane], opaque(places.at[lane]), sizeof words[0]);
  for (int lane = 0; lane < LANES; ++lane)
#pragma GCC unroll 4
    for (int element = 0; element < COUNT; ++element) sorted[element][lane] = words[lane][element];
  for (int element = 0; element < COUNT; ++element) put(w, targets[element], sorted[element], ALL_LANES);
  return has_poison<sizeof sorted>(sorted);
}

// Returns whether the values could be undefined. Each lane's bytes are read at once, as a flag's must be.
bool gather_elements(Warp& w, const Instruction& i, const Places& places) {
  const u32 size = i.type.bits / 8;
  const Operand* targets = i.operands + 1;
  const bool whole = i.mode && places.lanes == ALL_LANES && size == 4;
  if (whole && i.elements == 4) return gather_words<4>(w, places, targets);
  if (whole && i.elements == 2) return gather_words<2>(w, places, targets);
  if (i.elements == 1 && size == targets->bytes) {
    if (size == 4)
      return gather(places, w.lanes_of<u32>(*targets)), has_poison<4 * LANES>(w.lanes_of<u8>(*targets));
    return gather(places, w.lanes_of<u64>(*targets)), has_poison<8 * LANES>(w.lanes_of<u8>(*targets));
  }
  if (i.elements == 1 && size == 2 && i.mode && !i.type.is_signed()) {
    u32* const target = w.lanes_of<u32>(*targets);
    FOR_LANES(lane, places.lanes) target[lane] = *reinterpret_cast<const u16*>(places.at[lane]);
    return has_poison<4 * LANES>(target);
  }
  FOR_LANES(lane, places.lanes) {
    u8 bytes[Places::WIDEST + 8];
    if (places.bytes == 1) *bytes = *places.at[lane];
    else copy_whole(bytes, places.at[lane], places.bytes);
    for (int element = 0; element < i.elements; ++element)
      w.set(targets[element], lane, i.type.extend(*reinterpret_cast<const u64*>(bytes + size * element)));
  }
  return true;
}

void mark_elements(Warp& w, const Instruction& i, const Places& places) {
  u8 origins[LANES * Places::WIDEST];
  if (!places.read_origins(origins)) return;
  const u32 size = i.type.bits / 8;
  for (int element = 0; element < i.elements; ++element) {
    LaneBits bits;
    Mark mark{};
    FOR_LANES(lane, places.lanes)
      bits[lane] =
          i.type.extend(bits_from_origins(i, origins + lane * places.bytes + size * element, size, mark));
    if (!i.operands[1 + element].unread)
      w.frame->undefined.set(i.operands[1 + element], places.lanes, bits, mark);
  }
}

// The operands are the address, then the elements. `mode` says that all of those are 32-bit registers.
void load(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.bits / 8;
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, size * i.elements, false);
  if (i.has(STRONG)) w.end_step();
  if (i.has(POLLS)) places.poll();
  // A compiler widens a load over elements that it then ignores, and those race with nothing.
  const bool may_be_stale = i.has(STRONG) || i.has(SEEDS_ATOMIC) || (i.has(POLLS) && places.global);
  const Access access = may_be_stale ? Access::STRONG_READ : Access::READ;
  const Operand* targets = i.operands + 1;
  if (i.elements == 1 || all_of(targets, targets + i.elements, [](Operand each) { return !each.unread; })) {
    places.note_reads(access);
  } else {
    for (int element = 0; element < i.elements; ++element)
      if (!targets[element].unread) places.note_reads(access, size * element, size);
  }
  if ((gather_elements(w, i, places) && !places.global) || places.hides_poison()) mark_elements(w, i, places);
  if (places.orders(i) || (i.has(STRONG) && places.global)) acquire_flags(w);
  if (i.has(POLLS) && places.global) places.take_time(false), places.take_time(true);
}

void find_distinct(Spread& spread) {
  u32 count = 0;
  for (const i32 distance : spread.distances) {
    if (!all_of(spread.distinct, spread.distinct + count, [&](i32 other) { return other != distance; }))
      continue;
    if (count == count_of(spread.distinct)) return;
    spread.distinct[count++] = distance;
  }
  spread.distinct_count = count;
}

// Each of a few addresses goes to all the lanes that have it, which keeps the words in the host's registers.
template <int COUNT>
bool broadcast_words(const Warp& w, const Operand* targets, const u8* first, const Spread& spread) {
  using Words = u32 __attribute__((vector_size(VECTOR_BYTES)));
  using Halves = u16 __attribute__((vector_size(VECTOR_BYTES)));
  constexpr int PARTS = 4 * LANES / VECTOR_BYTES;
  Words distances[PARTS];
  memcpy(distances, spread.distances, sizeof distances);
  Words words[COUNT][PARTS] = {};
  for (u32 index = 0; index < spread.distinct_count; ++index) {
    const u32* own = reinterpret_cast<const u32*>(first + spread.distinct[index]);
#pragma GCC unroll 32
    for (int both = 0; both < COUNT * PARTS; ++both) {
      Words& part = words[both % COUNT][both / COUNT];
      part = distances[both / COUNT] == u32(spread.distinct[index]) ? Words{} + own[both % COUNT] : part;
    }
  }
  Halves largest = {};
#pragma GCC unroll 32
  for (int both = 0; both < COUNT * PARTS; ++both) {
    const Words part = w.lanes_of<Words>(targets[both / PARTS])[both % PARTS] =
        words[both / PARTS][both % PARTS];
    largest = Halves(part) > largest ? Halves(part) : largest;
  }
  return has_poison<sizeof largest>(&largest);
}

// A weak load of words by a whole warp. Most repeat an earlier one at another offset, and read what nothing
// is writing, which leaves little to check.
template <int COUNT>
void load_words(Warp& w, const Instruction& i, u32 lanes) {
  const Operand base = i.operands[0];
  RecentAccess& recent = w.recent_access(base, 0, lanes);
  Spread& spread = recent.spread;
  const Place& start = recent.range.start;
  if (lanes != ALL_LANES || spread.lanes != ALL_LANES || spread.bytes != 4 * COUNT || w.counts ||
      i.has(SEEDS_ATOMIC) ||
      !recent.serves(RecentAccess::key_of(w.frame->function, i.objects[0], i.space, false)) ||
      start.is_contested || (start.block ? start.block->shadow.has_single_bytes() : start.origins != nullptr))
    return load(w, i, lanes);
  const auto address_if_same = [&](const auto* given) -> u64 {
    decltype(+*given) differences = spread.shape == Spread::MISALIGNED;
    for (int lane = 0; lane < LANES; ++lane) differences |= given[lane] - given[0] ^ spread.distances[lane];
    return differences ? 1 : decltype(differences)(given[0] + i.displacement);
  };
  const u64 address = base.bytes == 4 ? address_if_same(w.lanes_of<u32>(base))
                                      : address_if_same(w.lanes_of<u64>(base)),
            offset = address - recent.range.begin;
  if (address % (4 * COUNT) || !recent.holds(address) ||
      (spread.distinct_count - 1 >= 32 / COUNT && (COUNT > 1 || spread.shape != Spread::CONTIGUOUS))) {
    if (address != 1 && ++spread.repeats == 4) find_distinct(spread);
    return load(w, i, lanes);
  }
  if (start.block && !start.block->shadow.defer_reads(w.accessor(Access::READ), offset, spread, 4 * COUNT))
    return load(w, i, lanes);

  const u8* const first = start.at + offset;
  bool is_suspect;
  if (spread.shape == Spread::CONTIGUOUS && COUNT == 1) {
    memcpy(w.lanes_of<u8>(i.operands[1]), first, 4 * LANES), prefetch_next(first, 4 * LANES);
    is_suspect = start.block && has_poison<4 * LANES>(first);
  } else {
    is_suspect = broadcast_words<COUNT>(w, i.operands + 1, first, spread) && start.block;
  }
  if (is_suspect) mark_elements(w, i, Places(w, i.space, base, i.displacement, lanes, 4 * COUNT, false));
}

template <int COUNT>
void pack_words(const Warp& w, const Operand* sources, u32* __restrict words) {
  const u32* elements[COUNT];
  for (int element = 0; element < COUNT; ++element) elements[element] = w.lanes_of<u32>(sources[element]);
  for (int lane = 0; lane < LANES; ++lane)
#pragma GCC unroll 4
    for (int element = 0; element < COUNT; ++element) words[lane * COUNT + element] = elements[element][lane];
}

void store(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.bits / 8;
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, size * i.elements, true);
  const Operand* sources = i.operands + 1;
  alignas(64) u8 data[LANES * Places::WIDEST + 8], origins[LANES * Places::WIDEST];
  if (i.mode && size == 4 && i.elements <= 4) {
    (i.elements == 1   ? pack_words<1>
     : i.elements == 2 ? pack_words<2>
                       : pack_words<4>)(w, sources, reinterpret_cast<u32*>(data));
  } else {
    FOR_LANES(lane, lanes)
      for (int element = 0; element < i.elements; ++element)
        *reinterpret_cast<u64*>(data + lane * places.bytes + size * element) = w.get(sources[element], lane);
  }

  Mark mark{};
  const UndefinedBits& undefined = w.frame->undefined;
  for (int element = 0; element < i.elements && i.touches & undefined.filter; ++element)
    FOR_LANES(lane, undefined.lanes_in(sources[element]) & lanes) {
      if (!mark) memset(origins, DEFINED, LANES * places.bytes);
      const Mark own = undefined.mark_of(sources[element]);
      const u32 first = lane * places.bytes + size * element;
      mark.join(own);
      origins_from_bits(undefined.bits(sources[element], lane), own, has_lane(places.global, lane), size,
                        origins + first, data + first);
    }

  if (i.has(ORDERS) && places.global) release_to_grid(w);
  if (i.has(STRONG)) __atomic_thread_fence(__ATOMIC_SEQ_CST), w.end_step();
  places.store(w.accessor(i.has(STRONG) ? Access::STRONG_WRITE : Access::WRITE), data,
               mark ? origins : nullptr, mark);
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
  b.expect(type.width() >= 8 && type.width() / 8 * i.elements <= int(Places::WIDEST));
  b.ordering();
  if (i.has(STRONG) || b.choose({"cg", "cv"}) >= 0) i.flags |= POLLS;
  if (b.cache_hints()) b.operand(2);
  i.displacement = b.address(b.operand(LOADS ? 1 : 0));
  for (const Node* node : b.elements(b.operand(LOADS ? 0 : 1), i.elements))
    if (LOADS) b.write(*node, type, true);
    else b.carry(*node, type, true);
  i.mode = all_of(b.function->operands.end() - i.elements, b.function->operands.end(),
                  [](Operand each) { return each.bytes == 4; });
  use(b, LOADS ? load : store);
  const Operand *const targets = b.function->operands.end() - i.elements, base = targets[-1];
  const auto is_plain = [&](Operand each) {
    return !each.unread && (each.offset != base.offset || each.bank != base.bank);
  };
  if (LOADS && !i.flags && i.mode && type.width() == 32 && i.elements <= 4 &&
      all_of(targets, targets + i.elements, is_plain))
    use(b, i.elements == 1 ? load_words<1> : i.elements == 2 ? load_words<2> : load_words<4>);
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
