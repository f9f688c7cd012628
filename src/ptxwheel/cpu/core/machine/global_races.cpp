#include "machine/machine.hpp"

namespace {

using Bytes128 = unsigned __int128;  // a bit for each byte of a line

constexpr u32 LINE_BYTES = 128, LINES_PER_PAGE = 64, PAGE_BYTES = LINE_BYTES * LINES_PER_PAGE;
// On later pages, the pieces of a line that a warp touches in one step share a record, to save memory.
constexpr u32 EXACT_PAGES = 64;

// An idle write left memory as it was, so no read can tell whether it came before or after.
enum Use : u8 { READS, UPDATES, WRITES, WRITES_IDLY };

// For each use, the earlier ones that must be in order with it.
constexpr u8 CONFLICTS[] = {
    1 << UPDATES | 1 << WRITES,
    1 << READS | 1 << WRITES | 1 << WRITES_IDLY,
    1 << READS | 1 << UPDATES | 1 << WRITES | 1 << WRITES_IDLY,
    0,
};

// One run's use of one line. A warp's usual access makes one record, which is a quarter of the data's size.
struct Record {
  Bytes128 bytes;
  u32 cluster, step;
  u64 instruction : 25, use : 2, is_merged : 1, lane_bytes_log : 3, warp : 9;
  u64 next : 16;       // the line's next record, counted from 1
  i64 first_lane : 8;  // the lane that the line's first byte would have

  int lane_at(int byte) const { return first_lane + (byte >> lane_bytes_log); }
};

// The use that is being checked. Copying a Record just after setting its bit fields would stall the host.
struct Current {
  Bytes128 bytes;
  u32 cluster, step, instruction, warp, lane_bytes_log;
  int first_lane;
  Use use;

  int lane_at(int byte) const { return first_lane + (byte >> lane_bytes_log); }
};

Bytes128 bytes_from(u32 first, u32 count) { return ~Bytes128(0) >> (LINE_BYTES - count) << first; }
int first_byte(Bytes128 bytes) {
  return u64(bytes) ? __builtin_ctzll(u64(bytes)) : 64 + __builtin_ctzll(u64(bytes >> 64));
}

// Later steps come first, so that the entry at or below a step's key is the first one that covers it.
u64 key_of(u32 cluster, u32 warp, u32 step) { return u64(cluster) << 41 | u64(warp) << 32 | ~step; }

}  // namespace

struct GlobalShadow::Page {
  u64 number;
  Page* next;
  bool locked, merges;
  u16 unused, lines[LINES_PER_PAGE];  // the first record of each list, counted from 1
  List<Record> records;

  void add(u16& line, const Current& own, Bytes128 bytes, Use use) {
    const u16 next = line;
    if (unused) line = unused, unused = records[unused - 1].next;
    else records.push_back({}), line = records.size();
    records[line - 1] = {bytes, own.cluster,        own.step, own.instruction, use,
                         false, own.lane_bytes_log, own.warp, next,            own.first_lane};
  }
};

// Compares one use of a line with the earlier ones, and records it.
class GlobalShadow::Visit {
 public:
  Visit(GlobalShadow& shadow, Warp& w, bool is_alone) : shadow(shadow), w(w), is_alone(is_alone) {}

  Current own;
  Record rival{};
  int byte;  // where they race, if `rival` has bytes

  void run(Page& page, u8* line, const u8* data) {
    u16& head = page.lines[u64(line) / LINE_BYTES % LINES_PER_PAGE];
    // Two unordered uses of a kind are witnesses enough for a byte.
    Bytes128 once = 0, twice = 0, agreed = 0;
    Record *previous = nullptr, *alike = nullptr;
    for (u32 index = head; index;) {
      Record& earlier = page.records[index - 1];
      const u32 next = earlier.next;
      if (const Bytes128 common = earlier.bytes & own.bytes) {
        if (CONFLICTS[own.use] >> earlier.use & 1 && !is_ordered(earlier, common)) {
          if (const Bytes128 changed = data ? differing(common, line, data) : common)
            rival = earlier, byte = first_byte(changed);
          else agreed |= common;
        }
        if (own.use == WRITES || (own.use == WRITES_IDLY && earlier.use >= WRITES)) earlier.bytes &= ~common;
        else if (earlier.use == own.use && is_replaced(earlier, common)) earlier.bytes &= ~common;
        else if (earlier.use == own.use) twice |= once & common, once |= common;
      }
      if (earlier.bytes) {
        previous = &earlier;
        if (page.merges && earlier.use == own.use && is_same_step(earlier)) alike = &earlier;
      } else {
        if (previous) previous->next = next;
        else head = next;
        earlier.next = exchange(page.unused, index);
      }
      index = next;
    }
    const Bytes128 added = own.bytes & ~twice & ~agreed;
    if (added && alike) {
      alike->bytes |= added, alike->is_merged |= alike->instruction != own.instruction;
      alike->first_lane = ANY_LANE, alike->lane_bytes_log = Run::WHOLE_RUN;
    } else if (added) {
      page.add(head, own, added, own.use);
    }
    if (agreed) page.add(head, own, agreed, WRITES_IDLY);
  }

