// Instructions on the bytes or the two 16-bit floats of one register.
#pragma once

#include "core.cuh"

// Each hexadecimal digit of `selector` picks a byte: 0 to 3 of `low`, 4 to 7 of `high`, and with 8 added,
// eight copies of that byte's sign bit.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// From 5.3 on, and for bf16 from 8.0 on.
template <bool BFLOAT> INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (BFLOAT) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// From 9.0 on, or with PTX 8.1 from 8.9 on.
INLINE u32 convert_e4m3_to_f16(u16 two_bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two_bytes));
  return pair;
}

// Stays one load even if half of it goes unused. Narrowed, its lanes would meet in the same banks.
INLINE uint2 load_shared_pair(u32 address) {
  uint2 pair;
  asm volatile("ld.volatile.shared.v2.u32 {%0, %1}, [%2];" : "=r"(pair.x), "=r"(pair.y) : "r"(address) : "memory");
  return pair;
}

#define CP_ASYNC_IF(level)                                                                            \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async." level ".shared.global.L2::128B "   \
               "[%1], [%2], %3, %4;}"                                                                 \
               ::"r"(u32(wanted)), "r"(destination), "l"(source), "n"(BYTES), "r"(read) : "memory")

// Reads `read` of the BYTES, and writes zeros for the rest. From 8.0 on.
template <int BYTES> INLINE void cp_async_if(bool wanted, u32 destination, const void* source, int read) {
  if constexpr (BYTES == 16) CP_ASYNC_IF("cg");
  else CP_ASYNC_IF("ca");
}
