#include "machine/memory.hpp"

namespace {

Run run_of(const Place& place, const Accessor& by, u64 bytes) {
  return {place.at, bytes, is_async(by.stamp.access) ? ANY_LANE : by.stamp.lane, Run::WHOLE_RUN};
}

constexpr char STORES_RESULT[] = "it stores an undefined value as a result";

// Libraries leave garbage in their workspaces, which is a result only if the host copies it out. So the
// launch keeps the first such store to each allocation, for a report then. Returns false for other memory.
bool keep_as_scratch(Warp& w, int lane, const Place& place, Mark mark) {
  Launch& launch = *w.launch;
  const Region* region = place.origins ? launch.region_at(u64(place.at), true) : nullptr;
  if (!place.origins || (region && !region->is_scratch) || w.is_suppressed(source_of(w, mark))) return false;
  SpinLock::Holder hold(launch.lock);
  const auto is_elsewhere = [&](const Problem& each) {
    return each.address < region->begin || each.address >= region->end;
  };
  if (region && all_of(launch.undefined_stores.begin(), launch.undefined_stores.end(), is_elsewhere))
    launch.undefined_stores.push_back(describe_undefined(w, lane, STORES_RESULT, mark, u64(place.at)));
  return true;
}

// A caller lends a workspace as an array of bytes. A store of a single byte there is more likely a result.
bool is_lent_workspace(const Warp& w, const Place& place, u64 bytes) {
  const Region* region = place.origins || bytes == 1 ? nullptr : w.launch->region_at(u64(place.at), true);
  return region && region->is_scratch;
}

// Global memory is where results go. Two kinds of copy are harmless there: of padding beside defined bytes,
// and from one new allocation to another. Both leave bytes that are like the rest of a new allocation.
void store_global_origins(Warp& w, int lane, const Place& place, const u8* origins, u64 bytes, Mark mark) {
  if (place.origins) memset(place.origins, DEFINED, bytes);
  if (!origins || is_lent_workspace(w, place, bytes)) return;
  for (u64 first = 0; first < bytes; first += Places::WIDEST) {
    const u64 end = min<u64>(first + Places::WIDEST, bytes);
    const bool is_padded =
        !all_of(origins + first, origins + end, [](u8 origin) { return origin != DEFINED; });
    const auto is_harmless = [&](u8 origin) {
      return !(origin & COMPUTED) && (is_padded || (place.origins && origin == NEW_MEMORY));
    };
    bool is_kept = false;
    for (u64 at = first; at < end; ++at) {
      mark.origin = origins[at];
      if (!is_harmless(origins[at]) && !is_kept && !(is_kept = keep_as_scratch(w, lane, place + at, mark)))
        return report_undefined(w, lane, STORES_RESULT, mark);
      if (origins[at] && place.origins)
        place.origins[at] = is_harmless(origins[at]) ? NEW_MEMORY : origins[at] | COMPUTED;
    }
  }
}

}  // namespace

// The host writes to new arrays unseen, but then they hold no poison.
const u8* Place::undefined(u64 bytes) const {
  if (!origins) return nullptr;
  u8 any = 0, overwritten = 0;
  for (u64 byte = 0; byte < bytes; ++byte)
    any |= origins[byte], overwritten |= origins[byte] ? u8(~at[byte]) : 0;
  return any && !overwritten ? origins : nullptr;
}

void Place::note_read(const Accessor& by, u64 bytes) const {
  if (block) block->shadow.read(by, offset(), bytes);
  else if (is_contested) by.warp->launch->global.touch(*by.warp, by.stamp.access, run_of(*this, by, bytes));
}

void Place::write(const Accessor& by, u64 bytes, const u8* data, const u8* data_origins, Mark mark) const {
  Warp& w = *by.warp;
  if (block) block->shadow.write(by, offset(), bytes, data);
  if (is_global) store_global_origins(w, by.stamp.lane % LANES, *this, data_origins, bytes, mark);
  else if (data_origins && block) block->shadow.note_undefined(offset(), bytes, data_origins);
  else if (data_origins && origins) memcpy(origins, data_origins, bytes);
  else if (origins) memset(origins, DEFINED, bytes);
  if (is_global) w.launch->global.touch(w, by.stamp.access, run_of(*this, by, bytes), data);
  else memmove(at, data, bytes);
}

void Places::note_reads(Access access, u32 offset, u32 size) const {
  if (!size) size = bytes;
  if (contested) note_global(access, offset, size);
  if (!shared) return;
  Accessor by = w.accessor(access);
  if (is_together && access == Access::READ &&
      start.block->shadow.defer_reads(by, start.offset() + offset, spread, size))
    return;
  // Lanes often repeat the address of their neighbour, or of the lane four before.
  u32 of_neighbour = 0, of_fourth = 0;
  if (is_together && lanes == ALL_LANES) {
    i32 keys[LANES + 4] = {};
    copy_n(spread.distances, LANES, keys + 4);
    for (u32 lane = 0; lane < LANES; ++lane)
      of_neighbour |= u32(keys[lane + 4] == keys[lane + 3]) << lane,
          of_fourth |= u32(keys[lane + 4] == keys[lane]) << lane;
    of_neighbour &= ~1u, of_fourth &= ~15u;
  }
  const u32 repeated = of_neighbour >> 1 | of_fourth >> 4;
  FOR_LANES(lane, shared & ~of_neighbour & ~of_fourth) {
    Block& block = *(is_together ? start : apart[lane]).block;
    by.stamp.lane = has_lane(repeated, lane) ? SEVERAL_LANES + lane : lane;
    block.shadow.read(by, at[lane] - block.shared.data() + offset, size);
  }
}

