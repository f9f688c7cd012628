// A small attention kernel that has run, and was right, on an H100. Change nothing below this comment.
// bf16, head size 128, [batch, seq, heads, 128], equal lengths divisible by 128.
// Two warpgroups own 64 query rows each. K and V arrive by TMA, issued by a third warpgroup that
// gives its registers away (PRODUCER=1) or by one thread of the second (PRODUCER=0, no setmaxnreg).
#ifndef PRODUCER
#define PRODUCER 1
#endif
typedef unsigned u32;
typedef unsigned long long u64;
struct alignas(64) TensorMap { u64 opaque[16]; };

#define INLINE __device__ __forceinline__
#define F8(d, i) "+f"(d[i]), "+f"(d[i+1]), "+f"(d[i+2]), "+f"(d[i+3]), "+f"(d[i+4]), "+f"(d[i+5]), "+f"(d[i+6]), "+f"(d[i+7])
#define F64(d) F8(d, 0), F8(d, 8), F8(d, 16), F8(d, 24), F8(d, 32), F8(d, 40), F8(d, 48), F8(d, 56)
#define D64 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}"

constexpr u32 HALF_TILE = 128 * 64 * 2;  // one TMA box: 128 rows of 64 columns, 128-byte swizzle
constexpr u32 TILE = 2 * HALF_TILE;
constexpr int STAGES = 2;

INLINE void bar_init(u32 bar, u32 count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count)); }
INLINE void bar_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
INLINE void bar_wait(u32 bar, u32 parity) {
  u32 done;
  do asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                  : "=r"(done) : "r"(bar), "r"(parity) : "memory");
  while (!done);
}
INLINE void load_tile(u32 dst, const TensorMap& map, u32 bar, int head, int row, int batch) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(TILE) : "memory");
  for (int half = 0; half < 2; ++half)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6}], [%2];"
                 ::"r"(dst + half * HALF_TILE), "l"(&map), "r"(bar), "r"(half * 64), "r"(head), "r"(row), "r"(batch) : "memory");
}
INLINE u64 descriptor(u32 address, u32 leading) {
  return (address & 0x3FFFF) >> 4 | u64(leading >> 4) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}
INLINE void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// The empty asm keeps the compiler from reading an accumulator before the wait.
template <int PENDING> INLINE void wg_wait(float (&d)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  asm volatile("" : F64(d)::"memory");
}
INLINE void issue_qk(float (&s)[64], u32 q, u32 k) {
  wg_fence();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 step = i / 4 * HALF_TILE + i % 4 * 32;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " D64 ", %64, %65, p, 1, 1, 0, 0;}"
                 : F64(s) : "l"(descriptor(q, 16) + step / 16), "l"(descriptor(k, 16) + step / 16), "r"(i));
  }
  wg_commit();
}
INLINE void issue_pv(float (&o)[64], const u32 (&p)[32], u32 v) {
  wg_fence();
#pragma unroll
  for (int i = 0; i < 8; ++i)
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " D64 ", {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : F64(o) : "r"(p[4 * i]), "r"(p[4 * i + 1]), "r"(p[4 * i + 2]), "r"(p[4 * i + 3]), "l"(descriptor(v, HALF_TILE) + i * 128));
  wg_commit();
}
INLINE float exp2_fast(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE u32 pack(float low, float high) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high)); return r; }

