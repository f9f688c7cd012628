// Checks of CUDA's errors. Files of kernels often need no more of ATen than this.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <ptxwheel/aten/errors.h>

namespace ptxwheel::aten {
[[noreturn]] void failInCuda(cudaError_t error);
}

#define C10_CUDA_CHECK(call) \
  PTXWHEEL_STATEMENT(if (cudaError_t checked_error = (call))::ptxwheel::aten::failInCuda(checked_error))
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
