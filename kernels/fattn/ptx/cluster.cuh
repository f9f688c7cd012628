// Clusters: blocks that run at the same time and can read each other's shared memory.
// Before 9.0 every block is a cluster of its own.
#pragma once

#include <ptxwheel.cuh>

#include "../common/types.cuh"

INLINE int cluster_blocks() {
  int blocks;
  asm(PTXWHEEL_ASM_SINCE(900, "mov.u32 %0, %%cluster_nctarank;", "mov.u32 %0, 1;") : "=r"(blocks));
  return blocks;
}

INLINE int rank_in_cluster() {
  int rank;
  asm(PTXWHEEL_ASM_SINCE(900, "mov.u32 %0, %%cluster_ctarank;", "mov.u32 %0, 0;") : "=r"(rank));
  return rank;
}

// As __syncthreads(), for all threads of the cluster.
INLINE void sync_cluster() {
  asm volatile(PTXWHEEL_ASM_SINCE(900, "barrier.cluster.arrive; barrier.cluster.wait;", "bar.sync 0;")
               ::: "memory");
}

// `address` is where the 16 bytes would be in this block's own shared memory.
INLINE uint4 load_from_block(int rank, u32 address) {
  uint4 bits;
  asm volatile(PTXWHEEL_ASM_SINCE(900,
                                  "{.reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; "
                                  "ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [a];}",
                                  "ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];")
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "r"(address), "r"(rank) : "memory");
  return bits;
}
