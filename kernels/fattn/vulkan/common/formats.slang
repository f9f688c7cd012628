// Reads the rows of Q, K and V in chunks of eight values. quantised/formats.cuh describes the formats.
#pragma once

#include "elements.slang"

// Mirrored by Format in check/formats.py.
static const int PLAIN = 0, Q8_0 = 1, Q4_0 = 2, FP8 = 3;
static const int BLOCK_VALUES = 32, BLOCK_SCALE_BYTES = 2;

[SpecializationConstant] const int K_FORMAT = 0;
[SpecializationConstant] const int V_FORMAT = 0;
[SpecializationConstant] const bool STRIDED = false;  // rows must be read one element at a time

int block_bytes(int format) { return format == Q8_0 ? 34 : 18; }

// The scale of an fp8 cache: an array, or else a number.
struct HeadScale {
  Address array;
  int64_t batch_stride, head_stride;
  float number;
  int unused;
}

// A number's strides are 0. With a branch around the load, lavapipe would still make it, at address 0.
float scale_of(HeadScale* scale, int batch, int kv_head) {
  const Address first = select(scale.array != 0, scale.array, Address(&scale.number));
  return *(float*)(first + batch * scale.batch_stride + kv_head * scale.head_stride);
}

struct Chunk {
  float4 low, high;

  [mutating] void scale(float factor) {
    low *= factor;
    high *= factor;
  }

  [mutating] void add(float weight, Chunk other) {
    low = fma(other.low, weight, low);
    high = fma(other.high, weight, high);
  }

  float add_dot_to(float sum, Chunk other) {
    [ForceUnroll] for (int i = 0; i < 4; ++i)
      sum = fma(high[i], other.high[i], fma(low[i], other.low[i], sum));
    return sum;
  }
}

Chunk zero_chunk() { return Chunk(float4(0), float4(0)); }

Chunk unpack_chunk(uint4 pairs, bool is_bf16 = BFLOAT) {
  return Chunk(float4(unpack(pairs.x, is_bf16), unpack(pairs.y, is_bf16)),
               float4(unpack(pairs.z, is_bf16), unpack(pairs.w, is_bf16)));
}

uint4 load_plain_chunk(Address row, int64_t stride, int chunk) {
  if (!STRIDED) return loadAligned<16>((uint4*)(row + uint(16 * chunk)));
  uint4 pairs;
  [ForceUnroll] for (int i = 0; i < 4; ++i) {
    const Address first = row + (8 * chunk + 2 * i) * stride;
    pairs[i] = load_short(first) | load_short(first + stride) << 16;
  }
  return pairs;
}

// Unless the row is strided, its bytes start at an even address.
uint2 load_eight_bytes(Address row, int64_t stride, int first, bool is_aligned) {
  if (STRIDED) {
    uint2 words = 0;
    [ForceUnroll] for (int i = 0; i < 8; ++i)
      words[i / 4] |= load_byte(row + (first + i) * stride) << 8 * (i % 4);
    return words;
  }
  const Address address = row + uint(first);
#if FOR_CPU
  const uint4 shorts = *(uint16_t4*)address;
  return shorts.xz | shorts.yw << 16;
#else
  if (is_aligned) return *(uint2*)address;
  const uint2 words = *(uint2*)word_start(address);
  if (bit_in_word(address) == 0) return words;
  return words >> 16 | uint2(words.y, word_around(address + 6)) << 16;
#endif
}

float4 bytes_of(uint word) { return float4(uint4(word) >> uint4(0, 8, 16, 24) & 0xFF); }

// An e4m3 value is an fp16 one, shifted and 256 times as large. Only NaN needs its exponent filled up.
float4 from_e4m3(uint word) {
  const uint2 pairs = uint2(word, word >> 8) & 0x00FF00FF, magnitudes = pairs & 0x007F007F;
  const uint2 halves = (pairs ^ magnitudes) << 8 | (magnitudes | magnitudes + 0x00010001 & 0x00800080) << 7;
  return float4(unpack(halves.x, false), unpack(halves.y, false)).xzyw * 256;
}

// An fp8 row's scale is left to the caller.
Chunk load_chunk(int format, Address row, int64_t stride, int chunk) {
#if FOR_CPU
  if (format == PLAIN && !STRIDED) {
    let shorts = (uint16_t4*)(row + uint(16 * chunk));
    if (BFLOAT) return Chunk(asfloat(uint4(shorts[0]) << 16), asfloat(uint4(shorts[1]) << 16));
    return Chunk(float4(bit_cast<half4>(shorts[0])), float4(bit_cast<half4>(shorts[1])));
  }
#endif
  if (format == PLAIN) return unpack_chunk(load_plain_chunk(row, stride, chunk));
  if (format == FP8) {
    const uint2 bytes = load_eight_bytes(row, stride, 8 * chunk, true);
    return Chunk(from_e4m3(bytes.x), from_e4m3(bytes.y));
  }
  const int block = (chunk >> 2) * block_bytes(format), place = chunk & (format == Q8_0 ? 3 : 1);
  const uint scale = STRIDED ? load_byte(row + block * stride) | load_byte(row + (block + 1) * stride) << 8
                             : load_short(row + uint(block));
  const uint2 bytes = load_eight_bytes(row, stride, block + BLOCK_SCALE_BYTES + 8 * place, false);
  const uint2 levels = format == Q8_0 ? bytes ^ 0x80808080 : bytes >> 2 * (chunk & 2) & 0x0F0F0F0F;
  const float zero = format == Q8_0 ? 128 : 8;
  Chunk values = Chunk(bytes_of(levels.x) - zero, bytes_of(levels.y) - zero);
  values.scale(unpack(scale, false).x);
  return values;
}

// The same in Q's type, for shared memory. fp16 is left to the driver's quick conversion.
uint4 load_packed_chunk(int format, Address row, int64_t stride, int chunk) {
  if (format == PLAIN) return load_plain_chunk(row, stride, chunk);
  const Chunk values = load_chunk(format, row, stride, chunk);
  const float2 pairs[4] = {values.low.xy, values.low.zw, values.high.xy, values.high.zw};
  uint4 packed;
  [ForceUnroll] for (int i = 0; i < 4; ++i) packed[i] = BFLOAT ? pack(pairs[i]) : packHalf2x16(pairs[i]);
  return packed;
}
