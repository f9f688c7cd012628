// cp.async, and bulk copies of plain bytes.
//
// A copy moves its data at once, but stamps it with a step that only a wait makes known. So touching it too
// early is a fault, and not just sometimes a wrong result.
#include "instructions/lanewise.hpp"
#include "machine/memory.hpp"

namespace {

// Bulk copies have two or three addresses.
struct Displacements : Details {
  i64 source = 0, mbarrier = 0;
};

// The operands are the destination, the source, and how many bytes to read or whether to read none.
void copy_small(Warp& w, const Instruction& i, u32 lanes) {
  const u32 size = i.elements;
  const Places targets(w, Space::SHARED, i.operands[0], i.displacement, lanes, size, true);
  const i64 displacement = i.as<Displacements>().source;
  alignas(64) u8 data[LANES * 16], origins[LANES * 16];
  const auto wanted = [&](int lane) -> u64 {
    const u64 third = w.get(i.operands[2], lane);
    return i.operands[2].bytes ? third : third ? 0 : size;
  };
  u32 whole = i.operands[2].bytes ? 0 : ~w.mask(i.operands[2]);
  if (i.operands[2].bytes)
    for (u32 lane = 0; lane < LANES; ++lane)
      whole |= u32(w.lanes_of<u32>(i.operands[2])[lane] == size) << lane;
  const UndefinedBits& undefined = w.frame->undefined;
  FOR_LANES(lane, undefined.lanes_in(i.operands[1]) & lanes)
    if (wanted(lane))
      report_undefined(w, lane, "its address is an undefined value", undefined.mark_of(i.operands[1]));
  bool is_undefined = false;
  if (whole &= lanes) {
    const Places sources(w, Space::GLOBAL, i.operands[1], displacement, whole, size, false, 1);
    sources.note_reads(Access::READ);
    FOR_LANES(lane, whole) copy_whole(data + lane * size, sources.at[lane], size);
    is_undefined = sources.read_origins(origins);
  }
  FOR_LANES(lane, lanes & ~whole) {
    const u64 bytes = wanted(lane);
    if (bytes > size)
      w.fault("bounds", lane,
              formatted("it asks for %llu bytes of a copy of %u", (unsigned long long)bytes, size));
    memset(data + lane * size, 0, size);
    if (!bytes) continue;
    const Place source = locate(w, lane, Space::GLOBAL, w.get(i.operands[1], lane) + displacement, bytes,
                                size, false, i.objects[1]);
    Accessor by = w.accessor(Access::READ);
    by.stamp.lane = lane;
    source.note_read(by, bytes), memcpy(data + lane * size, source.at, bytes);
    if (!source.undefined(bytes)) continue;
    if (!exchange(is_undefined, true)) memset(origins, DEFINED, sizeof origins);
    memcpy(origins + lane * size, source.origins, bytes);
  }
  targets.store(w.async_accessor(Access::ASYNC_WRITE, w.agent + SMALL_COPIES, w.small_copies.issue(i)), data,
                is_undefined ? origins : nullptr);
}

void bind_small_copy(Binder& b) {
  Instruction& i = *b.instruction;
  b.expect((i.space = b.space()) == Space::SHARED && b.space() == Space::GLOBAL);
  const bool has_policy = b.cache_hints();
  if (has_policy) b.operand(b.operand_count() - 1);
  i.displacement = b.address(b.operand(0));
  b.details<Displacements>().source = b.address(b.operand(1));
  b.function->operands.back().role = Role::DATA;  // a copy of no bytes does not use it
  i.elements = b.immediate(2, 4, 16);
  b.expect(i.elements == 4 || i.elements % 8 == 0);
  if (b.operand_count() - has_policy < 4) b.read_constant(i.elements);
  else b.read(3, b.is_predicate(b.operand(3)) ? PRED : B32);
  use(b, copy_small);
}

template <Groups Warp::* GROUPS>
void commit(Warp& w, const Instruction&, u32) {
  (w.*GROUPS).commit();
}

template <Groups Warp::* GROUPS, Agent AGENT>
void wait(Warp& w, const Instruction& i, u32) {
  if (i.mode) (w.*GROUPS).commit();
  w.knowledge.learn(w.agent + AGENT, (w.*GROUPS).wait(i.displacement));
}

void bind_wait(Binder& b, Handler handler) {
  b.instruction->displacement = b.immediate(0, 0, 1 << 16), use(b, handler);
}

// The mbarrier's phase will vouch for the copies so far. With .noinc, this is also one of its arrivals.
void arrive_after_copies(Warp& w, const Instruction& i, u32 lanes) {
  const u32 step = w.small_copies.open++;
  FOR_LANES(lane, lanes) {
    Mbarrier& barrier = find_mbarrier(w, lane, i.space, w.get(i.operands[0], lane) + i.displacement);
    barrier.gathering.learn(w.agent + SMALL_COPIES, step);
    if (i.mode) arrive(w, lane, barrier, 1);
  }
}

// The operands are the destination, the source, the size, and for a copy into shared memory its mbarrier and
// its blocks.
void copy_bulk(Warp& w, const Instruction& i, u32 lanes) {
  const Displacements& more = i.as<Displacements>();
  const Space from = Space(i.elements);
  FOR_LANES(lane, lanes) {
    const u64 address = w.get(i.operands[0], lane) + i.displacement, size = w.get(i.operands[2], lane);
    if (size % 16)
      w.fault("alignment", lane,
              formatted("a bulk copy of %llu bytes is misaligned: it takes multiples of 16",
                        (unsigned long long)size));
    if (!size) continue;
    const Place source =
        locate(w, lane, from, w.get(i.operands[1], lane) + more.source, size, 16, false, i.objects[1]);
    if (i.space == Space::GLOBAL) {
      copy_to_global(begin_bulk_store(w, lane), i,
                     locate(w, lane, Space::GLOBAL, address, size, 16, true, i.objects[0]), source, size);
      continue;
    }
    FOR_LANES(rank, i.has(MULTICAST) ? u16(w.get(i.operands[4], lane)) : 1) {
      const auto there = [&](u64 own) { return i.has(MULTICAST) ? in_block(own, rank) : own; };
      const Place target = locate(w, lane, i.space, there(address), size, 16, true, i.objects[0]);
      Mbarrier& barrier = find_mbarrier(w, lane, i.space, there(w.get(i.operands[3], lane) + more.mbarrier));
      Accessor by = begin_copy(w, lane, barrier);
      target.write(by, size, source.at, source.undefined(size));
      by.stamp.access = Access::ASYNC_READ;
      if (source.block) source.block->shadow.glance(by, source.offset(), size);
      else source.note_read(by, size);
      complete_bytes(w, barrier, size);
    }
  }
}

template <bool REDUCES>
void bind_bulk_copy(Binder& b) {
  Instruction& i = *b.instruction;
  i.space = b.space();
  const Space from = b.space();
  const bool loads = i.space == Space::SHARED || i.space == Space::CLUSTER;
  b.expect((loads && from == Space::GLOBAL) ||
           (from == Space::SHARED && (loads || i.space == Space::GLOBAL)));
  b.require({loads ? "mbarrier::complete_tx::bytes" : "bulk_group"});
  i.elements = u8(from);
  if (REDUCES)
    i.type = b.type(), i.flags |= STRONG, bind_atomic_operation(b), b.expect(!loads && i.type.width() >= 16);
  Displacements& more = b.details<Displacements>();
  i.displacement = b.address(b.operand(0)), more.source = b.address(b.operand(1));
  b.read(2, B32);
  if (loads) more.mbarrier = b.address(b.operand(3));
  if (loads && b.flag("multicast::cluster", MULTICAST)) b.read(4, B16);
  if (b.cache_hints()) b.operand(b.operand_count() - 1);
  use(b, copy_bulk);
}

void bind_prefetch(Binder& b) {
  b.ignore({"tensor", "1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "L2::cache_hint"});
  for (size_t index = 0; index < b.operand_count(); ++index) b.operand(index);
  use(b, do_nothing);
}

}  // namespace

Accessor begin_bulk_store(Warp& w, int lane) {
  Accessor by = w.async_accessor(Access::ASYNC_READ, w.agent + BULK_STORES, w.bulk_stores.issue(*w.current),
                                 BULK_SLOTS + w.index % 4);
  by.stamp.lane = lane;
  ++w.block->cluster->changes;
  return by;
}

void copy_to_global(Accessor by, const Instruction& i, Place target, Place source, u64 bytes) {
  source.note_read(by, bytes);
  by.stamp.access = Access::ASYNC_WRITE;
  if (i.has(STRONG)) reduce_into(by, i, target, source, bytes);
  else target.write(by, bytes, source.at, source.undefined(bytes));
}

const Opcode COPY_OPCODES[] = {
    {"cp.async", bind_small_copy},
    {"cp.async.commit_group", [](Binder& b) { use(b, commit<&Warp::small_copies>); }},
    {"cp.async.wait_group", [](Binder& b) { bind_wait(b, wait<&Warp::small_copies, SMALL_COPIES>); }},
    {"cp.async.wait_all",
     [](Binder& b) { b.instruction->mode = 1, use(b, wait<&Warp::small_copies, SMALL_COPIES>); }},
    {"cp.async.mbarrier.arrive",
     [](Binder& b) {
       b.instruction->mode = b.take("noinc"), b.instruction->space = b.space(), b.require({"b64"});
       b.instruction->displacement = b.address(b.operand(0)), use(b, arrive_after_copies);
     }},
    {"cp.async.bulk", bind_bulk_copy<false>},
    {"cp.reduce.async.bulk", bind_bulk_copy<true>},
    {"cp.async.bulk.prefetch", bind_prefetch},
    {"cp.async.bulk.commit_group", [](Binder& b) { use(b, commit<&Warp::bulk_stores>); }},
    {"cp.async.bulk.wait_group",
     [](Binder& b) { b.ignore({"read"}), bind_wait(b, wait<&Warp::bulk_stores, BULK_STORES>); }},
    {},
};
