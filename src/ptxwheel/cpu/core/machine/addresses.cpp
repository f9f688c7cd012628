// From a kernel's addresses to the host's, for one lane or for a whole warp.
#include "machine/memory.hpp"

namespace {

const char* const SPACE_NAMES[] = {"generic", "global", "shared", "constant", "local", "parameter", "shared"};

inline Range global_range(Warp& w, u64 address, bool writes) {
  const Region* region = w.launch->region_at(address, writes);
  Region block;
  if (!region && find_in_heap(address, block)) region = &block;
  if (!region) return {{}, 0, 0, 0, 0, Space::GLOBAL};
  const i64 size = region->end - region->begin;
  return {{reinterpret_cast<u8*>(region->begin), nullptr, region->origins, true, region->writable != 0},
          region->begin,
          u64(size),
          0,
          size,
          Space::GLOBAL};
}

inline Range windowed_range(Warp& w, Space space, u32 address, bool writes) {
  const Space found = space_of(address);
  // A device function's parameters are in its local memory.
  const bool fits =
      space == found || space == Space::GENERIC || (space == Space::PARAM && found == Space::LOCAL);
  const Space meant = fits ? found : space;
  const Launch& launch = *w.launch;
  const auto read_only = [&](u8* data, u64 begin, u64 size) {
    return Range{{data}, begin, size, 0, writes ? -1 : i64(size), meant};
  };
  if (meant == Space::CONST)
    return read_only(launch.module.constant_space.data(), CONST_BASE, launch.module.constant_space_bytes);
  if (meant == Space::PARAM) return read_only(launch.parameters.data(), PARAM_BASE, launch.parameters.size());
  if (meant == Space::LOCAL) {
    const u32 size = w.frame->local_end();
    return {{w.local_memory(0), nullptr, w.local_origins(0)},
            LOCAL_BASE,
            size,
            0,
            size,
            meant,
            2 * w.local_bytes};
  }
  const u32 rank = address >> RANK_SHIFT;
  const List<Block*>& blocks = w.block->cluster->blocks;
  Block* block = space == Space::SHARED || rank >= blocks.size() ? w.block : blocks[rank];
  // An address without a rank, as compilers make by masking, is in the block's own memory.
  const u32 begin = (space == Space::SHARED && !rank ? 0 : block->rank << RANK_SHIFT) + SHARED_BASE;
  return {{block->shared.data(), block, block->shadow.origins()}, begin,        block->shared_bytes, 0,
          block->living_warps ? i64(block->shared_bytes) : -1,    Space::SHARED};
}

inline Range whole_range(Warp& w, Space space, u64 address, bool writes) {
  const bool global = space == Space::GLOBAL || (space == Space::GENERIC && !is_windowed(address));
  return global ? global_range(w, address, writes) : windowed_range(w, space, address, writes);
}

// What a device function was given: an array or a static shared variable. Anything else counts as a number.
// A pointer to the very start may be meant as the end of what lies before.
Root resolve_argument(const Warp& w, int lane, const Root& parameter) {
  const Launch& launch = *w.launch;
  u64 pointer;
  if (parameter.begin + 8 > w.frame->function->local_bytes) return {Space::PARAM};
  memcpy(&pointer, w.local_memory(lane) + w.frame->local_start + parameter.begin, 8);
  if (const Region* array = launch.region_at(pointer, false)) {
    const Region* before = launch.region_at(pointer - 1, false);
    return {Space::GLOBAL, NO_VARIABLE, (before ? before : array)->begin, array->end};
  }
  const u32 address = u32(pointer) - (w.block->rank << RANK_SHIFT);
  for (const Root& each : launch.module.shared_variables)
    if (const Root own = launch.resolve(each);
        is_windowed(pointer) && own.begin && address >= own.begin && address < own.end)
      return address == own.begin && address > SHARED_BASE
                 ? Root{own.space, NO_VARIABLE, SHARED_BASE, own.end}
                 : own;
  return {Space::PARAM};
}

// What the roots of an address span within a range.
struct Extent {
  i64 low = INT64_MAX, high = INT64_MIN;
  u32 variable = NO_VARIABLE;

