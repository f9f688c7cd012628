// Runs a grid, block by block, with a fiber for each thread.
//
// A warp runs until it can go no further, and the next is chosen at random. So one warp gets as far ahead
// of another as the barriers let it, and a missing barrier shows as a wrong result.
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <utility>

#include "internal.hpp"

Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace machine {
namespace {

constexpr size_t STACK_BYTES = 128 << 10;

// The compiler's own jumps are several times faster than the C library's, and may change stacks.
using Place = void* [5];
[[noreturn]] __attribute__((noipa)) void jump(Place place) { __builtin_longjmp(place, 1); }

struct Fiber {
  Place start, resume;
  bool made, started, finished;
  const char* waiting_for;
};

Fiber fibers[MAX_THREADS];
u32 runnable[MAX_WARPS];
Place scheduler;
void (*kernel)(const char*);
alignas(64) char parameters[4096];
char fault[512];
std::minstd_rand random_numbers;
bool coin, lanes_descend;

// Never returns: every block restarts it at `start`, which is far cheaper than a new context.
void fiber_main() {
  if (__builtin_setjmp(fibers[threadIdx.x].start)) {
    kernel(parameters);
    fibers[threadIdx.x].finished = true;
  }
  jump(scheduler);
}

void make_fiber(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  fibers[thread].made = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Goes on with a runnable lane of the warp, if it has one.
void continue_warp(int index) {
  if (!runnable[index]) return;
  const int next = lanes_descend ? 31 - __builtin_clz(runnable[index]) : __builtin_ctz(runnable[index]);
  runnable[index] &= ~(1u << next);
  Fiber& fiber = fibers[threadIdx.x = 32 * index + next];
  jump(std::exchange(fiber.started, true) ? fiber.resume : fiber.start);
}

void run_threads() {
  __builtin_setjmp(scheduler);  // back here whenever a warp can go no further
  const int warps = blockDim.x / 32, first = random_numbers() % warps;
  for (int i = 0; i < warps && !*fault; ++i) continue_warp((first + i) % warps);
}

void check_block_ended() {
  if (__builtin_setjmp(scheduler)) return;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
    if (!fibers[threadIdx.x].finished) fail("deadlock: waits for %s", fibers[threadIdx.x].waiting_for);
  check_barriers_idle(), check_products_idle(), check_copies_idle();
}

void run_block(u32 shared_bytes) {
  coin = random_numbers() & 256, lanes_descend = random_numbers() & 256;
  reset_shared(shared_bytes), reset_barriers(), reset_products(), reset_copies();
  for (u32 thread = 0; thread < blockDim.x; ++thread) {
    if (!fibers[thread].made) make_fiber(thread);
    fibers[thread].started = fibers[thread].finished = false;
    wake(thread);
  }
  run_threads();
  if (!*fault) check_block_ended();
}

}  // namespace

void fail(const char* format, ...) {
  const int used =
      snprintf(fault, sizeof fault, "block (%u, %u), thread %u: ", blockIdx.x, blockIdx.y, threadIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(fault + used, sizeof fault - used, format, values);
  va_end(values);
  jump(scheduler);
}

void suspend(const char* reason) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.waiting_for = reason;
  if (!__builtin_setjmp(fiber.resume)) continue_warp(warp()), jump(scheduler);
}

void wake(int thread) { runnable[thread / 32] |= 1u << thread % 32; }
bool block_coin() { return coin; }

// Returns the first fault, or an empty string.
extern "C" const char* launch(void (*entry)(const char*), const char* block, int block_bytes, u32 grid_x,
                              u32 grid_y, u32 block_step, u32 threads, u32 shared_bytes,
                              const Region* regions, int region_count, u32 seed) {
  kernel = entry;
  memcpy(parameters, block, block_bytes);
  gridDim = {grid_x, grid_y, 1}, blockDim = {threads, 1, 1};
  set_regions(regions, region_count);
  random_numbers.seed(seed * 2654435761u);
  *fault = 0;
  const bool backwards = random_numbers() & 256;
  for (blockIdx.y = 0; blockIdx.y < grid_y && !*fault; ++blockIdx.y)
    for (u32 i = 0; i < grid_x && !*fault; i += block_step)
      blockIdx.x = backwards ? grid_x - 1 - i : i, run_block(shared_bytes);
  return fault;
}

}  // namespace machine
