// The built-in functions that exist for both `long` and `unsigned long`. before.h includes this for each.
// One more `long` gives the type whose precompiled functions have 64 bits.

#define PTXWHEEL_LOAD(name) \
  inline __device__ PTXWHEEL_LONG name(const PTXWHEEL_LONG* p) { return name((const PTXWHEEL_LONG long*)p); }
PTXWHEEL_LOAD(__ldg)
PTXWHEEL_LOAD(__ldca)
PTXWHEEL_LOAD(__ldcg)
PTXWHEEL_LOAD(__ldcs)
PTXWHEEL_LOAD(__ldcv)
PTXWHEEL_LOAD(__ldlu)

#define PTXWHEEL_STORE(name) \
  inline __device__ void name(PTXWHEEL_LONG* p, PTXWHEEL_LONG x) { name((PTXWHEEL_LONG long*)p, x + 0LL); }
PTXWHEEL_STORE(__stcg)
PTXWHEEL_STORE(__stcs)
PTXWHEEL_STORE(__stwb)
PTXWHEEL_STORE(__stwt)

#define PTXWHEEL_SHUFFLE(name, Lane)                                                          \
  inline __device__ PTXWHEEL_LONG name(unsigned mask, PTXWHEEL_LONG x, Lane lane, int width) { \
    return name(mask, (PTXWHEEL_LONG long)x, lane, width);                                    \
  }
PTXWHEEL_SHUFFLE(__shfl_sync, int)
PTXWHEEL_SHUFFLE(__shfl_xor_sync, int)
PTXWHEEL_SHUFFLE(__shfl_up_sync, unsigned)
PTXWHEEL_SHUFFLE(__shfl_down_sync, unsigned)

#if __CUDA_ARCH__ < 700
#define PTXWHEEL_OLD_SHUFFLE(name, Lane)                                       \
  inline __device__ PTXWHEEL_LONG name(PTXWHEEL_LONG x, Lane lane, int width) { \
    return name((PTXWHEEL_LONG long)x, lane, width);                           \
  }
PTXWHEEL_OLD_SHUFFLE(__shfl, int)
PTXWHEEL_OLD_SHUFFLE(__shfl_xor, int)
PTXWHEEL_OLD_SHUFFLE(__shfl_up, unsigned)
PTXWHEEL_OLD_SHUFFLE(__shfl_down, unsigned)
#else
inline __device__ unsigned __match_any_sync(unsigned mask, PTXWHEEL_LONG x) {
  return __match_any_sync(mask, (PTXWHEEL_LONG long)x);
}
inline __device__ unsigned __match_all_sync(unsigned mask, PTXWHEEL_LONG x, int* all) {
  return __match_all_sync(mask, (PTXWHEEL_LONG long)x, all);
}
#endif

#define PTXWHEEL_MAKER(size) inline __device__ PTXWHEEL_VECTOR(, size) PTXWHEEL_VECTOR(make_, size)
PTXWHEEL_MAKER(1)(PTXWHEEL_LONG x) { return {x}; }
PTXWHEEL_MAKER(2)(PTXWHEEL_LONG x, PTXWHEEL_LONG y) { return {x, y}; }
PTXWHEEL_MAKER(3)(PTXWHEEL_LONG x, PTXWHEEL_LONG y, PTXWHEEL_LONG z) { return {x, y, z}; }
PTXWHEEL_MAKER(4)(PTXWHEEL_LONG x, PTXWHEEL_LONG y, PTXWHEEL_LONG z, PTXWHEEL_LONG w) { return {x, y, z, w}; }

#undef PTXWHEEL_LONG
#undef PTXWHEEL_VECTOR
