// atom and red, and the fences that order memory.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"
#include "numbers.hpp"

namespace {

enum Operation : u8 { ADD, MIN, MAX, AND, OR, XOR, INCREMENT, DECREMENT, EXCHANGE, COMPARE_AND_SWAP };

u64 combine_floats(const Instruction& i, u64 old, u64 b) {
  const Type type = i.type;
  // Sums of f32 in global memory flush subnormals.
  const bool flushes = type.kind == Kind::F32 && i.space != Space::SHARED && i.space != Space::CLUSTER;
  const auto tidy = [&](u64 bits) { return flushes ? flushed(bits, type.kind) : bits; };
  u64 result = 0;
  for (int shift = 0; shift < type.width(); shift += type.bits) {
    const double x = widen(tidy(type.extend(old >> shift)), type.kind),
                 y = widen(tidy(type.extend(b >> shift)), type.kind);
    const double sum = type.kind == Kind::F64 ? x + y : sum_to_odd(x, y, Rounding::NEAREST);
    result |= tidy(narrow(i.mode == ADD   ? sum
                          : i.mode == MIN ? __builtin_fmin(x, y)
                                          : __builtin_fmax(x, y),
                          type.kind))
              << shift;
  }
  return result;
}

u64 combine(const Instruction& i, u64 old, u64 b, u64 c) {
  if (i.type.is_float()) return combine_floats(i, old, b);
  old = i.type.extend(old), b = i.type.extend(b);
  const bool less = i.type.is_signed() ? i64(old) < i64(b) : old < b;
  switch (i.mode) {
    case ADD:
      return old + b;
    case MIN:
      return less ? old : b;
    case MAX:
      return less ? b : old;
    case AND:
      return old & b;
    case OR:
      return old | b;
    case XOR:
      return old ^ b;
    case INCREMENT:
      return less ? old + 1 : 0;
    case DECREMENT:
      return !old || old > b ? b : old - 1;
    case EXCHANGE:
      return b;
    default:
      return old == b ? c : old;
  }
}

template <class T>
u64 update(Warp& w, const Instruction& i, T* at, u64 b, u64 c) {
  T old = __atomic_load_n(at, __ATOMIC_SEQ_CST), made;
  do made = combine(i, old, b, c);
  while (made != old &&
         !__atomic_compare_exchange_n(at, &old, made, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
  w.block->cluster->changes += made != old;
  return old;
}

// The operands are the address, the value that compare-and-swap stores, then a result and a source for each
// element.
void atomic(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.width() / 8;
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, size * i.elements, true);
  // Locks are built of these two, and work on a GPU even where their author left out the fences.
  const bool orders = i.has(ORDERS) || i.mode >= EXCHANGE || w.has_fenced;
  if (orders) acquire_flags(w);
  w.end_step();
  // A loop of compare-and-swap starts from a plain read, and does not mind if that is stale.
  const bool swaps = i.mode == COMPARE_AND_SWAP;
  Accessor by = w.accessor(swaps ? Access::STRONG_READ : Access::STRONG_WRITE);
  FOR_LANES(lane, lanes) {
    by.stamp.lane = lane;
    if (const Place place = places[lane]; place.block && swaps)
      place.block->shadow.glance(by, place.offset(), places.bytes);
    else if (place.block) place.block->shadow.write(by, place.offset(), places.bytes, nullptr);
    else if (w.counts) w.counts[0] += places.bytes;
    for (int element = 0; element < i.elements; ++element) {
      const Operand* own = i.operands + 2 + 2 * element;
      w.set(own[0], lane,
            update_atomically(w, i, places.at[lane] + size * element, w.get(own[1], lane),
                              w.get(i.operands[1], lane)));
    }
  }
  if (i.has(HAS_RESULT) && !i.operands[2].unread) places.poll();
  if (orders) release_flags(w);
  w.end_step();
}

template <bool RETURNS>
void bind_atomic(Binder& b) {
  if (RETURNS && b.take("b128")) return bind_wide_atomic(b);
  Instruction& i = *b.instruction;
  i.space = b.space(), i.elements = b.vector(), i.type = b.type();
  b.expect(i.type.width() >= 16 && i.type.width() * i.elements <= 128);
  b.ordering(), bind_atomic_operation(b);
  b.expect(!i.type.is_float() || i.mode <= MAX);
  if (b.cache_hints()) b.operand(b.operand_count() - 1);
  i.displacement = b.address(b.operand(RETURNS));
  if (i.mode == COMPARE_AND_SWAP) b.read(RETURNS + 2, i.type);
  else b.read_constant(0);
  const auto sources = b.elements(b.operand(RETURNS + 1), i.elements);
  for (int element = 0; element < i.elements; ++element) {
    if (RETURNS) b.write(*b.elements(b.operand(0), i.elements)[element], i.type);
    else b.write_nowhere(i.type);
    b.read(*sources[element], i.type);
  }
  if (RETURNS) i.flags |= HAS_RESULT;
  use(b, atomic);
}

void fence(Warp& w, const Instruction&, u32) { w.has_fenced = true, acquire_flags(w); }

// It covers every write that the thread knows of, its own or not.
void fence_async_proxy(Warp& w, const Instruction&, u32) {
  for (const Warp* other : w.block->cluster->warps)
    w.knowledge.learn(other->agent + FENCED, w.knowledge.of(other->agent));
  w.end_step();
}

void bind_fence(Binder& b) {
  b.ordering();
  b.ignore({"gl", "mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  if (!b.take("proxy")) return use(b, fence);
  const int proxy = b.require({"async", "async::generic", "alias", "tensormap::generic"});
  if (proxy == 3 && b.operand_count()) b.operand(0), b.operand(1);
  use(b, b.space() != Space::GLOBAL && proxy < 2 ? fence_async_proxy : fence);
}

}  // namespace

u64 update_atomically(Warp& w, const Instruction& i, u8* at, u64 b, u64 c) {
  return i.type.width() == 16   ? update(w, i, reinterpret_cast<u16*>(at), b, c)
         : i.type.width() == 32 ? update(w, i, reinterpret_cast<u32*>(at), b, c)
                                : update(w, i, reinterpret_cast<u64*>(at), b, c);
}

void bind_atomic_operation(Binder& b) {
  b.instruction->mode = b.require({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"});
  b.ignore({"noftz"});
}

const Opcode ATOMIC_OPCODES[] = {
    {"atom", bind_atomic<true>},
    {"red", bind_atomic<false>},
    {"fence", bind_fence},
    {"membar", bind_fence},
    {},
};
