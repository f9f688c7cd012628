#include "machine/memory.hpp"

namespace {

const char* const SPACE_NAMES[] = {"generic", "global", "shared", "constant", "local", "parameter", "shared"};

bool holds(const Region& region, u64 address, u64 bytes) {
  return address >= region.begin && address < region.end && bytes <= region.end - address;
}

const char* access_of(u64 bytes, bool writes) {
  return formatted("a %s of %llu bytes", writes ? "write" : "read", (unsigned long long)bytes);
}

void find_region(Warp& w, int lane, u64 address, u64 bytes, bool writes) {
  const List<Region>& regions = w.launch->regions[writes];
  const Region* after = regions.begin();
  for (size_t left = regions.size(); left;)
    if (const size_t half = left / 2; after[half].begin <= address) after += half + 1, left -= half + 1;
    else left = half;
  if (after != regions.begin() && holds(after[-1], address, bytes)) {
    w.last_region[writes] = after[-1];
  } else if (Region block; !find_in_heap(address, block) || !holds(block, address, bytes)) {
    w.fault("bounds", lane,
            formatted("%s at %s%#llx is out of bounds in global memory", access_of(bytes, writes),
                      address ? "" : "the null address ", (unsigned long long)address),
            nullptr, address);
  }
}

Place locate_windowed(Warp& w, int lane, Space space, u32 address, u64 bytes, bool writes) {
  const Space found = space_of(address);
  // A device function's parameters are in its local memory.
  const bool fits = space == found || space == Space::GENERIC ||
                    (space == Space::SHARED && found == Space::CLUSTER) ||
                    (space == Space::PARAM && found == Space::LOCAL);
  const Space meant = fits ? found : space;
  Block* block = nullptr;
  u8* data = nullptr;
  u64 size = 0;
  i64 offset = i32(address - (meant == Space::CONST   ? CONST_BASE
                              : meant == Space::LOCAL ? LOCAL_BASE
                                                      : PARAM_BASE));
  if (meant == Space::CONST) {
    data = w.launch->module.constant_space.data(), size = w.launch->module.constant_space_bytes;
  } else if (meant == Space::LOCAL) {
    data = w.local[lane].data(), size = min<u64>(w.frame->local_end(), w.local[lane].size());
  } else if (meant == Space::PARAM) {
    data = w.launch->parameters.data(), size = w.launch->parameters.size();
  } else {
    const u32 rank = address >> RANK_SHIFT;
    const List<Block*>& blocks = w.block->cluster->blocks;
    block = space == Space::SHARED || rank >= blocks.size() ? w.block : blocks[rank];
    data = block->shared.data(), size = block->shared_bytes;
    // An address without a rank, as compilers make by masking, is in the block's own memory.
    offset = i32(address - (space == Space::SHARED && !rank ? 0 : block->rank << RANK_SHIFT) - SHARED_BASE);
    if (!block->living_warps)
      w.fault("bounds", lane,
              formatted("it touches the shared memory of the cluster's block %u, which has exited", rank));
  }
  if (offset < 0 || bytes > size || u64(offset) > size - bytes)
    w.fault("bounds", lane,
            formatted("%s at byte %lld of %s memory is out of bounds, as there are %llu bytes",
                      access_of(bytes, writes), (long long)offset, SPACE_NAMES[int(meant)],
                      (unsigned long long)size));
  if (writes && (meant == Space::CONST || meant == Space::PARAM))
    w.fault("bounds", lane, formatted("it writes to %s memory, which is read-only", SPACE_NAMES[int(meant)]));
  return {data + offset, block};
}

}  // namespace

Place locate(Warp& w, int lane, Space space, u64 address, u64 bytes, u32 alignment, bool writes) {
  const bool global = space == Space::GLOBAL || (space == Space::GENERIC && !is_windowed(address));
  if (address & (alignment - 1))
    w.fault("alignment", lane,
            formatted("%s is misaligned: its address %#llx is not a multiple of %u", access_of(bytes, writes),
                      (unsigned long long)(global ? address : u32(address)), alignment),
            nullptr, global ? address : 0);
  if (!global) return locate_windowed(w, lane, space, address, bytes, writes);
  if (!holds(w.last_region[writes], address, bytes)) find_region(w, lane, address, bytes, writes);
  if (w.counts) w.counts[writes] += bytes;
  return {reinterpret_cast<u8*>(address), nullptr};
}

