// mbarriers. Their state is kept beside shared memory, where only a mark shows that they are still whole.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

constexpr u64 MARK = 0xFFFFBA55FFFFBA55;
constexpr u32 LARGEST_COUNT = (1 << 20) - 1;

enum ArrivalMode : u8 { EXPECTS = 1, DROPS = 2 };

Mbarrier* existing(const Place& place) {
  for (const auto& each : place.block->mbarriers)
    if (each->offset == place.offset()) return each.get();
  return nullptr;
}

Place locate_mbarrier(Warp& w, int lane, Space space, u64 address) {
  const Place place = locate(w, lane, space, address, 8, 8, true);
  if (!place.block) w.fault("barrier", lane, "an mbarrier must be in shared memory");
  return place;
}

Mbarrier& operand_mbarrier(Warp& w, const Instruction& i, int lane) {
  return find_mbarrier(w, lane, i.space, w.get(i.operands[0], lane) + i.displacement);
}

void advance_if_complete(Warp& w, Mbarrier& barrier) {
  Cluster& cluster = *w.block->cluster;
  ++cluster.changes;
  if (barrier.pending || barrier.bytes_due) return;
  if (barrier.agent) barrier.gathering.learn(barrier.agent, barrier.step++);
  barrier.released = barrier.gathering;
  ++barrier.phase, barrier.pending = barrier.expected;
  for (Warp* warp : cluster.warps) warp->wake(Wait::PHASE);
}

void initialise(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    const Place place = locate_mbarrier(w, lane, i.space, w.get(i.operands[0], lane) + i.displacement);
    const u32 count = w.get(i.operands[1], lane);
    if (!count || count > LARGEST_COUNT)
      w.fault("barrier", lane, formatted("an mbarrier cannot expect %u arrivals", count));
    Accessor by = w.accessor(Access::WRITE);
    by.stamp.lane = lane;
    place.block->shadow.write(by, place.offset(), 8, reinterpret_cast<const u8*>(&MARK));
    memcpy(place.at, &MARK, 8);
    Mbarrier* barrier = existing(place);
    if (!barrier) {
      barrier = place.block->mbarriers.push_back(Owned<Mbarrier>::make()).get();
      barrier->offset = place.offset();
    }
    barrier->expected = barrier->pending = count, barrier->phase = barrier->bytes_due = 0;
    barrier->gathering.clear(), barrier->released.clear();
  }
  ++w.block->cluster->changes;
}

void invalidate(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes)
    memset(locate_mbarrier(w, lane, i.space, w.get(i.operands[0], lane) + i.displacement).at, 0xFF, 8);
}

// The operands are the address, a count of arrivals or of bytes, and the state.
void arrival(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes) {
    Mbarrier& barrier = operand_mbarrier(w, i, lane);
    u32 count = w.get(i.operands[1], lane);
    w.set(i.operands[2], lane, u64(barrier.pending) << 32 | barrier.phase);
    if (i.mode & EXPECTS) barrier.bytes_due += count, count = 1;
    if (i.mode & DROPS) barrier.expected -= count;
    arrive(w, lane, barrier, count);
  }
}

template <int SIGN>
void change_bytes(Warp& w, const Instruction& i, u32 lanes) {
  FOR_LANES(lane, lanes)
    complete_bytes(w, operand_mbarrier(w, i, lane), SIGN * i64(w.get(i.operands[1], lane)));
}

// The operands are the address, a parity or a state, and the result.
template <bool SUSPENDS>
void test_phase(Warp& w, const Instruction& i, u32 lanes) {
  u32 complete = 0;
  const Mbarrier* barrier = nullptr;
  u64 address = 0;
  FOR_LANES(lane, lanes) {
    const bool is_new = !barrier || address != w.get(i.operands[0], lane);
    if (is_new) barrier = &operand_mbarrier(w, i, lane), address = w.get(i.operands[0], lane);
    const u32 given = w.get(i.operands[1], lane);
    if (i.has(PARITY) ? !((barrier->phase ^ given) & 1) : barrier->phase == given) continue;
    if (is_new || !complete) w.knowledge.learn(barrier->released);
    complete |= 1u << lane;
  }
  const u32 suspended = SUSPENDS && !w.timed_out ? lanes & ~complete : 0;
  w.set_mask(i.operands[2], complete, lanes & ~suspended);
  if (suspended) w.divert({&i, w.frame, suspended, Wait::PHASE});
  if (!SUSPENDS) w.poll(address, barrier->phase, false);
  w.timed_out = false;
}

