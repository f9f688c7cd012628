// Under NVRTC, CUDA's <cuda_pipeline_primitives.h> would define a uint64_t of its own.
#pragma once

#include "ptxwheel/as_under_nvcc.h"
#include_next <cuda_pipeline_primitives.h>
#define __CUDACC_RTC__ 1
