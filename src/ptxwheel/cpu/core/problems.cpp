// Raising a problem, and the cleanups on the way to the attempt that catches it.
#include "problems.hpp"

#include <setjmp.h>

namespace {

struct Attempt {
  jmp_buf resume;
  Problem* problem;
  Cleanup* outer_cleanup;
};

thread_local Attempt* current_attempt;
thread_local Cleanup* innermost_cleanup;

}  // namespace

Problem make_problem(const char* kind, const char* message) {
  Problem problem{};
  problem.parameter = -1;
  snprintf(problem.kind, sizeof problem.kind, "%s", kind);
  snprintf(problem.message, sizeof problem.message, "%s", message);
  return problem;
}

const char* formatted(const char* format, ...) {
  thread_local char texts[8][sizeof(Problem::message)];
  thread_local u32 made;
  char* const text = texts[made++ % count_of(texts)];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof texts[0], format, values);
  va_end(values);
  return text;
}

void raise_problem(const Problem& problem) {
  *current_attempt->problem = problem;
  while (innermost_cleanup != current_attempt->outer_cleanup)
    innermost_cleanup->run(innermost_cleanup);  // which destroys it
  longjmp(current_attempt->resume, 1);
}

bool attempt(void (*work)(void*), void* context, Problem& problem) {
  Attempt own;
  own.problem = &problem, own.outer_cleanup = innermost_cleanup;
  Attempt* const outer = exchange(current_attempt, &own);
  if (setjmp(own.resume)) return current_attempt = outer, false;
  work(context);
  return current_attempt = outer, true;
}

Cleanup::Cleanup(void (*run)(Cleanup*)) : run(run), outer(exchange(innermost_cleanup, this)) {}
Cleanup::~Cleanup() { innermost_cleanup = outer; }

SpinLock::Holder::Holder(SpinLock& lock)
    : Cleanup([](Cleanup* own) { static_cast<Holder*>(own)->~Holder(); }), lock(lock) {
  while (__atomic_test_and_set(&lock.held, __ATOMIC_ACQUIRE)) yield_thread();
}