void take_address(Binder& b, size_t index) {
  b.ordering(), b.require({"b64"});
  b.instruction->space = b.space();
  b.instruction->displacement = b.address(b.operand(index));
}

template <u8 MODE>
void bind_arrival(Binder& b) {
  take_address(b, 1), b.ignore({"noComplete"});
  b.instruction->mode = MODE | (b.take("expect_tx") ? EXPECTS : 0);
  if (b.operand_count() > 2) b.read(2, B32);
  else b.read_constant(1);
  b.write(size_t(0), B64), use(b, arrival);
}

template <bool SUSPENDS>
void bind_test(Binder& b) {
  take_address(b, 1);
  b.read(2, b.flag("parity", PARITY) ? B32 : B64), b.write(size_t(0), PRED);
  if (SUSPENDS && b.operand_count() > 3) b.operand(3);  // how long to suspend
  use(b, test_phase<SUSPENDS>);
}

void bind_with_count(Binder& b, Handler handler) { take_address(b, 0), b.read(1, B32), use(b, handler); }

}  // namespace

Mbarrier& find_mbarrier(Warp& w, int lane, Space space, u64 address) {
  const Place place = locate_mbarrier(w, lane, space, address);
  Mbarrier* barrier = existing(place);
  if (!barrier || memcmp(place.at, &MARK, 8))
    w.fault(
        "barrier", lane,
        formatted(
            barrier
                ? "the mbarrier at byte %u of shared memory has been overwritten or invalidated"
                : "no mbarrier has been initialised at byte %u of shared memory, or no barrier follows that",
            place.offset()));
  w.end_step();
  Accessor by = w.accessor(Access::STRONG_READ);
  by.stamp.lane = lane;
  place.block->shadow.glance(by, place.offset(), 8);
  return *barrier;
}

void arrive(Warp& w, int lane, Mbarrier& barrier, u32 count) {
  if (count > barrier.pending)
    w.fault("barrier", lane,
            formatted("the mbarrier at byte %u of shared memory has more arrivals than it expects",
                      barrier.offset));
  barrier.pending -= count;
  w.publish(barrier.gathering);
  advance_if_complete(w, barrier);
}

Accessor begin_copy(Warp& w, int lane, Mbarrier& barrier) {
  if (!barrier.agent) barrier.agent = w.block->cluster->agents++, barrier.step = 1;
  if (barrier.agent > 0xFFFF) w.fault("unsupported", lane, "so many mbarriers in a cluster");
  barrier.last_copy = w.current, barrier.last_copier = &w, barrier.last_copy_step = barrier.step;
  Accessor by = w.async_accessor(Access::ASYNC_WRITE, barrier.agent, barrier.step);
  by.stamp.lane = lane;
  return by;
}

void complete_bytes(Warp& w, Mbarrier& barrier, i64 bytes) {
  barrier.bytes_due -= bytes;
  w.publish(barrier.gathering);
  advance_if_complete(w, barrier);
}

void check_mbarriers_idle(const Block& block) {
  for (const auto& barrier : block.mbarriers)
    if (barrier->last_copy_step > block.exits.of(barrier->agent)) {
      barrier->last_copier->current = barrier->last_copy;
      barrier->last_copier->fault(
          "async", 0, "the block ends with this copy in flight, as nobody has waited for its mbarrier");
    }
}

const Opcode MBARRIER_OPCODES[] = {
    {"mbarrier.init", [](Binder& b) { bind_with_count(b, initialise); }},
    {"mbarrier.inval", [](Binder& b) { take_address(b, 0), use(b, invalidate); }},
    {"mbarrier.expect_tx", [](Binder& b) { bind_with_count(b, change_bytes<-1>); }},
    {"mbarrier.complete_tx", [](Binder& b) { bind_with_count(b, change_bytes<1>); }},
    {"mbarrier.arrive", bind_arrival<0>},
    {"mbarrier.arrive_drop", bind_arrival<DROPS>},
    {"mbarrier.test_wait", bind_test<false>},
    {"mbarrier.try_wait", bind_test<true>},
    {"mbarrier.pending_count.b64", [](Binder& b) { b.operands(B32, {B64}), use(b, SCALAR(v.a >> 32)); }},
    {},
};