void Places::note_global(Access access, u32 offset, u32 size, const u8* data) const {
  const bool is_alone = !(lanes & (lanes - 1));
  for (u32 left = data ? global : contested; left;) {
    const u32 first = first_lane(left), neighbours = __builtin_ctzll(~u64(left >> first));
    const auto count_with = [&](u32 step) {
      u32 count = 1;
      while (count < neighbours && at[first + count] == at[first] + count * step) ++count;
      return count;
    };
    u32 count = size != bytes ? 1 : shape == Spread::CONTIGUOUS ? neighbours : count_with(bytes);
    Run run{at[first] + offset, count * size, u8(first), u8(__builtin_ctz(size)), is_alone};
    if (count == 1) run.lane_bytes_log = Run::WHOLE_RUN;
    if (count == 1 && !data && (count = shape == Spread::UNIFORM ? neighbours : count_with(0)) > 1)
      run.lane += SEVERAL_LANES;
    w.block->cluster->changes +=
        w.launch->global.touch(w, access, run, data ? data + first * bytes : nullptr);
    left &= ~(low_bits(ALL_LANES, count) << first);
  }
}

bool Places::read_origins(u8* origins) const {
  if (is_together && !start.origins) return false;
  if (is_together && shape != Spread::SCATTERED) {
    u8 any = 0;
    for (i64 at = spread.lowest; at < i64(spread.highest) + bytes; ++at) any |= start.origins[at];
    if (!any) return false;
  }
  bool found = false;
  FOR_LANES(lane, lanes) {
    const Place place = (*this)[lane];
    u64 words[WIDEST / 8] = {};
    if (place.origins) copy_whole(words, place.origins, bytes);
    if (!(words[0] | words[1] | words[2] | words[3]) || !place.undefined(bytes)) continue;
    if (!exchange(found, true)) memset(origins, DEFINED, LANES * bytes);
    memcpy(origins + lane * bytes, words, bytes);
  }
  return found;
}

void Places::poll() const {
  u64 places = 0, values = 0;
  FOR_LANES(lane, lanes) {
    u64 value = 0;
    memcpy(&value, at[lane], min(bytes, 8u));
    places = 31 * places + u64(at[lane]), values = 31 * values + value;
  }
  w.poll(places, values, !shared);
}

void Places::leave_time(bool is_atomic) const {
  if (w.time_to_leave() > 1 && !w.current->has(ONE_BLOCK))
    FOR_LANES(lane, global) w.launch->global.leave_time(w, at[lane], bytes, is_atomic);
}

void Places::take_time(bool of_atomics) const {
  if (!w.current->has(ONE_BLOCK))
    FOR_LANES(lane, global) w.launch->global.take_time(w, at[lane], bytes, of_atomics);
}

void Places::store(Accessor by, const u8* data, const u8* origins, Mark mark) const {
  bool changed = false;
  FOR_LANES(lane, lanes & ~global) {
    if ((changed = memcmp(at[lane], data + lane * bytes, bytes))) break;
  }
  w.block->cluster->changes += changed;

  if (!is_together || origins) {
    FOR_LANES(lane, lanes) {
      const Place place = (*this)[lane];
      const u8* own = origins ? origins + lane * bytes : nullptr;
      by.stamp.lane = lane;
      if (place.is_global) store_global_origins(w, lane, place, own, bytes, mark);
      else place.write(by, bytes, data + lane * bytes, own);
    }
    store_strays(by, data);
  } else if (start.block) {
    start.block->shadow.store(by, start.offset(), spread, data);
  } else if (start.origins) {
    static const u8 NONE[WIDEST] = {};
    FOR_LANES(lane, lanes) {
      copy_whole(start.origins + (at[lane] - start.at), NONE, bytes);
      if (!global) copy_whole(at[lane], data + lane * bytes, bytes);
    }
  }
  if (global && by.stamp.access == Access::STRONG_WRITE) w.launch->global.publish(w, true);
  // A weak store by one lane is also how some kernels set a flag.
  if (by.stamp.access == Access::STRONG_WRITE || w.current->has(POLLS) || !(lanes & (lanes - 1)))
    leave_time(false);
  if (global) note_global(by.stamp.access, 0, bytes, data);
}

void release_flags(Warp& w) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  w.publish(w.block->cluster->flags);
}

void acquire_flags(Warp& w) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  w.knowledge.learn(w.block->cluster->flags), w.end_step();
}

void release_to_grid(Warp& w) {
  if (!w.current->has(ONE_BLOCK)) w.launch->global.publish(w, false);
}
