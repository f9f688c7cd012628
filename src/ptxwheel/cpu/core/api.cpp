// The functions that library.py calls. No problem leaves them.
#include <fenv.h>

#include "machine/machine.hpp"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct KernelLimits {
  LaunchBounds bounds;
  u32 static_shared;
};

EXPORT Module* load_module(const i64* words, Problem* problem) {
  Owned<Module> module;
  if (attempt(*problem, [&] { module = Owned<Module>::make(), module->load(Local<Image>(words)); }))
    return module.release();
  if (!strcmp(problem->kind, OUT_OF_MEMORY))
    *problem = make_problem("invalid", "the module needs more memory than the host has");
  return nullptr;
}

EXPORT void free_module(Module* module) { const Owned<Module> owned(module); }

EXPORT const Function* find_kernel(const Module* module, const char* name, KernelLimits* limits) {
  for (const Function& function : module->functions)
    if (function.is_kernel && !function.code.empty() && function.name == name)
      return *limits = {function.bounds, u32(function.static_shared)}, &function;
  return nullptr;
}

EXPORT int kernel_refusal(const Function* kernel, Problem* problem) {
  return kernel->refused ? (*problem = kernel->refusal(), 1) : 0;
}

EXPORT u8* find_variable(const Module* module, const char* name, u64* size) {
  for (const ModuleVariable& variable : module->variables)
    if (variable.name == name) return *size = variable.size, variable.data;
  return nullptr;
}

EXPORT const char* describe_instruction(const Module* module, u64 index, u32* line) {
  *line = module->instructions[index]->line;
  return module->opcodes[module->instructions[index]->opcode].c_str();
}

// Makes `workers` workers. The request's arrays need not outlive this call.
EXPORT Launch* begin_launch(const Module* module, const Function* kernel, const Request* request,
                            u32 workers) {
  Owned<Launch> launch;
  Problem problem;
  const bool made = attempt(problem, [&] {
    launch = Owned<Launch>::make(*module, *kernel, *request);
    while (workers--) launch->workers.push_back(Owned<Worker>::make())->launch = launch.get();
    if (request->counting) launch->counts.resize(2 + 2 * module->instructions.size());
  });
  return made ? launch.release() : nullptr;
}

// Returns 0 if the time is up and there is more to do.
EXPORT int run_worker(Launch* launch, u32 worker, u32 microseconds) {
  bool done = true;
  __atomic_add_fetch(&launch->threads_inside, 1, __ATOMIC_SEQ_CST);
  // A library such as torch may have told the host to flush subnormals.
  fenv_t callers;
  fegetenv(&callers), fesetenv(FE_DFL_ENV);
  if (Problem found; !attempt(found, [&] { done = launch->workers[worker]->run(microseconds); }))
    launch->fail(found);
  fesetenv(&callers);
  __atomic_sub_fetch(&launch->threads_inside, 1, __ATOMIC_SEQ_CST);
  return done;
}

// Once this returns, no worker touches the kernel's memory again. Ctrl-C cannot cut it short.
EXPORT void cancel_launch(Launch* launch) {
  __atomic_store_n(&launch->cancelled, true, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&launch->threads_inside, __ATOMIC_SEQ_CST)) yield_thread();
}

EXPORT int launch_problem(const Launch* launch, Problem* problem) {
  return launch->failed ? (*problem = launch->problem, 1) : 0;
}

EXPORT int undefined_store(const Launch* launch, u32 index, Problem* problem) {
  return index < launch->undefined_stores.size() ? (*problem = launch->undefined_stores[index], 1) : 0;
}

// Moves the first `size` bytes that printf has left into `text`, and returns how many there were in all.
EXPORT u64 take_output(Launch* launch, char* text, u64 size) {
  SpinLock::Holder hold(launch->lock);
  const u64 waiting = launch->output.size(), taken = min(size, waiting);
  copy_n(launch->output.c_str(), taken, text);
  launch->output.erase_front(taken);
  return waiting;
}

EXPORT const u64* launch_counts(Launch* launch, u64* length) {
  for (const auto& worker : launch->workers)
    for (size_t index = 0; index < worker->counts.size(); ++index)
      launch->counts[index] += worker->counts[index];
  return *length = launch->counts.size(), launch->counts.data();
}

EXPORT void end_launch(Launch* launch) { const Owned<Launch> owned(launch); }
