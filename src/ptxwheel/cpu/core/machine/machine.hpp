// The state of a running launch: its clusters, their blocks, and the blocks' warps.
#pragma once

#include "machine/places.hpp"

struct Cluster;
struct Launch;

// library.py declares the same fields.
struct Request {
  const u8* parameters;
  const Region* regions;
  const u32* suppressed_lines;  // sorted
  u32 parameter_bytes, region_count, suppressed_count;
  u32 grid[3], block[3], cluster[3];
  u32 dynamic_shared, multiprocessors, resident_blocks;
  u32 lockstep, cooperative, strict, counting;
};

// One call of a function by some lanes of a warp.
struct Frame {
  const Function* function;
  Frame* caller;
  const Instruction* call;
  u32 lanes, depth, local_start;
  Buffer<u8> registers;
  UndefinedBits undefined;

  u32 local_end() const { return local_start + function->local_bytes; }
};

enum class Wait : u8 {
  NONE,
  TURN,       // it has been spinning, and lets the warp's other lanes go first
  CONVERGED,  // for every other lane to come to this aligned instruction
  MEMBERS,    // for the lanes in its member mask to come to an instruction of this kind
  PHASE,      // for an mbarrier
};

// Lanes that are at the same instruction of the same frame.
struct Path {
  const Instruction* next;
  Frame* frame;
  u32 lanes;
  Wait wait;
};

// Asynchronous operations are numbered by the step of their agent, and a group ends at a step.
struct Groups {
  u32 open = 1, waited = 0;
  const Instruction* last = nullptr;
  u32 last_step = 0;
  List<u32> committed;

  void reset() { open = 1, waited = last_step = 0, last = nullptr, committed.clear(); }
  u32 issue(const Instruction& instruction) { return last = &instruction, last_step = open; }
  void commit() { committed.push_back(open++); }

  // Returns the last step that is complete once at most `pending` groups are not.
  u32 wait(size_t pending) {
    if (committed.size() > pending) {
      waited = committed[committed.size() - pending - 1];
      committed.erase(0, committed.size() - pending);
    }
    return waited;
  }
};

// What wgmma or tcgen05.ld is doing with a register.
struct Watch {
  u32 written_until, read_until;  // steps of the warp's products
  u32 touched_at;                 // how many fences had passed, plus 1, when another instruction wrote it
  const Instruction* product;
  u32 loaded_at;  // the step of the tcgen05.ld that its value comes from
};

struct Warp {
  // The path that is running.
  const Instruction* next;
  Frame* frame;
  u32 active;
  bool interrupted;  // a handler has changed the paths
  u8* banks[3];
  const Instruction* current;
  u64* counts;  // as Launch::counts, or null

  Launch* launch;
  Block* block;
  u32 index, agent;  // its number in the block, and its first agent
  u32 alive, carry;
  bool lockstep;
  List<Path> paths;  // all but the running one
  List<Owned<Frame>> frames;
  Buffer<u8> specials;
  u64 last_launch;  // its serial number
  List<u8> local;   // for each lane, `local_bytes` of memory and then their origins
  u32 local_bytes;

  // What the whole warp is waiting at, if anything, and the lanes that have come to it.
  const Instruction* blocked_at;
  List<Path> arrivals;
  const Instruction* last_barrier;
  u32 cluster_arrivals;

  // What lanes have brought to a collective instruction.
  u64 offered[LANES], offered_bits[LANES];  // the latter are undefined
  u32 undefined_offers;
  Mark offered_mark;
  u32 members[LANES];

  // A poll reads memory that another thread may be about to change. A loop spins if its polls repeat.
  u64 recent_polls[16];
  u32 repeated_polls;
  bool polled, timed_out, slice_over;
  u32 turns, long_slices;

  Knowledge knowledge;
  bool step_is_over, has_fenced;
  Groups small_copies, bulk_stores, products;
  List<Watch> watches;
  u32 product_fences;
  bool fenced_since_wait;
  u32 last_global_step[2], published_step[2];  // of any use of global memory, and of reads
  RecentAccess recent[2][16];                  // for an instruction's first and second address

