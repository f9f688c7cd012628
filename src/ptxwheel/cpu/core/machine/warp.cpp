// Runs one warp. Lanes that diverge form paths, and the path at the lowest rank goes first until it blocks,
// spins or comes to a place where others may join it.

#include "machine/machine.hpp"

namespace {

constexpr u32 POLLS_OF_A_SPIN = 32, TURNS_PER_SLICE = 256;
// A loop that reads no flag should not be waiting for another lane, but even that one gives way in the end.
constexpr u32 SLICES_BEFORE_GIVING_WAY = 256;
constexpr u32 LARGEST_STACK = 512 << 10, DEEPEST_CALL = 4096;

bool goes_before(const Path& a, const Path& b) {
  if (a.frame->depth != b.frame->depth) return a.frame->depth > b.frame->depth;
  return a.next->rank != b.next->rank ? a.next->rank < b.next->rank : a.next < b.next;
}

bool same_meeting(const Instruction& a, const Instruction& b) {
  return a.finish == b.finish && a.mode == b.mode;
}

// Whether lanes at one instruction of the function can come to another.
bool leads_to(const Function& function, const Instruction& from, const Instruction& to) {
  if (from.rank == to.rank && &from <= &to) return true;
  List<bool> reached(function.successors.size());
  List<u32> waiting;
  for (waiting.push_back(from.rank); !waiting.empty();) {
    const u32 block = waiting.back();
    waiting.pop_back();
    for (u32 next : function.successors[block])
      if (!reached[next]) reached[next] = true, waiting.push_back(next);
  }
  return reached[to.rank];
}

// Whether lanes that go on from here are doing more than leave. A compiler may join an early return's last
// store with the other lanes' one, and then each way brings its own value.
bool has_work_ahead(const Module& module, const Instruction* next, bool may_be_joined) {
  for (;; ++next) {
    const auto is = [&](const char* name) { return module.opcodes[next->opcode].starts_with(name); };
    if (is("ret") || is("exit") || is("br") || is("call") || is("trap")) return next->guarded;
    if (next->space > Space::SHARED) continue;
    if (is("ld.") || is("atom.") || is("red.")) return true;
    if (is("st.") && !(may_be_joined && (next->operands[0].merged || next->operands[1].merged))) return true;
  }
}

}  // namespace

void Warp::start(Block& owner, u32 number) {
  block = &owner, launch = owner.cluster->launch, index = number;
  agent = (owner.rank * owner.warp_count + number) * AGENTS_PER_WARP;
  alive = low_bits(ALL_LANES, min<u32>(launch->threads - number * LANES, LANES));
  lockstep = launch->request.lockstep;
  blocked_at = last_barrier = nullptr, frame = nullptr;
  cluster_arrivals = product_fences = carry = long_slices = repeated_polls = 0;
  fill_n(recent_polls, count_of(recent_polls), 0);
  timed_out = has_fenced = fenced_since_wait = false, step_is_over = true;
  fill_n(last_global_step, 2, 0), fill_n(published_step, 2, 0), undefined_offers = 0;
  arrivals.clear(), knowledge.clear();
  small_copies.reset(), bulk_stores.reset(), products.reset();
  watches.clear(), watches.resize(launch->module.watched_registers);

  banks[CONSTANTS] = launch->module.constants.data();
  // A warp mostly serves again at the same place in the launch's next cluster, with the same threads.
  const bool is_new = exchange(last_launch, launch->serial) != launch->serial;
  set_specials(is_new);
  for (u32 entry = 0; is_new && entry < count_of(recent[0]); ++entry)
    for (auto& some : recent) some[entry].key = some[entry].spread.lanes = 0;
  for (const auto& each : frames) each->lanes = 0;
  current = launch->kernel.code.data();
  paths.clear();
  paths.push_back({current, new_frame(launch->kernel, alive), alive, Wait::NONE});
}

void Warp::set_specials(bool is_new) {
  banks[SPECIALS] = specials.reserve(launch->module.special_bytes);
  for (const Special& special : launch->module.specials)
    if (special.varies_by_lane) {
      for (int lane = 0; lane < LANES && is_new; ++lane)
        set(special.operand, lane, special.value(*this, lane, special));
    } else {
      const u64 value = special.value(*this, 0, special);
      if (special.operand.bytes == 4) fill_n(lanes_of<u32>(special.operand), LANES, value);
      else if (special.operand.bytes) fill_n(lanes_of<u64>(special.operand), LANES, value);
      else set_mask(special.operand, -u32(value & 1), ALL_LANES);
    }
}

