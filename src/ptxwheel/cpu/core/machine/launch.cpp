// Deals a launch's clusters to workers, one for each host thread. A worker runs one cluster at a time, and
// takes on more only while those that it has are waiting for blocks that have not started.
#include "machine/machine.hpp"

#ifdef _WIN32  // windows.h is slow to compile
extern "C" int QueryPerformanceCounter(i64*), QueryPerformanceFrequency(i64*), SwitchToThread();
#else
#include <sched.h>
#include <time.h>
#endif

namespace {

// A launch that is stuck may still be waiting for the host to write a flag.
constexpr u64 PATIENCE_NANOSECONDS = 4'000'000'000;

// Clusters keep their buffers for the next launch, since fresh pages would cost a small one more than its
// work.
constexpr size_t MOST_SPARE_CLUSTERS = 16;
SpinLock spare_lock;
Cluster* spare_clusters[MOST_SPARE_CLUSTERS];  // never destroyed, as a launch may outlive the destructors
size_t spare_count;

Owned<Cluster> new_cluster() {
  SpinLock::Holder hold(spare_lock);
  return spare_count ? Owned<Cluster>(spare_clusters[--spare_count]) : Owned<Cluster>::make();
}

void retire(Owned<Cluster> cluster) {
  SpinLock::Holder hold(spare_lock);
  if (spare_count < MOST_SPARE_CLUSTERS) spare_clusters[spare_count++] = cluster.release();
}

// Regions that only touch stay apart, so that no access can straddle two arrays.
void merge_overlaps(List<Region>& regions) {
  sort_by_first_word(regions.data(), regions.size(), sizeof(Region));
  size_t kept = 0;
  for (const Region region : regions)
    if (kept && region.begin < regions[kept - 1].end) {
      Region& whole = regions[kept - 1];
      // A new allocation keeps its origins as long as the others are only views of it.
      if (region.end > whole.end) whole.origins = nullptr;
      if (!whole.origins) whole.is_scratch |= region.is_scratch;
      if (region.origins && region.begin == whole.begin && region.end >= whole.end)
        whole.origins = region.origins, whole.is_scratch = region.is_scratch;
      whole.end = max(whole.end, region.end), whole.writable |= region.writable;
    } else {
      regions[kept++] = region;
    }
  regions.resize(kept);
}

u64 writable_bytes(const Request& request) {
  u64 bytes = 0;
  for (const Region* each = request.regions; each != request.regions + request.region_count; ++each)
    bytes += each->writable ? each->end - each->begin : 0;
  // A small grid touches little of a large array, as a rule.
  return min(bytes, u64(request.grid[0]) * request.grid[1] * request.grid[2] << 24);
}

u64 launches;

}  // namespace

#ifdef _WIN32
u64 nanoseconds() {
  i64 ticks, per_second;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
  return ticks / per_second * 1'000'000'000 + ticks % per_second * 1'000'000'000 / per_second;
}

void yield_thread() { SwitchToThread(); }
#else
u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return u64(now.tv_sec) * 1'000'000'000 + now.tv_nsec;
}

void yield_thread() { sched_yield(); }
#endif

Launch::Launch(const Module& module, const Function& kernel, const Request& request)
    : module(module),
      kernel(kernel),
      request(request),
      global(writable_bytes(request)),
      serial(__atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED)) {
  suppressed_lines.append(request.suppressed_lines, request.suppressed_count);
  parameters.append(request.parameters, request.parameter_bytes);
  regions[0].append(request.regions, request.region_count);
  regions[0].append(module.regions.data(), module.regions.size());
  regions[0].push_back({u64(grid_workspace), u64(grid_workspace) + sizeof grid_workspace, true});
  for (const Region& region : regions[0])
    if (region.writable) regions[1].push_back(region);
  merge_overlaps(regions[0]), merge_overlaps(regions[1]);
  find_arguments(), find_written_regions();
  threads = request.block[0] * request.block[1] * request.block[2];
  blocks_per_cluster = request.cluster[0] * request.cluster[1] * request.cluster[2];
  cluster_count = u64(request.grid[0]) * request.grid[1] * request.grid[2] / blocks_per_cluster;
}

void Launch::find_arguments() {
  const u64* const words = reinterpret_cast<const u64*>(parameters.data());
  arguments.resize(parameters.size() / 8);
  for (size_t index = 0; index < arguments.size(); ++index) {
    const u64 pointer = words[index];
    const Region *own = region_at(pointer, false), *before = region_at(pointer - 1, false);
    if (!own && !before) continue;
    arguments[index] = *(own ? own : before);
    if (!own || !before || own == before) continue;
    // Where one array ends and the next begins, a pointer that is given twice is also the first one's end.
    for (size_t other = 0; other < arguments.size(); ++other)
      if (other != index && words[other] == pointer) arguments[index].begin = before->begin;
  }
}

