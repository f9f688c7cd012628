// Instructions that only the backward pass uses.
#pragma once

#include "core.cuh"

INLINE void reduce_add(void* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;"
               ::"l"(__cvta_generic_to_global(address)), "f"(value) : "memory");
}

// From 8.0 on. `bfloat` is a JIT-time constant, so the assembler keeps one of the two instructions.
INLINE void mma_k16_of_type(bool bfloat, float* d, const u32* a, u32 b0, u32 b1) {
#define MMA_OPERANDS ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
  asm("{.reg .pred p; setp.ne.u32 p, %10, 0;"
      "@p mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16" MMA_OPERANDS
      "@!p mma.sync.aligned.m16n8k16.row.col.f32.f16.f16" MMA_OPERANDS "}"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(u32(bfloat)));
#undef MMA_OPERANDS
}
