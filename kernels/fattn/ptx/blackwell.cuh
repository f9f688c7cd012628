// The tensor memory, matrix instructions and paired arithmetic of compute capability 10.0 and 10.3.
//
// An address in tensor memory is lane x 65,536 + column. A warp reaches only its own quarter of the lanes.
// BLOCKS is 1, or 2 where the blocks of a cluster take every product together.
#pragma once

#include "cluster.cuh"
#include "hopper.cuh"

constexpr u32 TENSOR_MEMORY_COLUMNS = 512;

// Writes the address to `result`, in shared memory. The block can allocate nothing more.
INLINE void allocate_tensor_memory(u32 result) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(result), "r"(TENSOR_MEMORY_COLUMNS), "n"(BLOCKS) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(BLOCKS));
}

INLINE void free_tensor_memory(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;"
               ::"r"(address), "r"(TENSOR_MEMORY_COLUMNS), "n"(BLOCKS) : "memory");
}

// A barrier orders tcgen05 instructions only with these on either side of it.
INLINE void fence_before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
INLINE void fence_after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

INLINE void wait_for_tensor_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
INLINE void wait_for_tensor_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

#define EACH_4(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define EACH_16(kind, i) EACH_4(kind, i), EACH_4(kind, i + 4), EACH_4(kind, i + 8), EACH_4(kind, i + 12)

// Each thread moves consecutive columns of its own lane.
INLINE void load_32_columns(u32 address, float* d) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 {" NAMES_32 "}, [%32];"
               : EACH_16("=f", 0), EACH_16("=f", 16) : "r"(address) : "memory");
}

INLINE void store_16_columns(u32 address, const u32* d) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {" NAMES_16 "};"
               ::EACH_16("r", 0), "r"(address) : "memory");
}

// d, in tensor memory, = or += a * b. One thread issues it. `shape` is the instruction descriptor.
INLINE void mma_from_shared(u32 d, u64 a, u64 b, u32 shape, bool add) {
  asm volatile("{.reg .pred add; setp.ne.b32 add, %4, 0;"
               "tcgen05.mma.cta_group::%5.kind::f16 [%0], %1, %2, %3, add;}"
               ::"r"(d), "l"(a), "l"(b), "r"(shape), "r"(u32(add)), "n"(BLOCKS) : "memory");
}

INLINE void mma_from_tensor_memory(u32 d, u32 a, u64 b, u32 shape, bool add) {
  asm volatile("{.reg .pred add; setp.ne.b32 add, %4, 0;"
               "tcgen05.mma.cta_group::%5.kind::f16 [%0], [%1], %2, %3, add;}"
               ::"r"(d), "r"(a), "l"(b), "r"(shape), "r"(u32(add)), "n"(BLOCKS) : "memory");
}

// Arrives at the barrier of each block once every product that this thread has issued is complete.
INLINE void arrive_after_products(u32 barrier) {
  if constexpr (BLOCKS == 1)
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(barrier) : "memory");
  else
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
                 "[%0], %1;" ::"r"(barrier), "h"(u16(3)) : "memory");
}

// A place in the shared memory of either block.
struct ClusterAddress {
  u32 bits;

  INLINE ClusterAddress(int rank, u32 own_address) : bits(own_address) {
    if constexpr (BLOCKS == 2) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(bits) : "r"(rank));
  }
};

INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void mbarrier_arrive(ClusterAddress barrier) {
  if constexpr (BLOCKS == 1) mbarrier_arrive(barrier.bits);
  else asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier.bits) : "memory");
}

INLINE void mbarrier_arrive_expecting(ClusterAddress barrier, u32 bytes) {
  if constexpr (BLOCKS == 1) mbarrier_arrive_expecting(barrier.bits, bytes);
  else
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
                 ::"r"(barrier.bits), "r"(bytes) : "memory");
}

INLINE void tma_load(u32 target, const TensorMap& map, Box box, ClusterAddress barrier) {
  if constexpr (BLOCKS == 1) tma_load(target, map, box, barrier.bits);
  else
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2 "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(target), "l"(&map), COORDINATES(box), "r"(barrier.bits) : "memory");
}

// The 16 bytes count towards those that the barrier expects.
INLINE void store_async(ClusterAddress target, uint4 bits, ClusterAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
               "[%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(target.bits), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(barrier.bits)
               : "memory");
}

// NaN if any of them is.
INLINE float largest_of(float a, float b, float c) {
  asm("max.NaN.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

// Two floats in neighbouring registers, on which one instruction works.
struct Pair {
  u64 bits;

  INLINE Pair() {}
  INLINE Pair(float x, float y) { asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "f"(x), "f"(y)); }
  INLINE Pair(float both) : Pair(both, both) {}
  INLINE void unpack(float& x, float& y) const {
    asm("mov.b64 {%0, %1}, %2;" : "=f"(x), "=f"(y) : "l"(bits));
  }
};

#define PAIR_OPERATION(name, instruction)                                               \
  INLINE Pair name(Pair a, Pair b) {                                                    \
    Pair d;                                                                             \
    asm(instruction ".f32x2 %0, %1, %2;" : "=l"(d.bits) : "l"(a.bits), "l"(b.bits));    \
    return d;                                                                           \
  }
PAIR_OPERATION(operator+, "add.rn")
PAIR_OPERATION(operator-, "sub.rn")
PAIR_OPERATION(operator*, "mul.rn")
PAIR_OPERATION(add_rounding_down, "add.rm")

INLINE Pair multiply_add(Pair a, Pair b, Pair c) {
  Pair d;
  asm("fma.rn.f32x2 %0, %1, %2, %3;" : "=l"(d.bits) : "l"(a.bits), "l"(b.bits), "l"(c.bits));
  return d;
}
