// Runs the warps of one cluster in turn, and tells waiting from deadlock.
#include "machine/machine.hpp"

namespace {

// mbarrier.try_wait may give up. It does so here only when nothing else can run, and this many times.
constexpr u32 TIMEOUTS = 100;
constexpr u32 POLLS_OF_A_WAIT = 64;

template <class T>
void take(List<T*>& used, List<Owned<T>>& owned, size_t count) {
  while (owned.size() < count) owned.push_back(Owned<T>::make());
  used.clear();
  for (size_t index = 0; index < count; ++index) used.push_back(owned[index].get());
}

}  // namespace

void Cluster::start(Launch& owner, u64 number, u64* counts) {
  launch = &owner, this->number = number;
  fill_n(recent_states, count_of(recent_states), states_seen = 0);
  const Request& request = owner.request;
  random = u32(number) * 2654435761u + owner.cluster_count;
  const u32 warps_per_block = (owner.threads + LANES - 1) / LANES;
  take(blocks, own_blocks, owner.blocks_per_cluster);
  take(warps, own_warps, living_warps = owner.blocks_per_cluster * warps_per_block);
  agents = living_warps * AGENTS_PER_WARP;
  changes = changes_at_stall = repeated_polls = repeated_global_polls = stalls = barrier_phase =
      published_at = 0;
  flags.clear(), barrier_gathering.clear(), barrier_released.clear();

  for (u32 rank = 0; rank < blocks.size(); ++rank) {
    Block& block = *blocks[rank];
    block.cluster = this, block.rank = rank;
    owner.block_index(number, rank, block.index);
    block.warp_count = block.living_warps = warps_per_block;
    block.warps = &warps[rank * warps_per_block];
    block.shared_bytes = owner.kernel.static_shared + request.dynamic_shared;
    if (owner.module.uses_reserved_shared)
      block.shared_bytes = round_up(block.shared_bytes, 128) + RESERVED_SHARED_BYTES;
    block.shadow.reset(block.shared.reserve(block.shared_bytes), block.shared_bytes, blocks.size() == 1);
    for (NamedBarrier& barrier : block.barriers)
      barrier.arrived = barrier.voters = barrier.votes = 0, barrier.waiting.clear(),
      barrier.knowledge.clear();
    block.mbarriers.clear(), block.exits.clear(), block.tensor_memory = {};
    for (u32 warp = 0; warp < warps_per_block; ++warp)
      block.warps[warp]->counts = counts, block.warps[warp]->start(block, warp);
  }
}

Progress Cluster::run_round() {
  // The order differs from round to round, so that no kernel is right only by one lucky order.
  random = random * 1664525 + 1013904223;
  const size_t count = warps.size(), first = (random >> 16) % count,
               stride = random >> 15 & 1 ? 1 : count - 1;
  const u64 changes_before = changes;
  bool ran = false, only_waited = true;
  for (size_t turn = 0; turn < count; ++turn) {
    Warp& warp = *warps[(first + turn * stride) % count];
    if (!warp.can_run()) continue;
    warp.run_slice();
    ran = true, only_waited &= warp.polled || !warp.slice_over;
  }
  if (!living_warps) return Progress::FINISHED;
  if (!ran) time_out();
  if (ran && only_waited && changes == changes_before && repeated_polls >= POLLS_OF_A_WAIT)
    return loops_repeat() ? Progress::STUCK : Progress::WAITING;
  return repeated_global_polls >= POLLS_OF_A_WAIT ? Progress::WAITING : Progress::MOVED;
}

bool Cluster::loops_repeat() {
  u64 state = changes;
  for (const Warp* warp : warps) state = state * 0x9E3779B97F4A7C15 + warp->steering_hash();
  // A short memory is enough for loops whose states repeat at all soon.
  const bool repeats =
      !all_of(recent_states, recent_states + count_of(recent_states), [&](u64 old) { return old != state; });
  recent_states[states_seen++ % count_of(recent_states)] = state;
  return repeats;
}

void Cluster::time_out() {
  stalls = changes == changes_at_stall && loops_repeat() ? stalls + 1 : 0;
  changes_at_stall = changes;
  if (stalls > TIMEOUTS) report_deadlock();
  for (Warp* warp : warps) warp->timed_out = true, warp->wake(Wait::PHASE);
}

void Cluster::report_deadlock() const {
  const auto place_of = [](const Warp& warp) -> Path {
    if (warp.blocked_at) return {warp.blocked_at, nullptr, warp.alive, Wait::NONE};
    for (const Path& path : warp.paths)
      if (path.wait != Wait::CONVERGED && path.wait != Wait::MEMBERS) return path;
    return warp.paths[0];
  };
  // A thread that spins or waits for an mbarrier is more often the cause than those that wait for it.
  Warp* blamed = nullptr;
  for (Warp* warp : warps)
    if (warp->alive && (!blamed || (blamed->blocked_at && !warp->blocked_at))) blamed = warp;
  const Path own = place_of(*blamed);
  blamed->current = own.next;
  const char* message = blamed->blocked_at ? "deadlock: it waits for threads that never come"
                        : own.wait == Wait::PHASE
                            ? "deadlock: it waits for an mbarrier's phase that never completes"
                            : "deadlock: it spins on memory that no running thread will change";
  for (const Warp* warp : warps)
    if (const Instruction* other = warp->alive ? place_of(*warp).next : own.next; other != own.next) {
      message = formatted("%s, while warp %u is in `%s`", message, warp->index,
                          launch->module.opcodes[other->opcode].c_str());
      blamed->fault("deadlock", first_lane(own.lanes), message, other);
    }
  blamed->fault("deadlock", first_lane(own.lanes), message);
}
