// What ptxwheel's runtime offers to code that binds an extension to Python.
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Whether kernels run on the CPU device. Only the first call enters Python.
int ptxwheelOnCpu(void);

// These bracket a call from Python. If Python raised an exception on the call's behalf, such as a kernel's
// fault, the second makes it the current exception and returns 1. It needs the GIL.
void ptxwheelBeginCall(void);
int ptxwheelEndCall(void);
// That exception's message, or null.
const char* ptxwheelFailure(void);

#ifdef __cplusplus
}
#endif
