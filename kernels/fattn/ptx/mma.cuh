// Warp-level matrix instructions (7.5 on) and asynchronous copies (8.0 on).
#pragma once

#include "core.cuh"

template <int TO, int FROM> INLINE void cp_async(u32 destination, const void* source, bool read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0+%3], [%1+%4], 16, %2;"
               ::"r"(destination), "l"(source), "r"(read ? 16 : 0), "n"(TO), "n"(FROM) : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices; lanes 8i to 8i + 7 name the rows of matrix i.
template <int OFFSET = 0> INLINE void load_matrices(u32 (&r)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row_address), "n"(OFFSET) : "memory");
}

template <int OFFSET = 0> INLINE void load_matrices_transposed(u32 (&r)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row_address), "n"(OFFSET) : "memory");
}

#define MMA_K16(type, access, addend)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {" addend "};"                   \
      : access(d[0]), access(d[1]), access(d[2]), access(d[3])                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void mma_k8(float* d, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}

template <bool BFLOAT, bool ADD> INLINE void mma_k16(float* d, const u32* a, u32 b0, u32 b1) {
  if constexpr (BFLOAT && ADD) MMA_K16("bf16", "+f", "%0, %1, %2, %3");
  else if constexpr (ADD) MMA_K16("f16", "+f", "%0, %1, %2, %3");
  else if constexpr (BFLOAT) MMA_K16("bf16", "=f", "0f00000000, 0f00000000, 0f00000000, 0f00000000");
  else MMA_K16("f16", "=f", "0f00000000, 0f00000000, 0f00000000, 0f00000000");
}
