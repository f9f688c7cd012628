#include "machine/memory.hpp"

namespace {

Run run_of(const Place& place, const Accessor& by, u64 bytes) {
  const bool is_bulk = by.stamp.access == Access::ASYNC_READ || by.stamp.access == Access::ASYNC_WRITE;
  return {place.at, bytes, is_bulk ? ANY_LANE : by.stamp.lane, Run::WHOLE_RUN};
}

// Global memory is where results go. Two kinds of copy are harmless there: of padding beside defined bytes,
// and from one new allocation to another. Returns the origins that the bytes then have.
const u8* check_result(Warp& w, int lane, const Place& place, const u8* origins, u64 bytes, Mark mark) {
  for (u64 first = 0; first < bytes; first += Places::WIDEST) {
    const u8 *const begin = origins + first, *const end = origins + min<u64>(first + Places::WIDEST, bytes);
    const bool is_padded = !all_of(begin, end, [](u8 origin) { return origin != DEFINED; });
    for (const u8* origin = begin; origin != end; ++origin)
      if (*origin & COMPUTED || (!is_padded && !(place.origins && *origin == NEW_MEMORY)))
        return report_undefined(w, lane, "it stores an undefined value as a result",
                                {*origin, mark.instruction}),
               nullptr;
  }
  return origins;
}

void set_origins(const Place& place, const u8* origins, u64 bytes) {
  // Padding in global memory may be copied on like the rest of a new allocation.
  for (u64 at = 0; at < bytes; ++at)
    place.origins[at] = !origins ? DEFINED : origins[at] && place.is_global ? NEW_MEMORY : origins[at];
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
  if (is_global && data_origins)
    data_origins = check_result(w, by.stamp.lane % LANES, *this, data_origins, bytes, mark);
  if (block) block->shadow.write(by, offset(), bytes, data);
  if (block && data_origins) block->shadow.note_undefined(offset(), bytes, data_origins);
  else if (origins && !block) set_origins(*this, data_origins, bytes);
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
      if (!place.is_global) place.write(by, bytes, data + lane * bytes, own);
      else if (own) own = check_result(w, lane, place, own, bytes, mark);
      if (place.is_global && place.origins) set_origins(place, own, bytes);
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
  if (!w.current->has(ONE_BLOCK)) w.launch->global.publish(w);
}
