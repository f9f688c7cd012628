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

// The text of an asm statement: NEWER where __CUDA_ARCH__ is at least ARCH, and OLDER elsewhere. The build
// chooses after compiling, so unlike #if, this lets both kinds of target share one compile.
#define PTXWHEEL_ASM_SINCE(ARCH, NEWER, OLDER) PTXWHEEL_ASM_SINCE_EXPANDED(ARCH, NEWER, OLDER)
#define PTXWHEEL_ASM_SINCE_EXPANDED(ARCH, NEWER, OLDER) \
  " PTXWHEEL_SINCE_" #ARCH " " NEWER " PTXWHEEL_ELSE " OLDER " PTXWHEEL_END "

// Records an integer constant expression, which Python reads from `kernel.info(module).exports`.
// The build takes the variable out of the PTX again.
#define PTXWHEEL_EXPORT(name, ...)                                        \
  extern "C" {                                                            \
  __device__ long long PTXWHEEL_EXPORT_##name = (long long)(__VA_ARGS__); \
  }                                                                       \
  static_assert((__VA_ARGS__) == (long long)(__VA_ARGS__), "an export is an integer constant")
