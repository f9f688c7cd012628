// The wrappers of kernels/fattn/ptx/, on the emulated GPU. Defining their guards leaves the real ones out.
#pragma once
#define FATTN_PTX_CORE
#define FATTN_PTX_MMA
#define FATTN_PTX_HOPPER

#include "builtins.hpp"
#include "common/types.cuh"

// core.cuh
#define GRID_CONSTANT

inline u32 shared_base() { return machine::SHARED_BASE; }

template <class T> T load_shared(u32 address) {
  return *static_cast<const T*>(machine::shared_for_read(address, sizeof(T)));
}

template <class T> void store_shared(u32 address, const T& value) {
  *static_cast<T*>(machine::shared_for_write(address, sizeof(T))) = value;
}

template <class T> T load_global(const void* address) {
  machine::check_global(address, sizeof(T), false);
  return *static_cast<const T*>(address);
}

template <class T> void store_global(void* address, T value) {
  machine::check_global(address, sizeof(T), true);
  *static_cast<T*>(address) = value;
}

inline float exp2_fast(float x) { return machine::exp2_approx(x); }
inline float log2_fast(float x) { return __builtin_log2f(x); }
inline float reciprocal_fast(float x) { return 1.0f / x; }
inline float tanh_approx(float x) { return machine::tanh_approx(x); }
inline float f16_to_float(u16 bits) { return machine::widen(bits, false); }

inline u32 pack_f16(float low, float high) {
  return machine::narrow(low, false) | u32(machine::narrow(high, false)) << 16;
}

inline u32 convert_to_bf16(float low, float high) {
  return machine::narrow(low, true) | u32(machine::narrow(high, true)) << 16;
}

// mma.cuh
using machine::cp_async, machine::cp_async_commit;
template <int PENDING> void cp_async_wait() { machine::cp_async_wait(PENDING); }
inline void load_matrices(u32 (&r)[4], u32 row_address) { machine::load_matrices(r, row_address, false); }
inline void load_matrices_transposed(u32 (&r)[4], u32 address) { machine::load_matrices(r, address, true); }

inline void mma_k8(float* d, u32 a0, u32 a1, u32 b) {
  const u32 a[] = {a0, a1};
  machine::mma(d, a, &b, 8, false);
}

template <bool BFLOAT> void mma_k16(float* d, const u32* a, u32 b0, u32 b1) {
  const u32 b[] = {b0, b1};
  machine::mma(d, a, b, 16, BFLOAT);
}

// hopper.cuh
using machine::fence_async_proxy, machine::mbarrier_init, machine::mbarrier_wait;
using machine::tma_store_commit, machine::tma_store_wait, machine::wgmma_commit, machine::wgmma_fence;
template <int REGISTERS> void release_registers() { machine::sync_warp(); }
template <int REGISTERS> void claim_registers() { machine::sync_warp(); }
inline bool elect_one() { return machine::sync_warp(), lane_index() == 0; }
inline void named_barrier_sync(int id, int threads) { machine::barrier(id, threads, true); }
inline void named_barrier_arrive(int id, int threads) { machine::barrier(id, threads, false); }
inline void mbarrier_arrive(u32 barrier) { machine::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) { machine::mbarrier_arrive(barrier, bytes); }
inline void store_matrices(u32 row_address, const u32 (&r)[4]) { machine::store_matrices(r, row_address); }
template <int PENDING> void wgmma_wait() { machine::wgmma_wait(PENDING); }
template <class T, int N> void pin(T (&)[N]) {}

inline void tma_load(u32 shared, const TensorMap& map, u32 barrier, int column, int row, int head,
                     int batch) {
  machine::tma_load({&map, shared, column, row, head, batch}, barrier);
}

inline void tma_store(const TensorMap& map, u32 shared, int column, int row, int head, int batch) {
  machine::tma_store({&map, shared, column, row, head, batch});
}

template <bool BFLOAT, int N, bool ADD> void wgmma_shared(float* d, u64 a, u64 b) {
  machine::wgmma({d, nullptr, a, b, N, BFLOAT, ADD});
}

template <bool BFLOAT, int N> void wgmma_registers(float* d, const u32* a, u64 b) {
  machine::wgmma({d, a, 0, b, N, BFLOAT, true});
}