  bool is_known() const { return low <= high; }
};

inline Extent extent_in(const Warp& w, int lane, const Range& range, u16 number) {
  Extent extent;
  if (!number) return extent;
  const Object& object = w.frame->function->objects[number - 1];
  bool may_leap = object.has_wide_offset;
  for (const Root* root = object.roots; root != object.roots + object.count; ++root) {
    const Root own =
        root->space == Space::GENERIC ? resolve_argument(w, lane, *root) : w.launch->resolve(*root);
    // It is only a number. Or, for a device function, it is a pointer to something that is not bounded here.
    if (own.space == Space::PARAM && root->space == Space::GENERIC && object.count > 1) return {};
    may_leap |= own.space == Space::PARAM;
    if (own.space == Space::PARAM) continue;
    if (own.space != range.space) return {};
    const u64 origin = own.space == Space::LOCAL    ? -u64(w.frame->local_start)
                       : own.space == Space::SHARED ? SHARED_BASE
                                                    : range.begin;
    extent = {min<i64>(extent.low, own.begin - origin), max<i64>(extent.high, own.end - origin),
              own.variable};
  }
  // Kernels do reach one allocation by its distance from another. An overrun only gets to one that touches.
  const bool is_elsewhere =
      range.space == Space::GLOBAL && range.size && (extent.high < 0 || extent.low > i64(range.size));
  return may_leap && is_elsewhere ? Extent{} : extent;
}

inline Range range_of(Warp& w, int lane, Space space, u64 address, bool writes, u16 object) {
  Range range = whole_range(w, space, address, writes);
  if (const Extent extent = extent_in(w, lane, range, object); extent.is_known())
    range.low = max(range.low, extent.low), range.high = min(range.high, extent.high);
  return range;
}

// Its `at` is null if the access is out of bounds.
Place find_place(Warp& w, int lane, Space space, u64 address, u64 bytes, bool writes, u16 object) {
  const Range range = range_of(w, lane, space, address, writes, object);
  const i64 offset = range.offset_of(address);
  return range.holds(offset, bytes) ? range.start + (offset + lane * range.lane_stride) : Place{};
}

[[gnu::noinline]] void recall(RecentAccess& recent, Warp& w, Space space, u64 address, bool writes,
                              u16 object, u64 key) {
  Range& range = recent.range = range_of(w, first_lane(recent.spread.lanes), space, address, writes, object);
  range.begin = address - range.offset_of(address);  // with any window
  // A frame ends, another block exits, the heap frees, and a device function gets other arguments.
  const bool lasts = range.space == Space::GLOBAL ? w.launch->region_at(address, writes) != nullptr
                                                  : range.space != Space::LOCAL &&
                                                        (!range.start.block || range.start.block == w.block);
  recent.key = lasts && !(object && w.frame->caller) ? key : 0;
}

[[gnu::noinline]] void measure(Spread& spread, const i32* distances, u32 lanes, u32 bytes) {
  const u32 first = first_lane(lanes);
  i32 lowest = 0, highest = 0;
  u32 bits = 0, skew = 0;
  for (u32 lane = 0; lane < LANES; ++lane) {
    const i32 distance = distances[lane];
    lowest = min(lowest, distance), highest = max(highest, distance), bits |= distance;
    skew |= distance ^ ((lane - first) * bytes & -(lanes >> lane & 1));
  }
  memcpy(spread.distances, distances, sizeof spread.distances);
  spread.lowest = lowest, spread.highest = highest, spread.lanes = lanes, spread.bytes = bytes,
  spread.logged_in = spread.repeats = spread.distinct_count = 0;
  spread.shape = bits & (bytes - 1)  ? Spread::MISALIGNED
                 : lowest == highest ? Spread::UNIFORM
                 : skew              ? Spread::SCATTERED
                                     : Spread::CONTIGUOUS;
}

const char* access_of(u64 bytes, bool writes) {
  return formatted("a %s of %llu bytes", writes ? "write" : "read", (unsigned long long)bytes);
}

[[noreturn, gnu::cold]] void report_bounds(Warp& w, int lane, Space space, u64 address, u64 bytes,
                                           bool writes, u16 object) {
  const Range range = whole_range(w, space, address, writes);
  const Extent extent = extent_in(w, lane, range, object);
  const char *const access = access_of(bytes, writes), *const where = SPACE_NAMES[int(range.space)];
  const long long offset = range.offset_of(address);
  if (range.start.block && !range.start.block->living_warps)
    w.fault("bounds", lane,
            formatted("it touches the shared memory of the cluster's block %u, which has exited",
                      range.start.block->rank));
  if (range.high < 0) w.fault("bounds", lane, formatted("it writes to %s memory, which is read-only", where));

  if (extent.variable != NO_VARIABLE) {
    const char* name = w.launch->module.variable_names[extent.variable].c_str();
    w.fault(
        "bounds", lane,
        formatted(
            "%s at byte %lld of %s in %s memory is out of bounds, as there are %lld bytes", access,
            offset - extent.low, range.space == Space::LOCAL ? "a variable" : formatted("`%s`", name), where,
            (long long)((range.space == Space::SHARED ? min<i64>(range.size, extent.high) : extent.high) -
                        extent.low)));
  }
  if (range.space != Space::GLOBAL)
    w.fault("bounds", lane,
            formatted("%s at byte %lld of %s memory is out of bounds, as there are %llu bytes", access,
                      offset, where, (unsigned long long)range.size));
  if (const char* place = place_in_heap(address))
    w.fault("bounds", lane, formatted("%s at %s is out of bounds", access, place));
  w.fault("bounds", lane,
          formatted("%s at %s%#llx is out of bounds in global memory", access,
                    address ? "" : "the null address ", (unsigned long long)address),
          nullptr, address, object);
}

void check_alignment(Warp& w, int lane, Space space, u64 address, u64 bytes, u32 alignment, bool writes,
                     u16 object) {
  if (!(address & (alignment - 1))) return;
  const bool global = space == Space::GLOBAL || (space == Space::GENERIC && !is_windowed(address));
  w.fault("alignment", lane,
          formatted("%s is misaligned: its address %#llx is not a multiple of %u", access_of(bytes, writes),
                    (unsigned long long)(global ? address : u32(address)), alignment),
          nullptr, global ? address : 0, object);
}

}  // namespace

