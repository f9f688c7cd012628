// gpuAtomicAdd and its kin, for the types that CUDA's atomicAdd lacks.
#pragma once

#include <ptxwheel/aten/numbers.h>

namespace ptxwheel::aten {
// Replaces a value of one, two or four bytes within its aligned word, and returns the old value.
template <class T, class Change>
__device__ T changeAtomically(T* address, Change change) {
  static_assert(sizeof(T) <= 4);
  size_t offset = reinterpret_cast<size_t>(address) % 4;
  auto* word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - offset);
  for (unsigned seen = 0;;) {
    unsigned wanted = seen;
    T old;
    memcpy(&old, reinterpret_cast<char*>(&seen) + offset, sizeof(T));
    T changed = change(old);
    memcpy(reinterpret_cast<char*>(&wanted) + offset, &changed, sizeof(T));
    unsigned found = atomicCAS(word, seen, wanted);
    if (found == seen) return old;
    seen = found;
  }
}
}  // namespace ptxwheel::aten

__device__ inline c10::Half atomicAdd(c10::Half* sum, c10::Half value) {
  return atomicAdd(reinterpret_cast<__half*>(sum), __half(__half_raw{value.x}));
}
__device__ inline c10::BFloat16 atomicAdd(c10::BFloat16* sum, c10::BFloat16 value) {
  return atomicAdd(reinterpret_cast<__nv_bfloat16*>(sum), __nv_bfloat16(__nv_bfloat16_raw{value.x}));
}
__device__ inline void atomicAdd(int64_t* sum, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), static_cast<unsigned long long>(value));
}
#define PTXWHEEL_NARROW_ADD(T)                                                        \
  __device__ inline void atomicAdd(T* sum, T value) {                                 \
    ptxwheel::aten::changeAtomically(sum, [value](T old) { return T(old + value); }); \
  }
PTXWHEEL_NARROW_ADD(bool)
PTXWHEEL_NARROW_ADD(uint8_t)
PTXWHEEL_NARROW_ADD(int8_t)
PTXWHEEL_NARROW_ADD(int16_t)
#undef PTXWHEEL_NARROW_ADD

// The pointer alone decides the type, so that the value may be converted.
template <class T>
__device__ auto gpuAtomicAdd(T* sum, std::common_type_t<T> value) {
  if constexpr (c10::is_complex<T>::value) {
    atomicAdd(&sum->real_, value.real_);
    atomicAdd(&sum->imag_, value.imag_);
  } else {
    return atomicAdd(sum, value);
  }
}
template <class T>
__device__ void gpuAtomicAddNoReturn(T* sum, std::common_type_t<T> value) {
  gpuAtomicAdd(sum, value);
}
