// A compiler is free to make a branch of `a ? b : c`. So a branch on an undefined value is no use of it if
// its two ways only compute and soon meet again. The lanes take both, and what differs is undefined.
#include "machine/machine.hpp"

namespace {

constexpr size_t LONGEST_CHOICE = 256;

bool only_computes(const Warp& w, const Instruction& i) {
  const bool reads_constant =
      i.space == Space::CONST || (i.space == Space::PARAM && !w.frame->caller && i.operands[1].written);
  return (i.has(PURE) && !i.has(ALIGNED)) || reads_constant || i.has(BRANCHES);
}

bool runs_before(const Instruction* a, const Instruction* b) {
  return a->rank != b->rank ? a->rank < b->rank : a < b;
}

// Lists what lies on either way, in the order of execution. Returns where they meet, or null.
const Instruction* trace_ways(const Warp& w, const Instruction& branch, List<const Instruction*>& passed) {
  const Instruction* ways[LONGEST_CHOICE + 2] = {&branch + 1, &branch + branch.displacement};
  size_t open = 2;
  for (const Instruction* last = &branch;; passed.push_back(last)) {
    for (size_t index = 1; index < open; ++index)
      if (runs_before(ways[index], ways[0])) swap(ways[0], ways[index]);
    if (!runs_before(last, ways[0])) return nullptr;  // a loop
    for (size_t index = open; --index;)
      if (ways[index] == ways[0]) ways[index] = ways[--open];
    if (open == 1) return ways[0];
    last = ways[0]++;
    if (passed.size() == LONGEST_CHOICE || !only_computes(w, *last)) return nullptr;
    if (last->has(BRANCHES)) ways[last->guarded ? open++ : 0] = last + last->displacement;
  }
}

void run_way(Warp& w, const Instruction* first, u32 lanes, const List<const Instruction*>& passed) {
  const Instruction *next[LANES], *const branch = w.current;
  const u32 active = w.active;
  fill_n(next, LANES, first);
  for (const Instruction* i : passed) {
    w.current = i, w.active = 0;
    FOR_LANES(lane, lanes)
      if (next[lane] == i) w.active |= 1u << lane, ++next[lane];
    const u32 running = i->guarded ? w.active & w.mask(i->guard) : w.active;
    if (i->has(BRANCHES))
      FOR_LANES(lane, running) next[lane] = i + i->displacement;
    else if (w.frame->undefined.has_marked_operand(*i)) run_among_undefined(w, *i, running);
    else if (running) i->run(w, *i, running);
  }
  w.current = branch, w.active = active;
}

// A register that one of the ways writes.
struct Contents {
  Operand operand;
  Mark mark;
  LaneBits values, unknown;

  void save(const Warp& w, u32 lanes) {
    mark = w.frame->undefined.mark_of(operand);
    FOR_LANES(lane, lanes)
      values[lane] = w.get(operand, lane), unknown[lane] = w.frame->undefined.bits(operand, lane);
  }

  void restore(Warp& w, u32 lanes) const {
    FOR_LANES(lane, lanes) w.set(operand, lane, values[lane]);
    w.frame->undefined.set(operand, lanes, unknown, mark);
  }
};

}  // namespace

bool take_both_ways(Warp& w, const Instruction& branch, u32 lanes, Mark mark) {
  Local<List<const Instruction*>> passed;
  const Instruction* const meeting = trace_ways(w, branch, passed);
  if (!meeting) return false;
  Local<List<Contents>> written;
  for (const Instruction* i : passed)
    for (const Operand* each = i->operands; each != i->operands + i->count; ++each)
      if (each->written && all_of(written.begin(), written.end(), [&](const Contents& other) {
            return other.operand.offset != each->offset;
          }))
        written.push_back({*each}).save(w, lanes);

  run_way(w, &branch + 1, lanes, passed);
  for (Contents& each : written) {
    const Contents before = each;
    each.save(w, lanes), before.restore(w, lanes);
  }
  run_way(w, &branch + branch.displacement, lanes, passed);
  mark.origin |= COMPUTED;
  for (Contents& first : written) {
    Contents second{first.operand};
    second.save(w, lanes);
    bool differs = false;
    FOR_LANES(lane, lanes)
      if (first.values[lane] == second.values[lane]) second.unknown[lane] |= first.unknown[lane];
      else second.unknown[lane] = ~u64(0), differs = true;
    if (differs) second.mark = mark;
    else second.mark.join(first.mark);
    second.restore(w, lanes);
  }
  return w.jump(lanes, meeting), true;
}