Place locate(Warp& w, int lane, Space space, u64 address, u64 bytes, u32 alignment, bool writes, u16 object) {
  check_alignment(w, lane, space, address, bytes, alignment, writes, object);
  const Place place = find_place(w, lane, space, address, bytes, writes, object);
  if (!place.at) report_bounds(w, lane, space, address, bytes, writes, object);
  if (w.counts && place.is_global) w.counts[writes] += bytes;
  return place;
}

Places::Places(Warp& w, Space space, Operand base, i64 displacement, u32 lanes, u32 bytes, bool writes,
               int address)
    : w(w),
      lanes(lanes),
      bytes(bytes),
      recent(w.recent_access(base, address, lanes)),
      space(space),
      object(w.current->objects[address]) {
  if (!locate_together(base, displacement, writes)) locate_apart(base, displacement, writes);
  if (!w.counts) return;
  w.counts[writes] += bytes * __builtin_popcount(global);
  if (shared) count_bank_conflicts();
}

// The usual case, for all lanes at once. Whatever it declines goes the slow way, which also words the faults.
bool Places::locate_together(Operand base, i64 displacement, bool writes) {
  const u32 first = first_lane(lanes), active = lanes, size = bytes;
  alignas(64) i32 distances[LANES];
  u64 address;
  u32 differences = 0, far = 0;
  if (base.bytes == 4 || space == Space::SHARED) {
    if (base.bytes == 4) copy_n(w.lanes_of<u32>(base), LANES, distances);
    else copy_n(w.lanes_of<u64>(base), LANES, distances);
    const u32 own = w.get(base, first);
    for (u32 lane = 0; lane < LANES; ++lane) distances[lane] -= own;
    address = u32(own + displacement);
  } else {
    const u64 *given = w.lanes_of<u64>(base), own = given[first];
    for (u32 lane = 0; lane < LANES; ++lane) {
      const u64 distance = given[lane] - own;
      distances[lane] = distance, far |= u32((distance + (1u << 31)) >> 32) & -(active >> lane & 1);
    }
    address = own + displacement;
  }
  if (active != ALL_LANES)
    for (u32 lane = 0; lane < LANES; ++lane) distances[lane] &= -(active >> lane & 1);
  for (u32 lane = 0; lane < LANES; ++lane) differences |= distances[lane] ^ spread.distances[lane];
  if (differences || spread.lanes != active || spread.bytes != size) measure(spread, distances, active, size);

  if (far || spread.shape == Spread::MISALIGNED || address & (size - 1)) return false;
  const Range& range = recent.range;
  const u64 key = RecentAccess::key_of(w.frame->function, object, space, writes);
  if (!recent.serves(key) || !recent.holds(address)) {
    recall(recent, w, space, address, writes, object, key);
    if (!recent.holds(address)) return false;
  }
  const i64 offset = address - range.begin;
  is_together = true, start = range.start + (offset + first * range.lane_stride);
  u8* const origin = start.at;
  if (const u32 stride = range.lane_stride) {
    for (u32 lane = 0; lane < LANES; ++lane)
      at[lane] = origin + (distances[lane] + i32((lane - first) * stride));
  } else {
    for (u32 lane = 0; lane < LANES; ++lane) at[lane] = origin + distances[lane];
    if ((shape = spread.shape) == Spread::CONTIGUOUS && start.is_global) prefetch_next(origin, size * LANES);
  }
  shared = start.block ? lanes : 0, global = start.is_global ? lanes : 0,
  contested = start.is_contested ? lanes : 0;
  return true;
}