// Reads of the other regions can race with nothing, and need no record.
void Launch::find_written_regions() {
  List<bool> written(regions[0].size());
  for (const u16 number : kernel.written_objects) {
    if (!number) return;
    const Object& object = kernel.objects[number - 1];
    Root span{Space::PARAM, 0, ~u64(0), 0};
    for (const Root* each = object.roots; each != object.roots + object.count; ++each)
      if (const Root root = resolve(*each); root.space != Space::PARAM) {
        if (span.space != Space::PARAM && span.space != root.space) return;
        span = {root.space, 0, min(span.begin, root.begin), max(span.end, root.end)};
      }
    for (size_t index = 0; index < written.size() && span.space == Space::GLOBAL; ++index)
      written[index] |= regions[0][index].begin < span.end && span.begin < regions[0][index].end;
  }
  for (size_t index = 0; index < written.size(); ++index) regions[0][index].writable &= written[index];
}

void Launch::block_index(u64 cluster, u32 rank, u32 (&index)[3]) const {
  for (int axis = 0; axis < 3; ++axis) {
    const u32 size = request.cluster[axis], along = request.grid[axis] / size;
    index[axis] = cluster % along * size + rank % size, cluster /= along, rank /= size;
  }
}

Launch::~Launch() {
  for (const auto& worker : workers)
    for (auto& cluster : worker->resident) retire(move(cluster));
}

void Launch::fail(const Problem& found) {
  SpinLock::Holder hold(lock);
  const bool explains = suspected_at && (!strcmp(found.kind, "race") || !strcmp(found.kind, "async"));
  if (!exchange(failed, true) || (explains && !cancelled)) problem = found;
  __atomic_store_n(&cancelled, true, __ATOMIC_RELAXED);
}

// Where a barrier is missing, the reader may just have run before the writer. Then the race is the better
// report, so the launch gets a little time to come to it.
void Launch::suspect(const Problem& found) {
  SpinLock::Holder hold(lock);
  if (!exchange(failed, true))
    problem = found, __atomic_store_n(&suspected_at, nanoseconds(), __ATOMIC_RELAXED);
}

bool Worker::admit() {
  u64 number;
  {
    SpinLock::Holder hold(launch->lock);
    const bool full =
        launch->resident_clusters * launch->blocks_per_cluster >= launch->request.resident_blocks;
    if (launch->next_cluster == launch->cluster_count || (full && !resident.empty())) return false;
    number = launch->next_cluster++, ++launch->resident_clusters;
  }
  resident.push_back(new_cluster());
  resident.back()->start(*launch, number, counts.empty() ? nullptr : counts.data());
  return true;
}

// Returns whether anything may have changed.
bool Worker::run_round() {
  Progress least = Progress::STUCK;
  for (size_t index = 0; index < resident.size(); ++index) {
    const Progress progress = resident[index]->run_round();
    least = min(least, progress == Progress::FINISHED ? Progress::MOVED : progress);
    if (progress != Progress::FINISHED) continue;
    retire(move(resident[index]));
    resident.erase(index--);
    SpinLock::Holder hold(launch->lock);
    --launch->resident_clusters;
  }
  bool admitted = false;
  if (least != Progress::MOVED)
    for (size_t more = resident.size(); more && admit(); --more) admitted = true;
  return admitted || least != Progress::STUCK;
}

void Worker::note_stuck(u64 epoch) {
  {
    SpinLock::Holder hold(launch->lock);
    stuck_rounds = stuck_at == epoch ? stuck_rounds + 1 : 0;
    stuck_at = epoch;
    if (!stuck_rounds) stuck_since = nanoseconds();
    bool all_stuck = nanoseconds() - stuck_since > PATIENCE_NANOSECONDS &&
                     epoch == __atomic_load_n(&launch->epoch, __ATOMIC_SEQ_CST);
    for (const auto& worker : launch->workers)
      all_stuck &= !worker->working || (worker->stuck_at == epoch && worker->stuck_rounds >= 100);
    if (all_stuck) resident[0]->report_deadlock();
  }
  yield_thread();
}

bool Worker::run(u32 microseconds) {
  const auto set_working = [&](bool value) {
    SpinLock::Holder hold(launch->lock);
    working = value;
  };
  set_working(true);
  if (launch->request.counting) counts.resize(2 + 2 * launch->module.instructions.size());
  const u64 deadline = nanoseconds() + u64(microseconds) * 1000;
  while (!__atomic_load_n(&launch->cancelled, __ATOMIC_SEQ_CST) && (!resident.empty() || admit())) {
    const u64 epoch = __atomic_load_n(&launch->epoch, __ATOMIC_SEQ_CST);
    if (run_round()) __atomic_add_fetch(&launch->epoch, 1, __ATOMIC_SEQ_CST);
    else note_stuck(epoch);
    const u64 suspected_at = __atomic_load_n(&launch->suspected_at, __ATOMIC_RELAXED), now = nanoseconds();
    if (suspected_at && now > suspected_at + PATIENCE_NANOSECONDS) raise_problem(launch->problem);
    if (now > deadline) return false;
  }
  set_working(false);
  return true;
}
