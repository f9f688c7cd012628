// Plain types and constants. The kernels include no CUDA header, which keeps compiles short.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
#define MINUS_INFINITY __int_as_float(0xFF800000)
#define NOT_A_NUMBER __int_as_float(0x7FFFFFFF)
constexpr u32 NAN_PAIR = 0x7FFF7FFF;  // in fp16 and in bf16

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Byte strides of a [batch, row, head, column] array. A paged array has its pages as the batch.
struct Strides {
  i64 batch, row, head, column;

  INLINE i64 offset(int batch_index, int row_index, int head_index) const {
    return batch_index * batch + row_index * row + head_index * head;
  }
};

// Divides numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  u32 value, multiplier, shift;

  INLINE int divide(int x) const { return int(u64(u32(x)) * multiplier >> shift); }
};

// The same value, but the compiler must work out again, from this point on, whatever follows from it.
// Otherwise it would compute such things once, ahead of a loop, and hold registers for them all the time.
INLINE int from_here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

INLINE u32 thread_from_here() { return from_here(int(threadIdx.x)); }
INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int clamp(int x, int low, int high) { return min(max(x, low), high); }

// The whole block calls this. The vote tells the assembler that a branch on it keeps the warp together.
INLINE bool any_in_block(bool own) { return __any_sync(ALL_LANES, __syncthreads_or(own)); }

INLINE const char* shuffle_address(const char* address, int lane) {
  const u64 bits = reinterpret_cast<u64>(address);
  const u32 low = __shfl_sync(ALL_LANES, u32(bits), lane);
  const u32 high = __shfl_sync(ALL_LANES, u32(bits >> 32), lane);
  return reinterpret_cast<const char*>(u64(high) << 32 | low);
}