  template <class T>
  T* lanes_of(Operand operand) const {
    return reinterpret_cast<T*>(banks[operand.bank] + operand.offset);
  }
  RecentAccess& recent_access(Operand base, int address, u32 lanes) {
    const u32* words = lanes_of<u32>(base);
    const u32 step = base.bytes / 4,
              pattern = words[step] + 3 * words[4 * step] + 7 * words[16 * step] - 11 * words[0];
    // Idle lanes hold stale addresses, whose ever new patterns would evict the useful entries.
    const u32 tag =
        ((lanes == ALL_LANES ? pattern : 1) << 8) + (u32(current->space) << 5) + current->objects[address];
    RecentAccess* const pair = &recent[address][(tag * 0x9E3779B9u >> 29) * 2];
    if (pair[0].tag == tag || pair[1].tag == tag) return pair[pair[1].tag == tag];
    RecentAccess& older = pair[pair[0].is_newer];
    return pair[0].is_newer = &older == pair, older.tag = tag, older;
  }
  u8* local_memory(int lane) const { return local.data() + 2 * size_t(local_bytes) * lane; }
  u8* local_origins(int lane) const { return local_memory(lane) + local_bytes; }
  u32 mask(Operand operand) const { return *lanes_of<u32>(operand) ^ -u32(operand.negated); }

  void set_mask(Operand operand, u32 value, u32 lanes) const {
    u32& own = *lanes_of<u32>(operand);
    own = (own & ~lanes) | (value & lanes);
  }

  u64 get(Operand operand, int lane) const {
    return operand.bytes == 4 ? lanes_of<u32>(operand)[lane]
           : operand.bytes    ? lanes_of<u64>(operand)[lane]
                              : has_lane(mask(operand), lane);
  }

  void set(Operand operand, int lane, u64 value) const {
    if (operand.bytes == 4) lanes_of<u32>(operand)[lane] = value;
    else if (operand.bytes) lanes_of<u64>(operand)[lane] = value;
    else set_mask(operand, -u32(value & 1), 1u << lane);
  }

  // Scheduling, in warp.cpp.
  void start(Block& owner, u32 number);
  bool can_run() const;
  void run_slice();
  void enter(Frame* running) { frame = running, banks[REGISTERS] = running->registers.data(); }
  Frame* new_frame(const Function& function, u32 lanes);
  void divert(Path path);  // takes lanes out of the running path
  void jump(u32 lanes, const Instruction* target);
  void take_turn();  // counts a loop's turn or a call, so that a slice always ends
  void exit(u32 lanes);
  void wake(Wait reason);
  void poll(u64 place, u64 value, bool is_global);

  // Whether every living lane is here. If not, these wait and run the instruction again.
  bool converge(u32 lanes);
  // As converge, for an instruction that needs all 32 lanes.
  bool converge_whole(u32 lanes);
  // Runs the instruction's `finish` for each set of lanes whose `members` have all come.
  void meet(u32 lanes);
  void block_at_current() { blocked_at = current, interrupted = true; }

  // Ordering. A step ends wherever lanes synchronise or the warp tells others what it has done.
  void end_step() { step_is_over = true; }
  void publish(Knowledge& to) { to.learn(knowledge), end_step(); }
  u32 step() {
    if (step_is_over) knowledge.learn(agent, knowledge.of(agent) + 1), step_is_over = false;
    return knowledge.of(agent);
  }
  u32 time_to_leave() const;
  Accessor accessor(Access access) {
    return {this, &knowledge, {step(), current->index, u16(agent), 0, access}, slot_of_warp(agent)};
  }
  Accessor async_accessor(Access access, u32 async_agent, u32 step, u32 slot = 0);

  [[noreturn, gnu::cold]] void fault(const char* kind, int lane, const char* message,
                                     const Instruction* other = nullptr, u64 address = 0,
                                     u16 object = 0) const;
  Problem describe(const char* kind, int lane, const char* message, const Instruction* other, u64 address = 0,
                   u16 object = 0) const;
  // Whether the user knows of a fault at this instruction, or at the other one that it involves.
  bool is_suppressed(const Instruction* other = nullptr) const;
  u64 steering_hash() const;

 private:
  void add(Path path);
  void run_path();
  void run_with_care(const Instruction& instruction, u32 lanes);
  void set_specials(bool is_new);
  void grow_local_memory(u32 bytes);
  void settle_meetings();
  void check_not_stuck();
  void check_not_bypassing();
};

struct NamedBarrier {
  u32 arrived, expected;  // warps; 0 expected means all that are alive
  u32 voters, votes;
  List<Warp*> waiting;
  Warp* last_warp;
  const Instruction* last;
  Knowledge knowledge;
};

struct Mbarrier {
  u32 offset, expected, pending, phase;
  i64 bytes_due;
  // The copies that complete on it are an agent, with a step for each phase.
  u32 agent, step, last_copy_step;
  Warp* last_copier;
  const Instruction* last_copy;
  Knowledge gathering, released;
};

struct Block {
  Cluster* cluster;
  u32 rank, index[3];
  u32 warp_count, living_warps;
  Warp** warps;
  Buffer<u8> shared;
  u32 shared_bytes;
  Shadow shadow;
  NamedBarrier barriers[16];
  Knowledge exits;  // of the warps that have ended
  List<Owned<Mbarrier>> mbarriers;
  Owned<Details> tensor_memory;  // a TensorMemory, from the first tcgen05 instruction on
};

