// The state of a running launch: its clusters, their blocks, and the blocks' warps.
#pragma once

#include "machine/races.hpp"

struct Block;
struct Cluster;
struct Launch;

// library.py declares the same fields.
struct Request {
  const u8* parameters;
  const Region* regions;
  u32 parameter_bytes, region_count;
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
  List<u8> local[LANES];

  // What the whole warp is waiting at, if anything, and the lanes that have come to it.
  const Instruction* blocked_at;
  List<Path> arrivals;
  u32 cluster_arrivals;

  // What lanes have brought to a collective instruction.
  u64 offered[LANES];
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
  Region last_region[2];  // of a read and of a write

  template <class T>
  T* lanes_of(Operand operand) const {
    return reinterpret_cast<T*>(banks[operand.bank] + operand.offset);
  }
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
  Accessor accessor(Access access);
  Accessor async_accessor(Access access, u32 async_agent, u32 step, u32 slot = 0);

  [[noreturn, gnu::cold]] void fault(const char* kind, int lane, const char* message,
                                     const Instruction* other = nullptr, u64 address = 0) const;

 private:
  void add(Path path);
  void run_path();
  void take_care(const Instruction& instruction, u32 lanes);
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

// A cluster that is WAITING spins on global memory, perhaps for a block that has not started. One that is
// STUCK does nothing but spin.
enum class Progress { MOVED, WAITING, STUCK, FINISHED };

struct Cluster {
  Launch* launch;
  u32 index[3];
  List<Owned<Block>> own_blocks;
  List<Owned<Warp>> own_warps;
  List<Block*> blocks;
  List<Warp*> warps;
  u32 living_warps, agents;
  u64 changes;  // of memory or of an mbarrier, and exits
  // Since a poll last saw something new: all polls, and those of global memory.
  u32 repeated_polls, repeated_global_polls;
  Knowledge flags;  // what has been released through atomics and volatile stores
  u32 barrier_phase;
  Knowledge barrier_gathering, barrier_released;

  void start(Launch& owner, u64 number, u64* counts);
  Progress run_round();
  [[noreturn]] void report_deadlock() const;

 private:
  u32 random, stalls;
  u64 changes_at_stall;

  void time_out();
};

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
  List<Region> regions[2];      // those that may be read, and written; sorted and disjoint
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
  Problem problem;
  Text output;
  // Global bytes read and written, then for each instruction its runs and its bank conflicts.
  List<u64> counts;

  void fail(const Problem& found);
};

// In barriers.cpp: what follows when a warp has no lanes left, and the checks at a block's end.
void note_warp_exit(Warp& warp);
void check_mbarriers_idle(const Block& block);
void check_tensor_memory_freed(const Block& block);
void check_product_registers(Warp& warp, const Instruction& instruction, u32 lanes);
void note_use_of_tensor_load(Warp& w, u32 step);
u64 nanoseconds();
void yield_thread();
