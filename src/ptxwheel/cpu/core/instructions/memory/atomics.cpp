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

// The origins that undefined memory has after an update. AND and OR define the bytes in which they force a
// bit, as cooperative groups rely on. In global memory, any other undefined outcome would be a result.
void origins_after(Warp& w, const Instruction& i, int lane, const Place& place, u8* origins, u32 bytes) {
  const u64 operand = w.get(i.operands[3], lane), forced = i.mode == OR    ? operand
                                                           : i.mode == AND ? ~operand
                                                                           : 0;
  u8 origin = DEFINED;
  for (u32 byte = 0; byte < bytes; ++byte) origin |= place.origins[byte];
  for (u32 byte = 0; byte < bytes; ++byte) {
    const bool stays =
        i.mode == AND || i.mode == OR ? place.origins[byte] && !u8(forced >> 8 * byte) : i.mode != EXCHANGE;
    origins[byte] = stays ? origin | COMPUTED : DEFINED;
  }
  if (!place.is_global || all_of(origins, origins + bytes, [](u8 each) { return !each; })) return;
  report_undefined(w, lane, "it updates an undefined value", {origin});
  memset(origins, DEFINED, bytes);
}

void update_lanes(Warp& w, const Instruction& i, const Places& places, Accessor by) {
  const u32 size = i.type.width() / 8;
  LaneBits unknown = {};
  Mark mark{};
  FOR_LANES(lane, places.lanes) {
    by.stamp.lane = lane;
    const Place place = places[lane];
    if (place.block && i.mode == COMPARE_AND_SWAP)
      place.block->shadow.glance(by, place.offset(), places.bytes);
    else if (place.block) place.block->shadow.write(by, place.offset(), places.bytes, nullptr);
    u8 origins[Places::WIDEST] = {};
    if (place.undefined(places.bytes))
      unknown[lane] = bits_from_origins(i, place.origins, size, mark),
      origins_after(w, i, lane, place, origins, places.bytes);
    if (place.origins) copy_whole(place.origins, origins, places.bytes);
    for (int element = 0; element < i.elements; ++element) {
      const Operand* own = i.operands + 2 + 2 * element;
      w.set(own[0], lane,
            update_atomically(w, i, place.at + size * element, w.get(own[1], lane),
                              w.get(i.operands[1], lane)));
    }
    for (u32 byte = 0; mark && byte < places.bytes; ++byte)
      if (origins[byte]) place.at[byte] = POISON;
  }
  if (mark && !i.operands[2].unread) w.frame->undefined.set(i.operands[2], places.lanes, unknown, mark);
}

// The operands are the address, the value that compare-and-swap stores, then a result and a source for each
// element.
void atomic(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.type.width() / 8;
  const Places places(w, i.space, i.operands[0], i.displacement, lanes, size * i.elements, true);
  // Locks are built of these two, and work on a GPU even where their author left out the fences.
  const bool releases = i.has(ORDERS) || i.mode >= EXCHANGE, orders = releases || w.has_fenced;
  const bool polls = i.has(HAS_RESULT) && !i.operands[2].unread;
  if (releases && places.global) release_to_grid(w);
  if (orders) acquire_flags(w);
  w.end_step();
  // A loop of compare-and-swap starts from a plain read, and does not mind if that is stale.
  const bool swaps = i.mode == COMPARE_AND_SWAP;
  Accessor by = w.accessor(swaps ? Access::STRONG_READ : Access::STRONG_WRITE);
  if (places.global) w.launch->global.publish(w, true), places.note_global(by.stamp.access, 0, places.bytes);
  if (w.counts && i.has(HAS_RESULT)) w.counts[0] += places.bytes * __builtin_popcount(places.global);
  if (places.global && (polls || w.time_to_leave() > 1)) {
    SpinLock::Holder hold(w.launch->global.atomics_lock);
    if (polls) places.take_time(true);
    places.leave_time(true), update_lanes(w, i, places, by);
    if (polls) places.take_time(false);
  } else {
    update_lanes(w, i, places, by);
  }
  if (polls) places.poll();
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

void fence(Warp& w, const Instruction&, u32) { w.has_fenced = true, acquire_flags(w), release_to_grid(w); }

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

void reduce_into(const Accessor& by, const Instruction& i, Place target, Place source, u64 bytes) {
  Warp& w = *by.warp;
  for (const Place place : {source, target})
    if (const u8* origins = place.undefined(bytes)) {
      while (!*origins) ++origins;
      report_undefined(
          w, by.stamp.lane % LANES,
          place.is_global ? "it updates an undefined value" : "it adds an undefined value to a result",
          {*origins});
    }
  w.launch->global.touch(w, Access::STRONG_WRITE, {target.at, bytes, ANY_LANE, Run::WHOLE_RUN});
  if (target.origins) memset(target.origins, DEFINED, bytes);
  for (u64 offset = 0, value = 0, step = i.type.width() / 8; offset < bytes; offset += step)
    memcpy(&value, source.at + offset, step), update_atomically(w, i, target.at + offset, value, 0);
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
