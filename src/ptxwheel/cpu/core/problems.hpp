// Ends a load or a launch from any depth, as an exception would. basics.hpp says why it is not one.
//
// A problem skips destructors. So a variable that owns anything while one can be raised must be a Local.
#pragma once

#include "basics.hpp"

// library.py declares the same fields.
struct Problem {
  char kind[16], message[1024], opcode[128];
  u32 line, other_line, block[3], thread[3];
  u64 address;
  u64 pointer;    // the kernel's argument from which `address` derives, if that is known
  i32 parameter;  // its offset among the parameters, or -1
};

constexpr char OUT_OF_MEMORY[] = "host memory";

Problem make_problem(const char* kind, const char* message);
[[noreturn]] void raise_problem(const Problem& problem);
// For a problem's message. The text lasts until this thread has made eight more.
[[gnu::format(printf, 1, 2), gnu::cold]] const char* formatted(const char* format, ...);

// Calls `work(context)`, and returns false with `problem` filled in if it raised one.
bool attempt(void (*work)(void*), void* context, Problem& problem);

template <class Work>
bool attempt(Problem& problem, Work work) {
  return attempt([](void* context) { (*static_cast<Work*>(context))(); }, &work, problem);
}

// Work that raising a problem does, for as long as this variable lives.
class Cleanup {
 public:
  explicit Cleanup(void (*run)(Cleanup*));
  Cleanup(const Cleanup&) = delete;
  ~Cleanup();

  void (*const run)(Cleanup*);
  Cleanup* const outer;
};

// A variable that is also destroyed by a problem.
template <class T>
struct Local : T, Cleanup {
  template <class... Arguments>
  explicit Local(Arguments&&... arguments)
      : T(static_cast<Arguments&&>(arguments)...),
        Cleanup([](Cleanup* own) { static_cast<Local*>(own)->~Local(); }) {}
};

void yield_thread();

// For what threads share only briefly.
class SpinLock {
 public:
  class Holder : Cleanup {
   public:
    explicit Holder(SpinLock& lock);
    ~Holder() { __atomic_clear(&lock.held, __ATOMIC_RELEASE); }

   private:
    SpinLock& lock;
  };

 private:
  bool held = false;
};
