// The barriers of a block and of a cluster, and what a warp's exit means for them.
#include "instructions/lanewise.hpp"

namespace {

enum BarrierMode : u8 { SYNC, ARRIVE, COUNT_VOTES, ALL_VOTES, ANY_VOTES };

// A warp arrives once all its living lanes have. Only a barrier that is not .aligned lets them come apart.
void gather_lanes(Warp& w, const Instruction& i, u32 lanes) {
  if (i.has(ALIGNED)) {
    if (w.converge(lanes)) i.finish(w, i, lanes);
    return;
  }
  FOR_LANES(lane, lanes) w.members[lane] = ALL_LANES;
  w.meet(lanes);
}

bool is_whole_warp(Warp& w, const Instruction& i, u32 lanes) {
  w.arrivals.push_back({&i, w.frame, lanes, Wait::NONE});
  for (const Path& each : w.arrivals) lanes |= each.lanes;
  return lanes == w.alive;
}

void release_if_complete(Block& block, NamedBarrier& barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : block.living_warps))
    return;
  if (!barrier.expected) barrier.knowledge.learn(block.exits);
  if (barrier.waiting.size() == (barrier.expected ? block.warp_count : block.living_warps))
    block.shadow.settle(barrier.knowledge);
  for (Warp* warp : barrier.waiting) {
    warp->knowledge.learn(barrier.knowledge);
    Frame* const running = warp->frame;
    for (const Path& each : warp->arrivals) {
      const Instruction& i = *each.next;
      const u32 outcome = i.mode == COUNT_VOTES ? barrier.votes
                          : i.mode == ALL_VOTES ? barrier.votes == barrier.voters
                                                : barrier.votes != 0;
      warp->enter(each.frame);
      if (i.mode >= COUNT_VOTES)
        FOR_LANES(lane, each.lanes) warp->set(i.operands[3], lane, outcome);
    }
    warp->enter(running), warp->arrivals.clear(), warp->blocked_at = nullptr;
  }
  barrier.arrived = barrier.voters = barrier.votes = 0;
  barrier.waiting.clear(), barrier.knowledge.clear();
}

void check_nobody_left(const Block& block, const NamedBarrier& barrier) {
  if (!block.cluster->launch->request.strict || !barrier.arrived || barrier.expected ||
      block.living_warps == block.warp_count)
    return;
  barrier.last_warp->current = barrier.last;
  barrier.last_warp->fault("barrier", 0,
                           "it waits at a barrier that a warp of its block has skipped by exiting");
}

// The operands are the barrier's number, its threads or 0, and for a reduction the vote and the result.
void finish_barrier(Warp& w, const Instruction& i, u32 lanes) {
  const int lane = first_lane(lanes);
  const u32 number = w.get(i.operands[0], lane), threads = w.get(i.operands[1], lane);
  if (number > 15 || threads % LANES)
    w.fault("barrier", lane,
            formatted("barriers go from 0 to 15 and take whole warps, not barrier %u with %u threads", number,
                      threads));
  NamedBarrier& barrier = w.block->barriers[number];
  if (i.mode >= COUNT_VOTES)
    barrier.voters += __builtin_popcount(lanes),
        barrier.votes += __builtin_popcount(lanes & w.mask(i.operands[2]));
  if (!is_whole_warp(w, i, lanes)) return;

  const auto warps_of = [&](u32 expected) { return expected ? expected : w.block->warp_count; };
  if (barrier.arrived && warps_of(barrier.expected) != warps_of(threads / LANES))
    w.fault("barrier", lane,
            formatted("it expects %u threads at barrier %u, unlike the arrival",
                      LANES * warps_of(threads / LANES), number),
            barrier.last);
  barrier.expected = threads / LANES, barrier.last = &i, barrier.last_warp = &w, ++barrier.arrived;
  w.publish(barrier.knowledge), w.last_barrier = &i;
  if (i.mode == ARRIVE) w.arrivals.clear();
  else barrier.waiting.push_back(&w), w.block_at_current();
  check_nobody_left(*w.block, barrier);
  release_if_complete(*w.block, barrier);
}

