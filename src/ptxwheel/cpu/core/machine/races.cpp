#include "machine/machine.hpp"

void Knowledge::learn(const Knowledge& other) {
  if (other.steps.size() > steps.size()) steps.resize(other.steps.size());
  u32* own = steps.data();
  const u32* theirs = other.steps.data();
  for (size_t agent = 0, count = other.steps.size(); agent < count; ++agent)
    own[agent] = max(own[agent], theirs[agent]);
  horizon = max(horizon, other.horizon);
}

void Knowledge::keep_common(const Knowledge& other) {
  for (size_t agent = 0; agent < steps.size(); ++agent) steps[agent] = min(steps[agent], other.of(agent));
  horizon = min(horizon, other.horizon);
}

namespace {

bool is_strong(Access access) { return access == Access::STRONG_READ || access == Access::STRONG_WRITE; }

inline bool is_ordered(const Stamp& earlier, const Accessor& by) {
  if (earlier.step > by.knowledge->of(earlier.agent))
    return is_strong(earlier.access) && is_strong(by.stamp.access);
  // Within one step of a warp, only a lane's own accesses are in order.
  return earlier.step != by.stamp.step || earlier.agent != by.stamp.agent || earlier.lane == by.stamp.lane ||
         earlier.lane == ANY_LANE || is_strong(by.stamp.access) || by.warp->lockstep;
}

[[gnu::cold]] void report(const Stamp& earlier, const Accessor& by, u32 offset,
                          bool lacks_only_fence = false) {
  const Warp& warp = *by.warp;
  const Instruction& other = *warp.launch->module.instructions[earlier.instruction];
  if (warp.is_suppressed(&other)) return;
  const char* opcode = warp.launch->module.opcodes[other.opcode].c_str();
  const bool wrote = earlier.access >= Access::WRITE;
  const char* message = formatted("it %s byte %u of shared memory",
                                  by.stamp.access >= Access::WRITE ? "writes" : "reads", offset);
  const char* kind = "async";
  if (earlier.access == Access::CLASH) {
    kind = "race";
    message = formatted(
        "%s in a race: lanes of warp %u wrote different values there with no __syncwarp() between them, the "
        "last by `%s`",
        message, warp.block->cluster->warps[earlier.agent / AGENTS_PER_WARP]->index, opcode);
  } else if (is_async(earlier.access)) {
    message = formatted(
        "%s before a wait, and a barrier after that, has shown this thread the end of the "
        "asynchronous %s by `%s`",
        message, wrote ? "write" : "read", opcode);
  } else {
    const Warp& theirs = *warp.block->cluster->warps[earlier.agent / AGENTS_PER_WARP];
    const char* who = earlier.lane >= SEVERAL_LANES
                          ? formatted("warp %u", theirs.index)
                          : formatted("thread %u", theirs.index * LANES + earlier.lane);
    if (theirs.block != warp.block) who = formatted("%s of the cluster's block %u", who, theirs.block->rank);
    kind = lacks_only_fence ? "fence" : "race";
    const char* why = lacks_only_fence   ? " with no proxy fence (fence.proxy.async) since"
                      : &theirs == &warp ? " in a race: there is no __syncwarp() or barrier since"
                                         : " in a race: no barrier orders it with";
    message = formatted("%s%s the %s of %s by `%s`", message, why, wrote ? "write" : "read", who, opcode);
  }
  warp.fault(kind, by.stamp.lane % LANES, message, &other);
}

inline void check_read(const Stamp& write, const Accessor& by, u32 offset) {
  if (!write.step) return;
  if (write.access == Access::CLASH || !is_ordered(write, by)) report(write, by, offset);
  // In practice wgmma and TMA see what cp.async wrote, and compilers rely on that.
  if (by.stamp.access == Access::ASYNC_READ && write.access != Access::ASYNC_WRITE &&
      write.step > by.knowledge->of(write.agent + FENCED))
    report(write, by, offset, true);
}

}  // namespace

void Shadow::reset(u8* new_memory, u32 bytes, bool is_private) {
  memory = new_memory, size = round_up(bytes, 16), single_bytes = false;
  memset(memory, POISON, bytes), memset(byte_origins.reserve(size), SHARED_MEMORY, size);
  for (part_bytes_log = 4; size > 64u << part_bytes_log;) ++part_bytes_log;
  unsettled = never_settled = is_private ? 0 : ~u64(0), copies.clear(), clear_log();
  if (bytes) log.reserve(LONGEST_LOG), logged_spreads.reserve(MOST_SPREADS);
  memset(cells[0].reserve(size / 16), 0, size / 16 * sizeof(Cell));
  for (int level = 0; level < LEVELS; ++level)
    cells[level].reserve(size / size_at(level)), ready_slots[level] = 0;
}

