// What a kernel's source can ask of ptxwheel.
#pragma once

// An int that is fixed when the module is assembled on the user's machine, so that the assembler removes the
// code that it turns off. It is not a C++ constant expression. Declare NAME in kernel.toml's [constants].
#define PTXWHEEL_CONSTANT(NAME)                                             \
  ([] {                                                                     \
    int ptxwheel_value;                                                     \
    asm("mov.s32 %0, PTXWHEEL_CONSTANT_" #NAME ";" : "=r"(ptxwheel_value)); \
    return ptxwheel_value;                                                  \
  }())

// Records an integer constant expression, which Python reads from `kernel.info(module).exports`.
// The build takes the variable out of the PTX again.
#define PTXWHEEL_EXPORT(name, ...)                                        \
  extern "C" {                                                            \
  __device__ long long PTXWHEEL_EXPORT_##name = (long long)(__VA_ARGS__); \
  }                                                                       \
  static_assert((__VA_ARGS__) == (long long)(__VA_ARGS__), "an export is an integer constant")