template <bool ALWAYS_ALIGNED>
void bind_barrier(Binder& b) {
  Instruction& i = *b.instruction;
  b.ignore({"cta"});
  if (b.take("aligned") || ALWAYS_ALIGNED) i.flags |= ALIGNED;
  i.mode = b.require({"sync", "arrive", "red"});
  const bool reduces = i.mode == COUNT_VOTES;
  b.read(size_t(reduces), B32);
  if (b.operand_count() > (reduces ? 3 : 1)) b.read(reduces + 1, B32);
  else b.read_constant(0);
  if (reduces) {
    i.mode += b.require({"popc", "and", "or"});
    b.require({i.mode == COUNT_VOTES ? "u32" : "pred"});
    b.read(b.operand_count() - 1, PRED), b.write(size_t(0), i.mode == COUNT_VOTES ? B32 : PRED);
  }
  i.run = gather_lanes, i.finish = finish_barrier;
}

void advance_cluster_barrier(Cluster& cluster) {
  for (const Warp* warp : cluster.warps)
    if (warp->alive && warp->cluster_arrivals <= cluster.barrier_phase) return;
  ++cluster.barrier_phase;
  cluster.barrier_released = cluster.barrier_gathering;
  for (Warp* warp : cluster.warps)
    if (warp->blocked_at && warp->blocked_at->has(CLUSTER_WIDE))
      warp->knowledge.learn(cluster.barrier_released), warp->blocked_at = nullptr;
}

void finish_cluster_barrier(Warp& w, const Instruction& i, u32 lanes) {
  if (!is_whole_warp(w, i, lanes)) return;
  w.arrivals.clear();
  Cluster& cluster = *w.block->cluster;
  if (i.mode == ARRIVE)
    ++w.cluster_arrivals, w.publish(cluster.barrier_gathering), advance_cluster_barrier(cluster);
  else if (w.cluster_arrivals > cluster.barrier_phase) w.block_at_current();
  else w.knowledge.learn(cluster.barrier_released);
}

void bind_cluster_barrier(Binder& b) {
  Instruction& i = *b.instruction;
  i.mode = b.require({"wait", "arrive"}) ? ARRIVE : SYNC;
  b.flag("aligned", ALIGNED), b.ordering();
  i.flags |= CLUSTER_WIDE, i.run = gather_lanes, i.finish = finish_cluster_barrier;
}

void check_waited(Warp& w, const Groups& groups, Agent agent, const char* what) {
  if (groups.last_step <= w.block->exits.of(w.agent + agent)) return;
  w.current = groups.last;
  w.fault("async", 0, formatted("the block ends with this %s in flight, as no wait follows it", what));
}

void check_block_idle(Block& block) {
  const bool strict = block.cluster->launch->request.strict;
  for (u32 index = 0; index < block.warp_count; ++index) {
    Warp& w = *block.warps[index];
    // flash-attn-4 ends with stores that it has not even committed, and so never meant to wait for.
    const bool committed = w.bulk_stores.last_step < w.bulk_stores.open;
    if (strict || committed) check_waited(w, w.bulk_stores, BULK_STORES, "copy");
    if (index % 4 == 0) check_waited(w, w.products, PRODUCTS, "wgmma");
    if (strict) check_waited(w, w.small_copies, SMALL_COPIES, "copy");
  }
  check_mbarriers_idle(block), check_tensor_memory_freed(block);
  for (const NamedBarrier& barrier : block.barriers)
    if (strict && barrier.arrived) {
      barrier.last_warp->current = barrier.last;
      barrier.last_warp->fault("barrier", 0, "the block ends, and nobody has waited for this arrival");
    }
}

}  // namespace

// A barrier for the whole block does not wait for a warp that has exited.
void note_warp_exit(Warp& w) {
  Block& block = *w.block;
  --block.cluster->living_warps;
  w.publish(block.exits);
  if (!--block.living_warps) check_block_idle(block);
  for (NamedBarrier& barrier : block.barriers)
    if (barrier.arrived) check_nobody_left(block, barrier), release_if_complete(block, barrier);
  w.publish(block.cluster->barrier_gathering), advance_cluster_barrier(*block.cluster);
}

const Opcode BARRIER_OPCODES[] = {
    {"bar", bind_barrier<true>},
    {"barrier", bind_barrier<false>},
    {"barrier.cluster", bind_cluster_barrier},
    // Registers are not scarce here.
    {"setmaxnreg",
     [](Binder& b) {
       b.require({"inc", "dec"}), b.ignore({"sync", "aligned", "u32"}), b.immediate(0, 24, 256);
       use(b, Handler([](Warp& w, const Instruction&, u32 lanes) { w.converge(lanes); }));
     }},
    {},
};