Places::Places(Warp& w, Space space, Operand base, i64 displacement, u32 lanes, u32 bytes, bool writes)
    : w(w), lanes(lanes), bytes(bytes) {
  u64 addresses[LANES];
  if (base.bytes == 4)
    for (int lane = 0; lane < LANES; ++lane)
      addresses[lane] = u32(w.lanes_of<u32>(base)[lane] + displacement);
  else
    for (int lane = 0; lane < LANES; ++lane) addresses[lane] = w.lanes_of<u64>(base)[lane] + displacement;
  const int first = first_lane(lanes);
  if (lanes != ALL_LANES)
    FOR_LANES(lane, ~lanes) addresses[lane] = addresses[first];

  if (space != Space::SHARED || !locate_own_shared(addresses)) {
    u64 differences = 0;
    for (int lane = 0; lane < LANES; ++lane) differences |= addresses[lane] ^ addresses[0];
    uniform =
        !differences && (space == Space::CONST || (space == Space::PARAM && u32(addresses[0]) < LOCAL_BASE));
    FOR_LANES(lane, uniform ? 1u << first : lanes) {
      const Place place = locate(w, lane, space, addresses[lane], bytes, bytes, writes);
      at[lane] = place.at, blocks[lane] = place.block;
      shared |= u32(place.block != nullptr) << lane;
    }
    if (uniform) fill_n(at, LANES, at[first]);
  }
  if (w.counts && shared) count_bank_conflicts();
}

// The usual case, for all lanes at once. Whatever it declines goes the slow way, which also words the faults.
bool Places::locate_own_shared(const u64* addresses) {
  const u32 start = (w.block->rank << RANK_SHIFT) + SHARED_BASE;
  u8* const memory = w.block->shared.data();
  u32 highest = 0, bits = 0;
  for (int lane = 0; lane < LANES; ++lane) {
    const u32 offset = u32(addresses[lane]) - start;
    highest = max(highest, offset), bits |= offset;
    at[lane] = memory + offset;
  }
  if (bits & (bytes - 1) || u64(highest) + bytes > w.block->shared_bytes) return false;
  fill_n(blocks, LANES, w.block);
  shared = lanes;
  return true;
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

void Places::note_reads(Access access, u32 offset, u32 size) const {
  if (!shared) return;
  // Lanes often repeat the address of their neighbour, or of the lane four before.
  u32 of_neighbour = 0, of_fourth = 0;
  if (shared == ALL_LANES) {
    u32 keys[LANES + 4] = {};
    for (int lane = 0; lane < LANES; ++lane) keys[lane + 4] = u64(at[lane]);
    for (u32 lane = 0; lane < LANES; ++lane)
      of_neighbour |= u32(keys[lane + 4] == keys[lane + 3]) << lane,
          of_fourth |= u32(keys[lane + 4] == keys[lane]) << lane;
  }
  const u32 repeats = (of_neighbour & ~1u) | (of_fourth & ~15u),
            repeated = of_neighbour >> 1 | of_fourth >> 4;
  Accessor by = w.accessor(access);
  FOR_LANES(lane, shared & ~repeats) {
    Shadow& shadow = blocks[lane]->shadow;
    by.stamp.lane = has_lane(repeated, lane) ? SEVERAL_LANES + lane : lane;
    shadow.read(by, at[lane] - blocks[lane]->shared.data() + offset, size ? size : bytes);
  }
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

void Places::store(Accessor by, const u8* data, u32 stride) const {
  bool changed = false;
  FOR_LANES(lane, lanes) {
    const u8* own = data + lane * stride;
    by.stamp.lane = lane;
    if (has_lane(shared, lane)) blocks[lane]->shadow.write(by, (*this)[lane].offset(), bytes, own);
    changed = changed || memcmp(at[lane], own, bytes);
    // A flag must reach other host threads whole.
    if (bytes == 4) memcpy(at[lane], own, 4);
    else if (bytes == 8) memcpy(at[lane], own, 8);
    else if (bytes == 16) memcpy(at[lane], own, 16);
    else memcpy(at[lane], own, bytes);
  }
  w.block->cluster->changes += changed;
}

void release_flags(Warp& w) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  w.publish(w.block->cluster->flags);
}

void acquire_flags(Warp& w) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  w.knowledge.learn(w.block->cluster->flags), w.end_step();
}
