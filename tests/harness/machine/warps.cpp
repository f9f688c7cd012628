// Instructions that bring threads together: a warp's shuffles and votes, and a block's barriers.
#include "internal.hpp"

namespace machine {
namespace {

struct Gathering {
  const char* instruction;
  int arrived;
  void* operands[32];
};

struct Barrier {
  int expected, arrived;
  u32 warps_arrived, warps_waiting;
};

Gathering gatherings[MAX_WARPS];
Barrier barriers[FIRST_INTERNAL_BARRIER + MAX_WARPS / 4];

void wake_warp(int index, int except = -1) {
  for (int thread = 32 * index; thread < 32 * index + 32; ++thread)
    if (thread != except) wake(thread);
}

// False until the whole warp is there.
bool join_warp(const char* instruction, void* operands) {
  Gathering& gathering = gatherings[warp()];
  if (gathering.arrived && gathering.instruction != instruction)
    fail("%s, while other lanes of the warp are at %s", instruction, gathering.instruction);
  gathering.instruction = instruction;
  gathering.operands[lane()] = operands;
  gathering.arrived = (gathering.arrived + 1) % 32;
  return !gathering.arrived;
}

}  // namespace

void* const* gather_warp(const char* instruction, void* operands) {
  if (!join_warp(instruction, operands)) return suspend(instruction), nullptr;
  wake_warp(warp(), threadIdx.x);  // they run only after this thread has acted for them
  return gatherings[warp()].operands;
}

u32 shuffle(u32 value, int source_lane) {
  struct { u32 value; int source; u32 result; } own{value, source_lane % 32};
  as_warp("shuffle", own, [](auto lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[lanes[i]->source]->value;
  });
  return own.result;
}

u32 ballot(bool vote) {
  u32 own = vote;
  as_warp("ballot", own, [](auto lanes) {
    u32 votes = 0;
    for (int i = 0; i < 32; ++i) votes |= *lanes[i] << i;
    for (int i = 0; i < 32; ++i) *lanes[i] = votes;
  });
  return own;
}

void sync_warp() { gather_warp("__syncwarp", nullptr); }

void barrier(int id, int threads, bool wait) {
  if (!join_warp("a barrier", nullptr)) return suspend("a barrier");
  Barrier& state = barriers[id];
  if (state.arrived && state.expected != threads) fail("barrier %d has two thread counts at once", id);
  if (state.warps_arrived >> warp() & 1) fail("the warp arrives twice at barrier %d", id);
  state.expected = threads, state.arrived += 32, state.warps_arrived |= 1u << warp();
  if (wait) state.warps_waiting |= 1u << warp();
  else wake_warp(warp());
  if (state.arrived == threads) {
    for (int index = 0; index < MAX_WARPS; ++index)
      if (state.warps_waiting >> index & 1) wake_warp(index);
    state = {};
  }
  suspend("a barrier");
}

void reset_barriers() {
  for (Gathering& gathering : gatherings) gathering.arrived = 0;
  for (Barrier& state : barriers) state = {};
}

void check_barriers_idle() {
  for (const Barrier& state : barriers)
    if (state.arrived) fail("the block ends with arrivals at barrier %d", int(&state - barriers));
}

}  // namespace machine
