// Included after every source that NVRTC compiles on Windows, for the members that before.h cannot define.
#pragma once

#if defined(__CUDA_FP16_TYPES_EXIST__) && !defined(__CUDA_NO_HALF_CONVERSIONS__)
inline __device__ __half::operator long() const { return __half2ll_rz(*this); }
inline __device__ __half::operator unsigned long() const { return __half2ull_rz(*this); }
#endif

#if defined(__CUDA_BF16_TYPES_EXIST__) && !defined(__CUDA_NO_BFLOAT16_CONVERSIONS__)
inline __device__ __nv_bfloat16::operator long() const { return __bfloat162ll_rz(*this); }
inline __device__ __nv_bfloat16::operator unsigned long() const { return __bfloat162ull_rz(*this); }
#endif