void Warp::grow_local_memory(u32 bytes) {
  const u32 old = local_bytes;
  const u32 grown = round_up(max(bytes, min(2 * old, LARGEST_STACK)), 64);
  local.resize(2 * size_t(grown) * LANES), local_bytes = grown;
  for (size_t half = 2 * LANES; half--;) memmove(&local[half * local_bytes], &local[half * old], old);
}

Frame* Warp::new_frame(const Function& function, u32 lanes) {
  auto unused = frames.begin();
  while (unused != frames.end() && (*unused)->lanes) ++unused;
  Frame& made = unused == frames.end() ? *frames.push_back(Owned<Frame>::make()) : **unused;
  made.function = &function, made.caller = frame, made.call = current, made.lanes = lanes;
  made.depth = frame ? frame->depth + 1 : 0;
  made.local_start = frame ? round_up(frame->local_end(), 128) : 0;
  if (made.local_end() > LARGEST_STACK || made.depth > DEEPEST_CALL)
    fault("bounds", first_lane(lanes), formatted("the stack overflows, %u calls deep", made.depth));
  u8* const own_registers = banks[REGISTERS];
  banks[REGISTERS] = made.registers.reserve(function.register_bytes);
  made.undefined.reset(function);
  for (Operand each : function.read_unwritten) memset(lanes_of<u8>(each), POISON, each.size());
  if (made.local_end() > local_bytes) grow_local_memory(made.local_end());
  if (function.local_bytes)
    FOR_LANES(lane, lanes) {
      memset(local_memory(lane) + made.local_start, POISON, function.local_bytes);
      memset(local_origins(lane) + made.local_start, LOCAL_MEMORY, function.local_bytes);
    }
  for (const LocalAddress& each : function.local_addresses)
    FOR_LANES(lane, lanes) set(each.operand, lane, LOCAL_BASE + made.local_start + each.offset);
  banks[REGISTERS] = own_registers;
  return &made;
}

bool Warp::can_run() const {
  return !blocked_at &&
         !all_of(paths.begin(), paths.end(), [](const Path& path) { return path.wait > Wait::TURN; });
}

void Warp::add(Path path) {
  for (Path& other : paths) {
    if (other.next != path.next || other.frame != path.frame) continue;
    if (other.wait != path.wait && max(other.wait, path.wait) > Wait::CONVERGED) continue;
    other.lanes |= path.lanes;
    if (other.wait <= Wait::CONVERGED) other.wait = Wait::NONE;
    return;
  }
  paths.push_back(path);
}

void Warp::divert(Path path) {
  active &= ~path.lanes, interrupted = true;
  add(path);
}

void Warp::wake(Wait reason) {
  for (Path& path : paths)
    if (path.wait == reason) path.wait = Wait::NONE;
}

void Warp::run_slice() {
  polled = slice_over = false;
  turns = 0;
  while (!blocked_at && !slice_over) {
    Path* best = nullptr;
    for (Path& path : paths)
      if (path.wait == Wait::NONE && (!best || goes_before(path, *best))) best = &path;
    if (!best) break;
    next = best->next, active = best->lanes;
    enter(best->frame);
    // Paths that were woken together may have waited apart.
    for (size_t other = paths.size(); other--;)
      if (paths[other].wait == Wait::NONE && paths[other].next == next && paths[other].frame == frame)
        active |= paths[other].lanes, paths[other] = paths.back(), paths.pop_back();
    check_not_bypassing();
    run_path();
    if (active) add({next, frame, active, Wait::NONE});
  }
  timed_out = false;
  if (!slice_over) wake(Wait::TURN);
  if (!alive) note_warp_exit(*this);
  else if (!blocked_at) check_not_stuck();
}

void Warp::run_path() {
  interrupted = false;
  const bool alone = paths.empty();
  const u64& undefined = frame->undefined.filter;
  u64* const runs = counts ? counts + 2 : nullptr;
  do {
    const Instruction& instruction = *next++;
    if (runs) ++runs[2 * instruction.index];
    const u32 lanes = instruction.guarded ? active & mask(instruction.guard) : active;
    current = &instruction;
    if (instruction.touches & (undefined | IN_EVERY_FILTER)) run_with_care(instruction, lanes);
    else if (lanes) instruction.run(*this, instruction, lanes);
  } while (!interrupted && (alone || !next->starts_block));
}