void Shadow::settle(const Knowledge& known) {
  unsettled = never_settled, clear_log();
  size_t kept = 0;
  for (const Copy each : copies)
    if (each.step > known.of(each.agent)) copies[kept++] = each, unsettled |= each.parts;
  copies.resize(kept);
}

inline Stamp& Shadow::read_at(int level, u32 slot, u32 index) {
  if (!(ready_slots[level] >> slot & 1))
    reads[level][slot].reserve(size / size_at(level)), ready_slots[level] |= 1u << slot;
  return reads[level][slot][index];
}

void Shadow::split(int level, u32 index) {
  Cell& whole = cells[level][index];
  for (u32 part = 4 * index; part < 4 * index + 4; ++part) {
    cells[level + 1][part] = whole;
    FOR_LANES(slot, whole.readers) read_at(level + 1, slot, part) = reads[level][slot][index];
  }
  whole.write.access = Access::SPLIT;
}

template <int LEVEL, class Visit>
inline void Shadow::visit(u32 offset, u32 bytes, Visit& on_cell) {
  constexpr u32 SIZE = size_at(LEVEL);
  for (const u32 end = offset + bytes; offset < end;) {
    const u32 index = offset / SIZE, covered = min(end, (index + 1) * SIZE) - offset;
    Cell& cell = cells[LEVEL][index];
    if (covered == SIZE && cell.write.access != Access::SPLIT) {
      on_cell(LEVEL, index, cell);
    } else if constexpr (LEVEL + 1 < LEVELS) {
      if (cell.write.access != Access::SPLIT) split(LEVEL, index);
      visit<LEVEL + 1>(offset, covered, on_cell);
    }
    offset += covered;
  }
}

void Shadow::read_any(const Accessor& by, u32 offset, u32 bytes) {
  auto on_cell = [&](int level, u32 index, Cell& cell) {
    check_read(cell.write, by, index * size_at(level));
    if (cell.write.access == Access::STRONG_WRITE)
      FOR_LANES(slot, cell.readers)
        if (const Stamp& earlier = reads[level][slot][index]; earlier.access == Access::STRONG_WRITE)
          check_read(earlier, by, index * size_at(level));
    note_read(by, cell, read_at(level, by.slot, index));
  };
  visit<0>(offset, bytes, on_cell);
}

void Shadow::apply_log() {
  for (const LoggedReads* entry = log.data(); entry != log.data() + log_size; ++entry) {
    Accessor by{nullptr, nullptr, entry->stamp, slot_of_warp(entry->stamp.agent)};
    auto on_cell = [&](int level, u32 index, Cell& cell) {
      Stamp& last = read_at(level, by.slot, index);
      if (!(cell.readers >> by.slot & 1) || last.agent != by.stamp.agent || last.step <= by.stamp.step)
        note_read(by, cell, last);
    };
    const Spread& spread = logged_spreads[entry->spread];
    FOR_LANES(lane, spread.lanes)
      by.stamp.lane = lane, visit<0>(entry->offset + spread.distances[lane], entry->bytes, on_cell);
  }
  clear_log();
}

void Shadow::glance(const Accessor& by, u32 offset, u32 bytes) {
  auto on_cell = [&](int level, u32 index, Cell& cell) {
    check_read(cell.write, by, index * size_at(level));
  };
  visit<0>(offset, bytes, on_cell);
}

void Shadow::note_undefined(u32 offset, u32 bytes, const u8* origins) {
  memcpy(&byte_origins[offset], origins, bytes);
  for (u32 at = 0; at + 1 < bytes; at += 2) single_bytes |= !origins[at] != !origins[at + 1];
}

inline void Shadow::begin_write(const Accessor& by, u32 begin, u32 end, u32 bytes) {
  const u64 parts = parts_of(begin, end);
  if (parts & logged) apply_log();
  unsettled |= parts, single_bytes |= bytes & 1;
  if (by.stamp.access != Access::ASYNC_WRITE || !(parts & ~never_settled)) return;
  if (!copies.empty() && copies.back().agent == by.stamp.agent && copies.back().step == by.stamp.step)
    copies.back().parts |= parts;
  else if (copies.size() < MOST_COPIES) copies.push_back({parts, by.stamp.agent, by.stamp.step});
  else never_settled |= parts;
}

// The usual write is to one whole cell, whose earlier uses are all of steps that are known to be over.
[[gnu::always_inline]] inline bool Shadow::replace_settled(const Accessor& by, u32 offset, u32 bytes) {
  Cell* cell = &cells[0][offset / 16];
  const int level = bytes == 4 && cell->write.access == Access::SPLIT;
  if (level) cell = &cells[1][offset / 4];
  else if (bytes != 16) return false;
  const auto is_over = [&](const Stamp& use) {
    return use.step - 1 < by.knowledge->of(use.agent) &&
           (use.agent != by.stamp.agent || use.step != by.stamp.step);
  };
  const Access last = cell->write.access;
  if (by.stamp.access == Access::STRONG_WRITE || last == Access::SPLIT ||
      (last != Access::NONE && !is_over(cell->write)))
    return false;
  FOR_LANES(slot, cell->readers)
    if (!is_over(reads[level][slot][offset / size_at(level)])) return false;
  return *cell = {by.stamp, 0}, true;
}