void Places::locate_apart(Operand base, i64 displacement, bool writes) {
  FOR_LANES(lane, lanes) {
    const u64 given = w.get(base, lane) + displacement,
              address = addresses[lane] = base.bytes == 4 ? u32(given) : given;
    check_alignment(w, lane, space, address, bytes, bytes, writes, object);
    Place& place = apart[lane] = find_place(w, lane, space, address, bytes, writes, object);
    if (!place.at) {
      if (!w.is_suppressed()) report_bounds(w, lane, space, address, bytes, writes, object);
      place.at = copies[lane], strays |= 1u << lane;
      for (u32 byte = 0; byte < bytes; ++byte) {
        const u8* inside = find_place(w, lane, space, address + byte, 1, false, object).at;
        copies[lane][byte] = inside ? *inside : 0;
      }
    }
    at[lane] = place.at;
    shared |= u32(place.block != nullptr) << lane, global |= u32(place.is_global) << lane;
    contested |= u32(place.is_contested) << lane;
  }
}

void Places::store_strays(Accessor by, const u8* data) const {
  FOR_LANES(lane, strays)
    for (u32 byte = 0; byte < bytes; ++byte)
      if (const Place inside = find_place(w, lane, space, addresses[lane] + byte, 1, true, object); inside.at)
        by.stamp.lane = lane, inside.write(by, 1, data + lane * bytes + byte);
}

// Each pass serves one word from each of 32 banks, to a group of lanes that wants 128 bytes at most.
void Places::count_bank_conflicts() const {
  const u32 words = max(bytes / 4, 1u), group = LANES / words;
  for (u32 first = 0; first < LANES; first += group) {
    u32 seen[LANES], distinct = 0, passes = 1;
    u8 per_bank[32] = {};
    FOR_LANES(lane, shared & low_bits(ALL_LANES, group) << first) {
      const u32 word = (*this)[lane].offset() / 4;
      if (!all_of(seen, seen + distinct, [&](u32 other) { return other != word; })) continue;
      seen[distinct++] = word;
      passes = max<u32>(passes, ++per_bank[word % 32]);
    }
    w.counts[3 + 2 * w.current->index] += passes - 1;
  }
}
