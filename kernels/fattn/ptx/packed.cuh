// Instructions on the bytes or the two 16-bit floats of one register.
#pragma once

#include <ptxwheel.cuh>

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

constexpr u32 MINUS_ZEROS = 0x80008000;

// 9.0 converts e4m3 to fp16. So does 8.9, but it would need a newer driver for that.
// Before, the bits move to the wider type's places, and a power of two corrects the exponent's bias. That
// reads NaN as 480, which alone overflows in a second product, and infinity times 0 is NaN again.
#define CONVERT_E4M3(type, from_f16, shift, places, bias, overflow)                                \
  asm(PTXWHEEL_ASM_SINCE(                                                                          \
          900, "{.reg .b16 h<2>; mov.b32 {h0, h1}, %1; cvt.rn.f16x2.e4m3x2 %0, h%2;" from_f16 "}", \
          "{.reg .b32 probe; prmt.b32 %0, %1, 0, %3; shl.b32 %0, %0, " #shift "; "                 \
          "and.b32 %0, %0, " #places "; fma.rn." type " %0, %0, %4, %6; "                          \
          "fma.rn." type " probe, %0, %5, %6; fma.rn." type " %0, probe, %7, %0;}")                \
      : "=r"(pair)                                                                                 \
      : "r"(word), "n"(WHICH), "n"(WHICH ? 0xB3A2 : 0x9180), "r"(bias), "r"(overflow),             \
        "r"(MINUS_ZEROS), "r"(0))

// Bytes 2 x WHICH and the next of a word of e4m3.
template <bool BFLOAT, int WHICH> INLINE u32 e4m3_pair(u32 word) {
  u32 pair;
  if constexpr (BFLOAT)
    CONVERT_E4M3("bf16x2",
                 ".reg .f32 x, y; mov.b32 {h0, h1}, %0; cvt.f32.f16 x, h0; cvt.f32.f16 y, h1; "
                 "cvt.rn.bf16x2.f32 %0, y, x;",
                 4, 0x87F087F0, 0x7B807B80, 0x7B0D7B0D);
  else CONVERT_E4M3("f16x2", "", 7, 0xBF80BF80, 0x5C005C00, 0x58685868);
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