void Shadow::write(const Accessor& by, u32 offset, u32 bytes, const u8* data) {
  begin_write(by, offset, offset + bytes, bytes);
  if (!replace_settled(by, offset, bytes)) write_cells(by, offset, bytes, data);
  if (data && bytes == 16) memset(&byte_origins[offset], DEFINED, 16);
  else if (data) memset(&byte_origins[offset], DEFINED, bytes);
}

template <u32 BYTES>
inline void Shadow::store_lanes(Accessor by, u32 offset, const Spread& spread, const u8* data) {
  constexpr u32 PIECE = BYTES == 16 ? 16 : 4;
  FOR_LANES(lane, spread.lanes) {
    const u32 own = offset + spread.distances[lane];
    by.stamp.lane = lane;
    for (u32 done = 0; done < BYTES; done += PIECE)
      if (!replace_settled(by, own + done, PIECE))
        write_cells(by, own + done, PIECE, data + lane * BYTES + done);
    memcpy(memory + own, data + lane * BYTES, BYTES), memset(&byte_origins[own], DEFINED, BYTES);
  }
}

void Shadow::store(const Accessor& by, u32 offset, const Spread& spread, const u8* data) {
  const u32 bytes = spread.bytes;
  begin_write(by, offset + spread.lowest, offset + spread.highest + bytes, bytes);
  if (bytes == 4) return store_lanes<4>(by, offset, spread, data);
  if (bytes == 8) return store_lanes<8>(by, offset, spread, data);
  if (bytes == 16) return store_lanes<16>(by, offset, spread, data);
  Accessor own = by;
  FOR_LANES(lane, spread.lanes) {
    const u32 at = offset + spread.distances[lane];
    own.stamp.lane = lane, write(own, at, bytes, data + lane * bytes),
    copy_whole(memory + at, data + lane * bytes, bytes);
  }
}

void Shadow::write_cells(const Accessor& by, u32 offset, u32 bytes, const u8* data) {
  bool all_stamped = by.stamp.access != Access::STRONG_WRITE;
  auto on_cell = [&](int level, u32 index, Cell& cell) {
    const u32 start = index * size_at(level);
    if (cell.write.access == Access::CLASH && !data) report(cell.write, by, start);
    if (cell.write.step && !is_ordered(cell.write, by)) {
      const bool is_own = by.stamp.access == Access::WRITE && cell.write.agent == by.stamp.agent &&
                          !is_strong(cell.write.access);
      if (is_own && data && !by.warp->launch->request.strict &&
          (cell.write.access == Access::CLASH ||
           memcmp(memory + start, data + (start - offset), size_at(level)))) {
        cell.write = by.stamp, cell.write.access = Access::CLASH, cell.write.lane = SEVERAL_LANES;
        never_settled |= parts_of(start, start + 1), all_stamped = false;
        return;
      }
      if (!data || is_async(cell.write.access) != is_async(by.stamp.access) ||
          memcmp(memory + start, data + (start - offset), size_at(level)))
        report(cell.write, by, start);
      // Either of two equal writes may serve a later read. Only if one warp made both is it still known who.
      if (cell.write.agent == by.stamp.agent) cell.write.lane = ANY_LANE;
      else cell.write.step = cell.readers = 0;
      all_stamped = false;
      return;
    }
    const bool shared_write =
        !cell.write.step || (cell.write.lane == ANY_LANE && cell.write.step == by.stamp.step &&
                             cell.write.agent == by.stamp.agent);
    if (shared_write && cell.write.access != Access::NONE && data &&
        !memcmp(memory + start, data + (start - offset), size_at(level))) {
      all_stamped = false;
      return;
    }
    FOR_LANES(slot, cell.readers)
      if (const Stamp& earlier = reads[level][slot][index]; !is_ordered(earlier, by))
        report(earlier, by, start);
    if (by.stamp.access != Access::STRONG_WRITE) {
      cell.readers = 0;
    } else if (cell.write.step) {
      // Atomics do not order each other, so the write before this one still counts. It is kept among the
      // reads.
      const u32 slot = is_strong(cell.write.access) ? slot_of_warp(cell.write.agent) : SLOT_OF_REPLACED_WRITE;
      read_at(level, slot, index) = cell.write;
      cell.readers |= 1u << slot;
    }
    cell.write = by.stamp;
  };
  visit<0>(offset, bytes, on_cell);
  if (all_stamped && offset % 16 == 0 && bytes % 16 == 0)
    for (u32 index = offset / 16; index < (offset + bytes) / 16; ++index) cells[0][index] = {by.stamp, 0};
}