inline u32 Place::offset() const { return at - block->shared.data(); }

// A cluster that is WAITING spins on global memory, perhaps for a block that has not started. One that is
// STUCK does nothing but spin.
enum class Progress { MOVED, WAITING, STUCK, FINISHED };

struct Cluster {
  Launch* launch;
  u32 number;
  List<Owned<Block>> own_blocks;
  List<Owned<Warp>> own_warps;
  List<Block*> blocks;
  List<Warp*> warps;
  u32 living_warps, agents;
  u64 changes;  // of memory or of an mbarrier, and exits
  // Since a poll last saw something new: all polls, and those of global memory.
  u32 repeated_polls, repeated_global_polls;
  Knowledge flags;   // what has been released through atomics and volatile stores
  u32 published_at;  // by the clock of global_races.hpp
  u32 barrier_phase;
  Knowledge barrier_gathering, barrier_released;

  void start(Launch& owner, u64 number, u64* counts);
  Progress run_round();
  [[noreturn]] void report_deadlock() const;

 private:
  u32 random, stalls;
  u64 changes_at_stall;

  u64 recent_states[64], states_seen;  // of the loops, while they only poll

  void time_out();
  bool loops_repeat();
};

inline u32 Warp::time_to_leave() const { return max(knowledge.horizon, block->cluster->published_at); }

struct Worker {
  Launch* launch;
  List<Owned<Cluster>> resident;
  List<u64> counts;
  bool working = false;
  u64 stuck_at = 0;  // the launch's epoch, if it could do nothing in it
  u64 stuck_rounds = 0, stuck_since = 0;

  // Returns whether it has nothing more to do.
  bool run(u32 microseconds);

 private:
  bool admit();
  bool run_round();
  void note_stuck(u64 epoch);
};

struct Launch {
  Launch(const Module& module, const Function& kernel, const Request& request);
  ~Launch();

  const Module& module;
  const Function& kernel;
  const Request request;
  List<u8> parameters;
  List<u32> suppressed_lines;
  // Those that may be read, and written; sorted and disjoint. Among the former, `writable` says that this
  // kernel has a way to write there.
  List<Region> regions[2];
  List<Region> arguments;  // what each 8 bytes of the parameters point into, if anything
  GlobalShadow global;
  const u64 serial;
  u32 grid_workspace[16] = {};  // of cooperative groups
  u32 blocks_per_cluster, threads;
  u64 cluster_count;

  bool cancelled = false;
  u32 threads_inside = 0;
  u64 epoch = 1;  // counts the workers' progress
  SpinLock lock;  // guards the rest
  u64 next_cluster = 0, resident_clusters = 0;
  List<Owned<Worker>> workers;
  bool failed = false;
  u64 suspected_at = 0;  // when `problem` was found, if the launch goes on to look for a race behind it
  Problem problem;
  List<Problem> undefined_stores;  // the first to each allocation that is scratch
  Text output;
  // Global bytes read and written, then for each instruction its runs and its bank conflicts.
  List<u64> counts;

  void fail(const Problem& found);
  void suspect(const Problem& found);
  void block_index(u64 cluster, u32 rank, u32 (&index)[3]) const;

  const Region* region_at(u64 address, bool writes) const {
    const Region* after = regions[writes].begin();
    for (size_t left = regions[writes].size(); left;)
      if (const size_t half = left / 2; after[half].begin <= address) after += half + 1, left -= half + 1;
      else left = half;
    return after != regions[writes].begin() && address < after[-1].end ? after - 1 : nullptr;
  }

  // Where a root lies in this launch. A parameter stays one if it is no pointer.
  Root resolve(Root root) const {
    if (root.space == Space::SHARED) {
      const u64 offset = kernel.shared_offsets[root.variable];
      return {root.space, root.variable, offset, offset + root.end};
    }
    if (root.space != Space::PARAM || root.begin % 8 || root.begin / 8 >= arguments.size()) return root;
    const Region& array = arguments[root.begin / 8];
    return array.end ? Root{Space::GLOBAL, NO_VARIABLE, array.begin, array.end} : root;
  }

 private:
  void find_arguments();
  void find_written_regions();
};

// In barriers.cpp: what follows when a warp has no lanes left, and the checks at a block's end.
void note_warp_exit(Warp& warp);
void check_mbarriers_idle(const Block& block);
void check_tensor_memory_freed(const Block& block);
void check_product_registers(Warp& warp, const Instruction& instruction, u32 lanes);
void note_use_of_tensor_load(Warp& w, u32 step);
u64 nanoseconds();
