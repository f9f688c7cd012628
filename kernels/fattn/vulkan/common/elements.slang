// Reading and writing the element types of tensors and masks.
//
// Memory is touched only in aligned 32-bit words, and all arithmetic is fp32, so no GPU needs 8-bit or
// 16-bit types. Vulkan may assume that no float is infinite or NaN, so tests for those look at the bits.
#pragma once

static const int THREADS = 128;  // the most that every device allows

// A software driver reads memory twice as fast in 16-bit types, which a GPU would gain nothing from.
#ifndef FOR_CPU
#define FOR_CPU 0
#endif

[SpecializationConstant] const bool BFLOAT = false;

// Mirrored by Element in check/features.py.
static const int NO_ELEMENT = 0, BOOLEAN = 1, FLOAT16 = 2, BFLOAT16 = 3, FLOAT32 = 4;
static const int PREPARED = 5, SPARSE = 6;

static const float LOG2_E = 1.4426950409, LN_2 = 0.6931471806;
static const uint INFINITY_BITS = 0x7F800000, SIGN_BIT = 0x80000000, NAN_PAIR = 0x7FFF7FFF;

typealias Address = uint64_t;

// In bytes.
struct Strides {
  int64_t batch, row, head, column;

  int64_t offset(int b, int r, int h) { return b * batch + r * row + h * head; }
}

// Matrices bring Vulkan's memory model, in which a barrier must also make writes available and visible.
void barrier() {
#ifdef M
  const uint WORKGROUP = 2, SEMANTICS = 0x6108;
  spirv_asm { OpControlBarrier $WORKGROUP $WORKGROUP $SEMANTICS };
#else
  GroupMemoryBarrierWithGroupSync();
#endif
}

// A driver may not fuse or reorder these. Slang's `precise` does not tell it so.
#define EXACT(name, operation)                  \
  float name(float a, float b) {                \
    return spirv_asm {                          \
      %value:$$float = operation $a $b;         \
      OpDecorate %value NoContraction;          \
      result:$$float = OpCopyObject %value      \
    };                                          \
  }
EXACT(exact_sum, OpFAdd)
EXACT(exact_product, OpFMul)
EXACT(exact_quotient, OpFDiv)

float minus_infinity() { return asfloat(SIGN_BIT | INFINITY_BITS); }
bool is_minus_infinity(float x) { return asuint(x) == (SIGN_BIT | INFINITY_BITS); }
uint magnitude_bits(float x) { return asuint(x) & ~SIGN_BIT; }
bool is_nan(float x) { return magnitude_bits(x) > INFINITY_BITS; }

uint bit_in_word(Address address) { return 8 * (uint(address) & 3); }
// Masking the low bits would crash lavapipe's compiler when its subgroups have 16 lanes.
Address word_start(Address address) { return address - (uint(address) & 3); }
uint word_around(Address address) { return *(uint*)word_start(address); }
uint load_byte(Address address) { return word_around(address) >> bit_in_word(address) & 0xFF; }
#if FOR_CPU
uint load_short(Address address) { return *(uint16_t*)address; }
#else
uint load_short(Address address) { return word_around(address) >> bit_in_word(address) & 0xFFFF; }
#endif
int load_index(Address vector, int64_t stride, int i) { return *(int*)(vector + i * stride); }

// The rest of the word may be another thread's.
void store_in_word(Address address, uint mask, uint bits) {
  uint* word = (uint*)word_start(address);
  InterlockedAnd(*word, ~(mask << bit_in_word(address)));
  InterlockedOr(*word, (bits & mask) << bit_in_word(address));
}

// Two 16-bit elements, `stride` apart.
void store_pair(Address address, int64_t stride, uint pair) {
  if (stride == 2 && bit_in_word(address) == 0) {
    *(uint*)address = pair;
  } else {
    store_in_word(address, 0xFFFF, pair);
    store_in_word(address + stride, 0xFFFF, pair >> 16);
  }
}

float2 unpack(uint pair, bool is_bf16 = BFLOAT) {
  if (is_bf16) return asfloat(uint2(pair << 16, pair & 0xFFFF0000));
#if FOR_CPU
  return float2(bit_cast<half>(uint16_t(pair)), bit_cast<half>(uint16_t(pair >> 16)));
#else
  return unpackHalf2x16ToFloat(pair);
#endif
}

uint without_low_bits(uint bits, uint count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

// To nearest even. A driver's own conversion may round towards zero.
uint round_to_16_bits(float x, bool is_bf16 = BFLOAT) {
  if (is_nan(x)) return NAN_PAIR & 0xFFFF;
  if (is_bf16) return without_low_bits(asuint(x), 16);
  const uint magnitude = magnitude_bits(x);
  const uint bits = magnitude < asuint(0x1p-14) ? uint(nearest_even(abs(x) * 0x1p24))
                                                : min(without_low_bits(magnitude, 13) - (112 << 10), 0x7C00u);
  return asuint(x) >> 16 & 0x8000 | bits;
}

float nearest_even(float x) { return spirv_asm { result:$$float = OpExtInst glsl450 RoundEven $x }; }

uint pack(float2 pair, bool is_bf16 = BFLOAT) {
  return round_to_16_bits(pair.x, is_bf16) | round_to_16_bits(pair.y, is_bf16) << 16;
}

float load_float(Address address, int element) {
  const uint word = word_around(address);
  return element == FLOAT32 ? asfloat(word) : unpack(word >> bit_in_word(address), element == BFLOAT16).x;
}

// What an element of a user's mask adds to a logit: -inf where it hides the key.
float load_mask_bias(Address address, int element) {
  const float F16_MAX = 65504, LARGEST_BIAS = 1e30;  // still finite once divided by the smallest scale
  if (element == BOOLEAN) return load_byte(address) != 0 ? 0 : minus_infinity();
  const float bias = load_float(address, element);
  if (is_nan(bias)) return bias;
  if ((element == FLOAT32 || element == BFLOAT16) && asint(bias) > asint(LARGEST_BIAS)) return LARGEST_BIAS;
  return asuint(bias) >= asuint(-F16_MAX) ? minus_infinity() : bias;
}

// A mask's class map has a byte for each square cell. The class of several cells is their OR.
static const int MASK_CELL = 64;
static const uint ANY_VISIBLE = 1, ANY_BIAS = 2;

groupshared uint votes;

// The OR of every thread's bits. The whole workgroup calls this, and only once.
uint vote(uint bits, int thread) {
  if (thread == 0) votes = 0;
  barrier();
  if (bits != 0) InterlockedOr(votes, bits);
  barrier();
  return votes;
}
