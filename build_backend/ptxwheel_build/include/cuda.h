// Stands in for the driver's header, whose host functions NVRTC refuses. These are the parts that kernels use.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)
#define CU_TENSOR_MAP_NUM_QWORDS 16

typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef unsigned long long CUdeviceptr, CUtexObject, CUsurfObject;

// CUDA 12 asks for 64 bytes. This is the alignment under the nvcc that ptxwheel uses, so that structs match.
typedef struct CUtensorMap_st {
  alignas(128) cuuint64_t opaque[CU_TENSOR_MAP_NUM_QWORDS];
} CUtensorMap;
