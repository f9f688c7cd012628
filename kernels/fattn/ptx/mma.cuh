// Warp-level matrix instructions and asynchronous copies, with their stand-ins for 7.5.
#ifndef FATTN_PTX_MMA
#define FATTN_PTX_MMA

#include "core.cuh"

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_ASYNC_COPY = true;
#else
constexpr bool HAS_ASYNC_COPY = false;
#endif

// Copies 16 bytes, or writes zeros without reading. The bytes are there after copy_wait.
INLINE void copy_async(u32 destination, const void* source, bool read) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(destination), "l"(source), "r"(read ? 16 : 0) : "memory");
#else
  store_shared(destination, read ? load_global<uint4>(source) : uint4{});
#endif
}

INLINE void copy_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> INLINE void copy_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Four 8x8 matrices; lanes 8i to 8i + 7 name the rows of matrix i.
INLINE void load_matrices(u32 (&r)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row_address) : "memory");
}

INLINE void load_matrices_transposed(u32 (&r)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row_address) : "memory");
}

#define MMA_K16(type)                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void mma_k8(float* d, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}

// d (16x8) += a (16x16) * b (16x8)
template <bool BFLOAT> INLINE void mma(float* d, const u32* a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (BFLOAT) MMA_K16("bf16");
  else MMA_K16("f16");
#else
  static_assert(!BFLOAT, "tensor cores take bf16 from 8.0 on");
  mma_k8(d, a[0], a[1], b0);
  mma_k8(d, a[2], a[3], b1);
#endif
}

#endif