  [[gnu::cold]] void report(u8* line) const {
    const Launch& launch = *w.launch;
    const Instruction& other = *launch.module.instructions[rival.instruction];
    if (w.is_suppressed(&other)) return;
    const u32 warps = w.block->warp_count, warp = rival.warp % warps, lane = rival.lane_at(byte);
    const char* who =
        lane >= SEVERAL_LANES ? formatted("warp %u", warp) : formatted("thread %u", warp * LANES + lane);
    const char* why =
        rival.warp == own.warp ? "there is no __syncwarp() or barrier since" : "no barrier orders it with";
    if (rival.cluster != own.cluster || rival.warp / warps != w.block->rank) {
      u32 block[3];
      launch.block_index(rival.cluster, rival.warp / warps, block);
      who = formatted("%s of block (%u, %u, %u)", who, block[0], block[1], block[2]);
      why = "no grid-wide barrier, or fence and flag, orders it with";
    }
    w.fault("race", own.lane_at(byte) % LANES,
            formatted("it %s global memory in a race: %s the %s of %s by %s`%s`",
                      own.use >= UPDATES ? "writes" : "reads", why, rival.use >= UPDATES ? "write" : "read",
                      who, rival.is_merged ? "an instruction such as " : "",
                      launch.module.opcodes[other.opcode].c_str()),
            &other, u64(line) + byte, w.current->space <= Space::GLOBAL ? w.current->objects[0] : 0);
  }

 private:
  GlobalShadow& shadow;
  Warp& w;
  const bool is_alone;

  bool is_same_step(const Record& earlier) const {
    return earlier.cluster == own.cluster && earlier.warp == own.warp && earlier.step == own.step;
  }

  bool is_same_lane(const Record& earlier, Bytes128 common) const {
    const int byte = first_byte(common), theirs = earlier.lane_at(byte), mine = own.lane_at(byte);
    return (theirs == mine && (own.use < UPDATES || mine < SEVERAL_LANES)) || max(theirs, mine) == ANY_LANE;
  }

  bool is_known(const Record& earlier) const {
    if (earlier.cluster == own.cluster && earlier.step <= w.knowledge.of(earlier.warp * AGENTS_PER_WARP))
      return true;
    if (!w.knowledge.horizon) return false;
    // A flag's own updates come after the fence that they speak for.
    if (earlier.use == UPDATES) return true;
    const u64 key = key_of(earlier.cluster, earlier.warp, earlier.step);
    SpinLock::Holder hold(shadow.lock);
    return !all_of(shadow.publications, shadow.publications + 1 + (earlier.use == READS),
                   [&](const SortedMap& times) {
                     const auto* found = times.at_most(key);
                     return !found || found->key >> 32 != key >> 32 || found->value > w.knowledge.horizon;
                   });
  }

  bool is_ordered(const Record& earlier, Bytes128 common) const {
    if (!is_same_step(earlier)) return is_known(earlier);
    // Lanes that read one address get it by one request, which is over before one of them can replace it.
    const bool was_broadcast = earlier.use == READS && earlier.lane_at(0) >= SEVERAL_LANES;
    return w.lockstep || is_same_lane(earlier, common) || (was_broadcast && is_alone);
  }

  bool is_replaced(const Record& earlier, Bytes128 common) const {
    return is_same_step(earlier) ? is_same_lane(earlier, common) : is_known(earlier);
  }

  // `data` is placed as the line is.
  static Bytes128 differing(Bytes128 bytes, const u8* line, const u8* data) {
    for (Bytes128 left = bytes; left; left &= left - 1)
      if (const int byte = first_byte(left); line[byte] == data[byte]) bytes &= ~(Bytes128(1) << byte);
    return bytes;
  }
};

GlobalShadow::GlobalShadow(u64 expected_bytes) {
  for (bucket_bits = 4; bucket_bits < 20 && u64(PAGE_BYTES) << bucket_bits < expected_bytes;) ++bucket_bits;
  buckets.reserve(size_t(1) << bucket_bits);
}

GlobalShadow::~GlobalShadow() {
  for (size_t bucket = 0; bucket < size_t(1) << bucket_bits; ++bucket)
    for (Page* page = buckets[bucket]; page;) Owned<Page>::destroy(exchange(page, page->next));
}

