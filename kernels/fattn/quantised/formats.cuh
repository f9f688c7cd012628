// The formats of a quantised cache. A row holds one head, in blocks of 32 values:
//
//   q8_0  an fp16 scale, then 32 int8
//   q4_0  an fp16 scale, then 16 bytes. Byte i has value i in its low half and i + 16 in its high half,
//   plus 8. fp8   32 e4m3, whose scale is the whole head's
//
// One of K and V may also be plain, in Q's type. A plain or fp8 row may end inside a block.
#pragma once

#include "../common/elements.cuh"

// Mirrored by Format in check/formats.py.
enum Format { PLAIN, Q8_0, Q4_0, FP8 };

constexpr int BLOCK_VALUES = 32, BLOCK_SCALE_BYTES = 2;

INLINE constexpr int block_bytes(int format) {
  return format == Q8_0 ? 34 : format == Q4_0 ? 18 : format == FP8 ? 32 : 64;
}

INLINE int format_of(bool values) {
  return values ? PTXWHEEL_CONSTANT(V_FORMAT) : PTXWHEEL_CONSTANT(K_FORMAT);
}

// The scale of an fp8 cache: an array, or else a number.
struct HeadScale {
  const char* array;
  i64 batch_stride, head_stride;
  float number;
  int unused;

  INLINE float of(int batch, int kv_head) const {
    return array ? load_global<float>(array + batch * batch_stride + kv_head * head_stride) : number;
  }
};

// A parameter block of the kernels for quantised caches. launch/parameters.py declares the same fields.
struct CacheScales {
  HeadScale k, v;

  INLINE float of(bool values, int batch, int kv_head) const {
    if (format_of(values) != FP8) return 1.0f;
    return values ? v.of(batch, kv_head) : k.of(batch, kv_head);
  }
};