void Warp::run_with_care(const Instruction& instruction, u32 lanes) {
  if (lanes && instruction.has(READS_CLOCK)) {
    for (const Special& special : launch->module.specials)
      if (special.is_clock) {
        const u64 now = special.value(*this, 0, special);
        FOR_LANES(lane, lanes) set(special.operand, lane, now);
      }
    block->cluster->changes += instruction.has(STEERS);  // time may end the loop
  }
  if (lanes && instruction.needs_care) check_product_registers(*this, instruction, lanes);
  if (instruction.touches & frame->undefined.filter && frame->undefined.has_marked_operand(instruction))
    run_among_undefined(*this, instruction, lanes);
  else if (lanes) instruction.run(*this, instruction, lanes);
}

void Warp::take_turn() {
  if (++turns >= TURNS_PER_SLICE) slice_over = interrupted = true;
}

void Warp::jump(u32 lanes, const Instruction* target) {
  Wait wait = Wait::NONE;
  if (target->rank <= current->rank) {
    if (repeated_polls >= POLLS_OF_A_SPIN) {
      repeated_polls = 0;
      if (lockstep) slice_over = interrupted = true;
      else wait = Wait::TURN;
    }
    take_turn();
    if (slice_over && ++long_slices % SLICES_BEFORE_GIVING_WAY == 0) wake(Wait::TURN), wait = Wait::TURN;
  }
  if (lanes == active && wait == Wait::NONE) next = target;
  else divert({target, frame, lanes, wait});
}

void Warp::exit(u32 lanes) {
  for (const Path& waiting : paths)
    if (launch->request.strict && waiting.wait == Wait::CONVERGED && waiting.next->has(ALIGNED)) {
      current = waiting.next;
      fault("divergence", first_lane(waiting.lanes),
            formatted("it waits at a barrier that lanes %#010x have skipped by exiting", lanes));
    }
  active &= ~lanes, alive &= ~lanes, interrupted = true;
  for (Frame* each = frame; each; each = each->caller) each->lanes &= ~lanes;
  ++block->cluster->changes;
  wake(Wait::CONVERGED);
  settle_meetings();
}

bool Warp::converge(u32 lanes) {
  if (lanes == alive) return end_step(), true;
  divert({current, frame, lanes, Wait::CONVERGED});
  return false;
}

bool Warp::converge_whole(u32 lanes) {
  if (!converge(lanes)) return false;
  if (lanes != ALL_LANES)
    fault("divergence", first_lane(lanes),
          formatted(
              "the warp has diverged at an instruction that needs all its lanes: lane %d has exited or does "
              "not exist",
              first_lane(~lanes)));
  return true;
}

void Warp::meet(u32 lanes) {
  u32 needed = 0, included = 0;
  for (u32 lane = 0; lane < LANES; ++lane)
    needed |= members[lane] & -(lanes >> lane & 1), included |= members[lane] & 1u << lane;
  FOR_LANES(lane, lanes & ~included)
    fault("divergence", lane,
          formatted("the member mask %#x leaves out this thread's own lane", members[lane]));
  if (needed & alive & ~lanes) {
    divert({current, frame, lanes, Wait::MEMBERS});
    return settle_meetings();
  }
  end_step();
  current->finish(*this, *current, lanes);
}

void Warp::settle_meetings() {
  Frame* const own_frame = frame;
  const Instruction* const own_instruction = current;
  for (size_t first = 0; first < paths.size(); ++first) {
    if (paths[first].wait != Wait::MEMBERS) continue;
    const Instruction& kind = *paths[first].next;
    const auto takes_part = [&](const Path& path) {
      return path.wait == Wait::MEMBERS && same_meeting(*path.next, kind);
    };
    u32 present = 0, ready = 0;
    for (const Path& path : paths) present |= takes_part(path) ? path.lanes : 0;
    FOR_LANES(lane, present) {
      bool complete = !(members[lane] & alive & ~present);
      FOR_LANES(other, complete ? members[lane] & alive : 0)
        complete &= !((members[other] ^ members[lane]) & alive);
      ready |= u32(complete) << lane;
    }
    if (!ready) continue;
    end_step();
    const Local<List<Path>> before(move(paths));
    for (Path path : before) {
      if (const u32 lanes = takes_part(path) ? path.lanes & ready : 0) {
        enter(path.frame), current = path.next;
        current->finish(*this, *current, lanes);
        add({path.next + 1, path.frame, lanes, Wait::NONE});
        path.lanes &= ~lanes;
      }
      if (path.lanes) add(path);
    }
    first = -1;
  }
  enter(own_frame), current = own_instruction;
}

