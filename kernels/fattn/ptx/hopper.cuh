// Hopper's barriers, tensor copies and warpgroup matrix instructions.
#pragma once

#include "core.cuh"

template <int REGISTERS> INLINE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> INLINE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

INLINE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INLINE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane of the warp, the same each time. Unlike a test of the lane's index, it lets the
// assembler keep a TMA copy's operands in uniform registers.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

INLINE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase with this parity is complete; on a new barrier, parity 1 is.
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra WAIT;}" ::"r"(barrier), "r"(parity) : "memory");
}

// Makes this thread's earlier stores to shared memory visible to TMA and wgmma.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The first element of the box that a copy moves, in a tensor of [batch, row, head, column].
struct Box {
  int column, head, row, batch;
};

#define COORDINATES(box) "r"(box.column), "r"(box.head), "r"(box.row), "r"(box.batch)

INLINE void tma_load(u32 target, const TensorMap& map, Box box, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(target), "l"(&map), COORDINATES(box), "r"(barrier) : "memory");
}

INLINE void tma_store(const TensorMap& map, Box box, u32 source) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               ::"l"(&map), COORDINATES(box), "r"(source) : "memory");
}

// Brings a box into the L2 cache.
INLINE void tma_prefetch(const TensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), COORDINATES(box));
}

// These two move contiguous bytes, a multiple of 16.
INLINE void bulk_load(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

INLINE void bulk_add(void* target, u32 source, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(target), "r"(source), "r"(bytes) : "memory");
}

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's stores have read their shared memory.
INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Returns once they have also been written.
INLINE void tma_store_finish() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// An 8x8 matrix of 16-bit elements, of which each lane holds two.
INLINE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE void store_matrices(u32 row_address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row_address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Written with a shift and an OR, this would take more instructions.
INLINE u64 join_words(u32 low, u32 high) {
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across a wgmma fence or wait.
template <int N> INLINE void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int N> INLINE void pin(u32 (&a)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_56 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16 SUMS_8(0), SUMS_8(8)
#define SUMS_32 SUMS_16, SUMS_8(16), SUMS_8(24)
#define SUMS_40 SUMS_32, SUMS_8(32)
#define SUMS_64 SUMS_40, SUMS_8(40), SUMS_8(48), SUMS_8(56)
#define SUMS_96 SUMS_64, SUMS_8(64), SUMS_8(72), SUMS_8(80), SUMS_8(88)

#define WGMMA_OF(type, n, count, tail, ...)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##count "}, " tail \
               : SUMS_##count : __VA_ARGS__)
#define WGMMA(...)                                         \
  do {                                                     \
    if constexpr (BFLOAT) WGMMA_OF("bf16", __VA_ARGS__);   \
    else WGMMA_OF("f16", __VA_ARGS__);                     \
  } while (false)

// d (64xN) = or += a (64x16) * b (Nx16), both in shared memory. The 16 are contiguous, unless transposed.
template <bool BFLOAT, int N, bool ADD, bool TRANSPOSED_A = false, bool TRANSPOSED_B = false>
INLINE void wgmma_shared(float* d, u64 a, u64 b) {
  static_assert(N == 32 || N == 64 || N == 80 || N == 128 || N == 192);
#define FACTORS "l"(a), "l"(b), "n"(int(ADD)), "n"(int(TRANSPOSED_A)), "n"(int(TRANSPOSED_B))
  if constexpr (N == 32) WGMMA(32, 16, "%16, %17, %18, 1, 1, %19, %20;", FACTORS);
  if constexpr (N == 64) WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36;", FACTORS);
  if constexpr (N == 80) WGMMA(80, 40, "%40, %41, %42, 1, 1, %43, %44;", FACTORS);
  if constexpr (N == 128) WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68;", FACTORS);
  if constexpr (N == 192) WGMMA(192, 96, "%96, %97, %98, 1, 1, %99, %100;", FACTORS);
#undef FACTORS
}

// d (64xN) += a (64x16, in registers) * b (16xN, in shared memory with N contiguous).
template <bool BFLOAT, int N> INLINE void wgmma_registers(float* d, const u32* a, u64 b) {
  static_assert(N == 64 || N == 128);
  if constexpr (N == 64)
    WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
          "l"(b));
  if constexpr (N == 128)
    WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
          "l"(b));
}
