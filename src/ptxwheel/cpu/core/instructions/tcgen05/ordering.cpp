// Finds uses of tensor memory that nothing orders.
//
// PTX also asks for tcgen05.fence around each barrier, and for tcgen05.wait::ld even after a load's result
// has been used. flash-attn-4 and Triton work without those, so only strict mode requires them.
#include "instructions/tcgen05/tensor_memory.hpp"

namespace {

constexpr u32 HANDED_ON = 1;  // a queue's second agent

void hand_on(Warp& w, const TensorQueue& queue) {
  if (queue.agent) w.knowledge.learn(queue.agent + HANDED_ON, queue.step);
}

}  // namespace

TensorAccess::TensorAccess(Warp& w, int lane, TensorUse::Unit unit) : w(w), lane(lane) {
  TensorMemory::User& user = tensor_user(w);
  TensorQueue& queue = unit == TensorUse::LOAD    ? user.loads
                       : unit == TensorUse::STORE ? user.stores
                                                  : user.products[lane];
  Cluster& cluster = *w.block->cluster;
  if (!queue.agent) queue.agent = exchange(cluster.agents, cluster.agents + 2);
  use = {++queue.step, w.current->index, u16(queue.agent), u16(w.agent / AGENTS_PER_WARP), unit};
  if (!w.launch->request.strict) hand_on(w, queue);
  ++cluster.changes;
}

Accessor TensorAccess::shared_reader() const {
  Accessor by = w.async_accessor(Access::ASYNC_READ, use.agent, use.step, PRODUCT_SLOTS + w.index % 4);
  by.stamp.lane = lane;
  return by;
}

// Products run in the order in which they were issued, so one needs no wait to follow another.
bool TensorAccess::follows(const TensorUse& earlier, const Knowledge& known) const {
  return earlier.step <= known.of(earlier.agent) ||
         (earlier.unit == TensorUse::PRODUCT && use.unit == TensorUse::PRODUCT &&
          earlier.step <= known.of(earlier.agent + HANDED_ON));
}

void TensorAccess::check(const TensorUse& earlier, u32 strip, u32 column, bool writes) const {
  const bool ordered = follows(earlier, w.knowledge), is_product = earlier.unit == TensorUse::PRODUCT;
  if (ordered && (!w.launch->request.strict || (earlier.warp == use.warp && !is_product))) return;
  const Warp& theirs = *w.block->cluster->warps[earlier.warp];
  const char *kind = "fence", *why;
  if (ordered && !is_product && earlier.step > w.knowledge.of(earlier.agent + HANDED_ON)) {
    why = "with no tcgen05.fence::before_thread_sync between the barrier and";
  } else if (ordered) {
    if (follows(earlier, tensor_user(w).fenced)) return;
    why = "with no tcgen05.fence::after_thread_sync since the barrier that follows";
  } else if (is_product && use.unit == TensorUse::PRODUCT) {
    kind = "race", why = "in a race: no barrier orders it with";
  } else if (is_product) {
    kind = "async", why = "before a tcgen05.commit, and a wait for its mbarrier, have shown the end of";
  } else if (earlier.step <= theirs.knowledge.of(earlier.agent)) {
    kind = "race", why = "in a race: no barrier orders it with the wait for";
  } else {
    kind = "async";
    why = formatted("before a tcgen05.wait::%s%s has shown the end of",
                    earlier.unit == TensorUse::LOAD ? "ld" : "st",
                    &theirs == &w ? "" : ", and a barrier after that,");
  }
  const Module& module = w.launch->module;
  const Instruction& other = *module.instructions[earlier.instruction];
  if (w.is_suppressed(&other)) return;
  w.fault(
      kind, lane,
      formatted("it %s column %u, lane %u of tensor memory %s warp %u's `%s`", writes ? "writes" : "reads",
                column, strip * STRIP_LANES, why, theirs.index, module.opcodes[other.opcode].c_str()),
      &other);
}

void TensorAccess::touch(Block& block, u32 strip, u32 first, u32 columns, bool writes) const {
  TensorMemory& memory = tensor_memory_of(block);
  const u32 slot = use.unit == TensorUse::PRODUCT ? 4 : w.index / 4 % 4;
  // Neighbouring columns mostly have the same past, and a queue keeps its own order.
  TensorUse passed = use;
  const auto check_once = [&](const TensorUse& earlier, u32 column) {
    if (!earlier.step || earlier.agent == use.agent) return;
    if (earlier.agent == passed.agent && earlier.step == passed.step) return;
    check(earlier, strip, column, writes), passed = earlier;
  };
  for (u32 column = first; column < first + columns; ++column) {
    if (column >= TENSOR_COLUMNS || !(memory.pages >> column / PAGE_COLUMNS & 1))
      w.fault("bounds", lane,
              formatted("column %u of %s tensor memory is out of bounds, as it is not allocated", column,
                        &block == w.block ? "the block's" : "the peer block's"));
    TensorMemory::Cell& cell = memory.cells[strip][column];
    check_once(cell.write, column);
    if (!writes) {
      cell.reads[slot] = use, cell.readers |= 1u << slot;
      continue;
    }
    FOR_LANES(reader, cell.readers) check_once(cell.reads[reader], column);
    cell.write = use, cell.readers = 0;
  }
}

void wait_for_tensor_queue(Warp& w, const TensorQueue& queue) {
  if (queue.agent) w.knowledge.learn(queue.agent, queue.step);
}

// A GPU stalls the first use of a loaded register until the load has ended.
void note_use_of_tensor_load(Warp& w, u32 step) {
  if (!w.launch->request.strict) w.knowledge.learn(tensor_user(w).loads.agent, step);
}

void fence_before_sync(Warp& w, const Instruction&, u32 lanes) {
  const TensorMemory::User& user = tensor_user(w);
  hand_on(w, user.loads), hand_on(w, user.stores);
  FOR_LANES(lane, lanes) hand_on(w, user.products[lane]);
}

void fence_after_sync(Warp& w, const Instruction&, u32) { tensor_user(w).fenced = w.knowledge; }
