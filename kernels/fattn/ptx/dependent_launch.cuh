// Programmatic dependent launch, which lets the merge start up while the attention kernel still runs.
// Before 9.0 the merge is an ordinary launch, and these do nothing.
#pragma once

#include <ptxwheel.cuh>

#include "../common/types.cuh"

// The next kernel may start once every block of this one has called this or ended.
INLINE void allow_next_kernel() {
  asm volatile(PTXWHEEL_ASM_SINCE(900, "griddepcontrol.launch_dependents;", ""));
}

// Returns once the kernel before this one has ended and its writes can be seen.
INLINE void wait_for_previous_kernel() {
  asm volatile(PTXWHEEL_ASM_SINCE(900, "griddepcontrol.wait;", "") ::: "memory");
}