GlobalShadow::Page& GlobalShadow::page_of(u64 address) {
  const u64 number = address / PAGE_BYTES;
  Page*& bucket = buckets[number * 0x9E3779B97F4A7C15 >> (64 - bucket_bits)];
  for (Page* first = __atomic_load_n(&bucket, __ATOMIC_ACQUIRE);;) {
    for (Page* page = first; page; page = page->next)
      if (page->number == number) return *page;
    Owned<Page> made = Owned<Page>::make();
    made->number = number, made->next = first;
    made->merges = __atomic_fetch_add(&page_count, 1, __ATOMIC_RELAXED) >= EXACT_PAGES;
    made->records.resize(LINES_PER_PAGE), made->records.clear();
    if (__atomic_compare_exchange_n(&bucket, &first, made.get(), false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
      return *made.release();
  }
}

bool GlobalShadow::touch(Warp& w, Access access, const Run& run, const u8* data) {
  if (access == Access::STRONG_READ) return false;  // it may poll a flag, however that is written
  const Use use = access == Access::STRONG_WRITE ? UPDATES : access >= Access::WRITE ? WRITES : READS;
  Visit visit(*this, w, run.is_alone);
  Current& own = visit.own;
  own.cluster = w.block->cluster->number, own.step = w.last_global_step[0] = w.step();
  if (use == READS) w.last_global_step[1] = own.step;
  own.instruction = w.current->index, own.warp = w.agent / AGENTS_PER_WARP;
  own.lane_bytes_log = run.lane_bytes_log;
  bool changed = false;
  for (u64 done = 0; done < run.bytes;) {
    u8* const at = run.at + done;
    const u32 first = u64(at) % LINE_BYTES, count = min<u64>(run.bytes - done, LINE_BYTES - first);
    own.bytes = bytes_from(first, count);
    own.first_lane =
        run.lane + (run.lane_bytes_log == Run::WHOLE_RUN ? 0 : (i64(done) - first) >> run.lane_bytes_log);
    Page& page = page_of(u64(at));
    while (__atomic_test_and_set(&page.locked, __ATOMIC_ACQUIRE)) {
      // A worker that ran out of memory has left it locked.
      if (__atomic_load_n(&w.launch->cancelled, __ATOMIC_RELAXED)) return false;
      yield_thread();
    }
    const bool differs = data && (count >= 4 && memcmp(at, data + done, 4) || memcmp(at, data + done, count));
    own.use = use == WRITES && data && !differs ? WRITES_IDLY : use;
    visit.run(page, at - first, data && use == WRITES ? data + done - first : nullptr);
    if (differs) copy_whole(at, data + done, count), changed = true;
    __atomic_clear(&page.locked, __ATOMIC_RELEASE);
    if (visit.rival.bytes) visit.report(at - first), visit.rival.bytes = 0;
    done += count;
  }
  return changed;
}

void GlobalShadow::publish(Warp& w, bool only_reads) {
  if (!only_reads) w.end_step();  // a strong access has already begun a step
  Cluster& cluster = *w.block->cluster;
  SortedMap& times = publications[only_reads];
  for (Warp* other : cluster.warps) {
    const u32 step = min(w.knowledge.of(other->agent), other->last_global_step[only_reads]);
    if (step <= max(other->published_step[0], other->published_step[only_reads])) continue;
    other->published_step[only_reads] = step;
    const u64 key = key_of(cluster.number, other->agent / AGENTS_PER_WARP, step);
    SpinLock::Holder hold(lock);
    if (!times.find(key)) times.insert(key, cluster.published_at = ++clock);
  }
}

void GlobalShadow::leave_time(const Warp& w, const u8* flag, u32 bytes, bool is_atomic) {
  const u32 time = w.time_to_leave();
  for (u64 word = u64(flag) / 4; 4 * word < u64(flag) + bytes; ++word) {
    u32* const left = &flag_times[is_atomic][word % count_of(flag_times[0])];
    for (u32 old = 0; old < time && !__atomic_compare_exchange_n(left, &old, time, true, __ATOMIC_SEQ_CST,
                                                                 __ATOMIC_SEQ_CST);) {
    }
  }
}

void GlobalShadow::take_time(Warp& w, const u8* flag, u32 bytes, bool of_atomics) {
  u32& horizon = w.knowledge.horizon = max(w.knowledge.horizon, 1u);
  for (u64 word = u64(flag) / 4; 4 * word < u64(flag) + bytes; ++word)
    horizon = max(horizon,
                  __atomic_load_n(&flag_times[of_atomics][word % count_of(flag_times[0])], __ATOMIC_SEQ_CST));
}