// Lanes may exit while others wait at an aligned instruction, as after an early `return`. They may not skip
// it and go on to the work that follows it.
void Warp::check_not_bypassing() {
  for (const Path& waiting : paths) {
    if (waiting.wait != Wait::CONVERGED || waiting.frame != frame) continue;
    const Function& function = *frame->function;
    // Lanes that have been round a loop with the others are leaving it early, and not returning.
    const bool ends_loop = last_barrier >= function.code.begin() && last_barrier < function.code.end() &&
                           leads_to(function, *waiting.next, *last_barrier);
    if (!has_work_ahead(launch->module, next, !ends_loop) || !leads_to(function, *waiting.next, *next) ||
        leads_to(function, *next, *waiting.next))
      continue;
    current = waiting.next;
    fault("divergence", first_lane(waiting.lanes),
          formatted("the warp has diverged: lanes %#010x wait here for the others, while lanes %#010x have "
                    "skipped it and go on",
                    waiting.lanes, active),
          next);
  }
}

// Only the warp's own lanes could end these waits.
void Warp::check_not_stuck() {
  for (const Path& path : paths)
    if (path.wait != Wait::CONVERGED && path.wait != Wait::MEMBERS) return;
  current = paths[0].next;
  const Path& other = paths.back();
  if (paths.size() == 1)
    fault("divergence", first_lane(other.lanes), "the warp's lanes disagree on the member mask");
  fault("divergence", first_lane(paths[0].lanes),
        formatted(
            "the warp has diverged: lanes %#010x wait here for the others, while lanes %#010x wait in `%s`",
            paths[0].lanes, other.lanes, launch->module.opcodes[other.next->opcode].c_str()),
        other.next);
}

void Warp::poll(u64 place, u64 value, bool is_global) {
  const u64 hash = place * 0x9E3779B97F4A7C15, seen = hash + value + 1;
  const bool repeats = exchange(recent_polls[hash >> 60], seen) == seen;
  Cluster& cluster = *block->cluster;
  polled = true;
  repeated_polls = repeats ? repeated_polls + 1 : 0;
  cluster.repeated_polls = repeats ? cluster.repeated_polls + 1 : 0;
  if (is_global) cluster.repeated_global_polls = repeats ? cluster.repeated_global_polls + 1 : 0;
}

u64 Warp::steering_hash() const {
  u64 hash = 0;
  for (const auto& each : frames)
    for (size_t index = 0; each->lanes && index < each->function->steering.size(); ++index) {
      const Operand operand = each->function->steering[index];
      const u32* words = reinterpret_cast<const u32*>(&each->registers[operand.offset]);
      for (u32 word = 0; word < operand.size() / 4; ++word)
        hash = hash * 0x100000001B3 + words[word];
    }
  return hash;
}

Accessor Warp::async_accessor(Access access, u32 async_agent, u32 step, u32 slot) {
  return {this, &knowledge, {step, current->index, u16(async_agent), 0, access}, slot};
}

bool Warp::is_suppressed(const Instruction* other) const {
  const List<u32>& lines = launch->suppressed_lines;
  return !all_of(lines.begin(), lines.end(),
                 [&](u32 line) { return line != current->line && !(other && line == other->line); });
}

void Warp::fault(const char* kind, int lane, const char* message, const Instruction* other, u64 address,
                 u16 object) const {
  raise_problem(describe(kind, lane, message, other, address, object));
}

Problem Warp::describe(const char* kind, int lane, const char* message, const Instruction* other, u64 address,
                       u16 object) const {
  Problem problem = make_problem(kind, message);
  snprintf(problem.opcode, sizeof problem.opcode, "%s", launch->module.opcodes[current->opcode].c_str());
  problem.line = current->line, problem.other_line = other ? other->line : 0, problem.address = address;
  for (u32 number = object ? frame->function->objects[object - 1].count : 0; number--;) {
    const Root root = frame->function->objects[object - 1].roots[number];
    if (root.space != Space::PARAM || root.begin + 8 > launch->parameters.size()) continue;
    u64 pointer;
    memcpy(&pointer, &launch->parameters[root.begin], 8);
    // Of several arguments, the nearest is the pointer, and the others are offsets.
    const auto distance = [&](u64 from) { return min(address - from, from - address); };
    if (problem.parameter < 0 || distance(pointer) < distance(problem.pointer))
      problem.parameter = root.begin, problem.pointer = pointer;
  }
  u32 thread = index * LANES + lane;
  for (int axis = 0; axis < 3; thread /= launch->request.block[axis++])
    problem.block[axis] = block->index[axis], problem.thread[axis] = thread % launch->request.block[axis];
  return problem;
}