struct Softmax {
  float max[2], sum[2], rescale[2];
  INLINE void step(float (&s)[64], float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = max[r];
#pragma unroll
      for (int j = 0; j < 32; ++j) top = fmaxf(top, s[j / 2 * 4 + r * 2 + j % 2]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      rescale[r] = exp2_fast((max[r] - top) * scale);
      max[r] = top;
      sum[r] *= rescale[r];
#pragma unroll
      for (int j = 0; j < 32; ++j) {
        float& x = s[j / 2 * 4 + r * 2 + j % 2];
        x = exp2_fast(fmaf(x, scale, -top * scale));
        sum[r] += x;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(256 + 128 * PRODUCER, 1)
attention(const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
          const __grid_constant__ TensorMap v_map, u32* out, int seq, int causal, float scale_log2) {
  extern __shared__ char raw[];
  const u32 q_tile = (u32(__cvta_generic_to_shared(raw)) + 1023) & ~1023u;
  const u32 k_tiles = q_tile + TILE, v_tiles = k_tiles + STAGES * TILE, q_full = v_tiles + STAGES * TILE;
  const u32 k_full = q_full + 8, v_full = k_full + 8 * STAGES, k_free = v_full + 8 * STAGES, v_free = k_free + 8 * STAGES;
  const int block = gridDim.x - 1 - blockIdx.x, head = blockIdx.y, batch = blockIdx.z;
  const int tiles = causal ? block + 1 : seq / 128;
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0) + !PRODUCER;
  if (threadIdx.x == 0) {
    bar_init(q_full, 1);
    for (int i = 0; i < 8 * STAGES; i += 8) bar_init(k_full + i, 1), bar_init(v_full + i, 1), bar_init(k_free + i, 8), bar_init(v_free + i, 8);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  // Last tile first, so that only the first step needs the causal mask.
  auto feed = [&](const TensorMap& map, u32 buffers, u32 full, u32 free, int t) {
    if (t >= tiles) return;
    const int stage = t % STAGES;
    bar_wait(free + 8 * stage, (t / STAGES & 1) ^ 1);
    load_tile(buffers + stage * TILE, map, full + 8 * stage, head, (tiles - 1 - t) * 128, batch);
  };
  const bool feeds = threadIdx.x == (PRODUCER ? 0 : 128);
  if (feeds) {
    load_tile(q_tile, q_map, q_full, head, block * 128, batch);
    for (int t = 0; t < STAGES; ++t) feed(k_map, k_tiles, k_full, k_free, t), feed(v_map, v_tiles, v_full, v_free, t);
  }

  if (PRODUCER && group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (feeds)
      for (int t = STAGES; t < tiles; ++t) feed(k_map, k_tiles, k_full, k_free, t), feed(v_map, v_tiles, v_full, v_free, t);
  } else {
    if (PRODUCER) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const int lane = threadIdx.x % 32, row = (threadIdx.x - 128 * PRODUCER) / 32 * 16 + lane / 4;
    const u32 q = q_tile + (group - 1) * 64 * 128;
    const float minus_inf = __int_as_float(0xFF800000);
    float s[64], o[64] = {};
    u32 p[32];
    Softmax softmax{{minus_inf, minus_inf}, {0, 0}};

    bar_wait(q_full, 0);
    bar_wait(k_full, 0);
    issue_qk(s, q, k_tiles);
    wg_wait<0>(s);
    if (lane == 0) bar_arrive(k_free);
    if (!PRODUCER && feeds) feed(k_map, k_tiles, k_full, k_free, STAGES);
    if (causal)
#pragma unroll
      for (int i = 0; i < 64; ++i)
        if (i / 4 * 8 + lane % 4 * 2 + i % 2 > row + i % 4 / 2 * 8) s[i] = minus_inf;
    softmax.step(s, scale_log2);
#pragma unroll
    for (int i = 0; i < 32; ++i) p[i] = pack(s[2 * i], s[2 * i + 1]);

    // The two groups take turns to issue, so one's softmax runs under the other's products.
    if (group == 2) asm volatile("bar.arrive 1, 256;");
#pragma unroll 1
    for (int t = 1; t < tiles; ++t) {
      const int stage = t % STAGES, before = (t - 1) % STAGES;
      bar_wait(k_full + 8 * stage, t / STAGES & 1);
      asm volatile("bar.sync %0, 256;" ::"r"(group));
      issue_qk(s, q, k_tiles + stage * TILE);
      bar_wait(v_full + 8 * before, (t - 1) / STAGES & 1);
      issue_pv(o, p, v_tiles + before * TILE);
      asm volatile("bar.arrive %0, 256;" ::"r"(3 - group));
      wg_wait<1>(s);
      if (lane == 0) bar_arrive(k_free + 8 * stage);
      softmax.step(s, scale_log2);
      wg_wait<0>(o);
      if (lane == 0) bar_arrive(v_free + 8 * before);
      if (!PRODUCER && feeds) feed(k_map, k_tiles, k_full, k_free, t + STAGES), feed(v_map, v_tiles, v_full, v_free, t - 1 + STAGES);
#pragma unroll
      for (int i = 0; i < 64; ++i) o[i] *= softmax.rescale[i % 4 / 2];
#pragma unroll
      for (int i = 0; i < 32; ++i) p[i] = pack(s[2 * i], s[2 * i + 1]);
    }
    if (group == 1) asm volatile("bar.sync 1, 256;");
    const int last = (tiles - 1) % STAGES;
    bar_wait(v_full + 8 * last, (tiles - 1) / STAGES & 1);
    issue_pv(o, p, v_tiles + last * TILE);
    wg_wait<0>(o);

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = softmax.sum[r] + __shfl_xor_sync(~0u, softmax.sum[r], 1);
      const float inverse = __fdividef(1, sum + __shfl_xor_sync(~0u, sum, 2));
      u32* dst = out + ((u64(batch) * seq + block * 128 + row + 8 * r) * gridDim.y + head) * 64 + lane % 4;
#pragma unroll
      for (int j = 0; j < 16; ++j) dst[4 * j] = pack(o[4 * j + 2 * r] * inverse, o[4 * j + 2 * r + 1] * inverse);
    }
  }
}
