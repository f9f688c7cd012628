// Works out a row's softmax again where its log-sum-exp, one fp32 number, is too coarse to give the weights.
//
// A warp owns eight rows, and reads its operands straight from global memory. That is slow, but such rows
// are rare. Among logits this large the last bit of a score decides the weights, so the products are summed
// exactly as the main kernel sums them.
#pragma once

#include "../common/dropout.cuh"
#include "../common/mask.cuh"
#include "../common/softmax.cuh"
#include "../ptx/gradients.cuh"
#include "gradients.cuh"

// Up to this size, the log-sum-exp gives the weights within 2^-8.
constexpr float LARGEST_LSE = 16384.0f;

// A row of q, k, v or d_out. It is all zeros if `address` is null, and from `size` on.
struct Vector {
  const char* address;
  i64 stride;
  int size;

  INLINE u16 bits(int column) const {
    return address && column < size ? load_global<u16>(address + column * stride) : u16(0);
  }
  INLINE u32 pair(int column) const { return bits(column) | u32(bits(column + 1)) << 16; }
};

// With __CUDA_ARCH__ in an expression, each target would need a compile of its own.
#if __CUDA_ARCH__ >= 800
constexpr bool HAS_BF16_MMA = true;
#else
constexpr bool HAS_BF16_MMA = false;
#endif

// Adds the lane's row times eight keys to the first half of a fragment. `key_of(i)` gives their vectors.
template <class KeyOf> INLINE void multiply_row_by_keys(const Vector& row, KeyOf key_of, float* sums) {
#if __CUDA_ARCH__ >= 750
  if (HAS_BF16_MMA || !is_bf16()) {
    const Vector key = key_of(lane_row(0));
#pragma unroll 1
    for (int first = 0; first < row.size; first += 16) {
      const int column = first + lane_column();
      const u32 left[4] = {row.pair(column), 0, row.pair(column + 8), 0};
#if __CUDA_ARCH__ >= 800
      mma_k16_of_type(is_bf16(), sums, left, key.pair(column), key.pair(column + 8));
#else
      mma<false>(sums, left, key.pair(column), key.pair(column + 8));
#endif
    }
    return;
  }
#endif
  const Vector keys[2] = {key_of(lane_column()), key_of(lane_column() + 1)};
#pragma unroll 1
  for (int column = 0; column < row.size; ++column)
#pragma unroll
    for (int i = 0; i < 2; ++i)
      sums[i] = fmaf(to_float(row.bits(column)), to_float(keys[i].bits(column)), sums[i]);
}

struct ExactRow {
  float maximum, log_sum_exp;
  float maximum_weight;  // that of a key whose score is `maximum`
  float sink_weight;
  float output_product;  // d_out times the output, which has not been rounded

  // Ring attention passes the log-sum-exp of all shards, which the keys of this one cannot replace.
  INLINE bool accounts_for(float lse) const { return !(lse - log_sum_exp > fabsf(lse) * 0x1p-18f); }
};

// The whole warp calls this, for the rows of `item` from `first_row` on.
INLINE ExactRow recompute_row(const Problem& p, const Gradients& g, const Dropout& dropout,
                              const WorkItem& item, int first_row) {
  constexpr int KEYS = 16, N = KEYS / 2;
  // Addresses are worked out anew for each product, so that ordinary rows do not pay for their registers.
  const auto own_row = [&] { return row_of(p, item, first_row + lane_row(0, thread_from_here() % 32)); };
  const auto own_vector = [&](const char* tensor, const Strides& strides, int size) {
    const Row row = own_row();
    return Vector{tensor + strides.offset(item.batch, item.first_token + row.query, row.head), strides.column,
                  size};
  };
  const int begin = max(item.key_begin, item.position + row_of(p, item, first_row).query - p.window_left);
  const int end =
      min(item.key_end, item.position + row_of(p, item, first_row + 7).query + p.window_right + 1);

  Softmax softmax;
  float product = 0.0f;
#pragma unroll 1
  for (int first_key = begin / KEYS * KEYS; first_key < end; first_key += KEYS) {
    const auto multiply = [&](const Vector& left, const char* tensor, const Strides& strides, float* sums) {
#pragma unroll
      for (int eight = 0; eight < KEYS; eight += 8) {
        const auto key_of = [&](int i) {
          const KeyPlace place = place_of_key(p, item, from_here(first_key + eight + i));
          return Vector{key_address(tensor, strides, place, item.kv_head), strides.column, left.size};
        };
        multiply_row_by_keys(left, key_of, sums + eight / 2);
      }
    };
    float weights[N] = {}, gradients[N] = {};
    multiply(own_vector(p.q, p.q_strides, p.qk_size), p.k, p.k_strides, weights);
    apply_mask(p, item, first_row, KeyTile{first_key, true, true}, weights);
    if (__any_sync(ALL_LANES, softmax.find_largest(p, weights)))
      softmax.raise_maximum(p, weights), product *= softmax.rescale[0];
    softmax.exponentiate(p, weights);
    if (dropout.threshold) drop_weights(p, dropout, item, first_row, first_key, weights);
    multiply(own_vector(g.d_out, g.d_out_strides, p.v_size), p.v, p.v_strides, gradients);
#pragma unroll
    for (int j = 0; j < N / 2; ++j)
      product += weights[fragment_index(0, j)] * gradients[fragment_index(0, j)];
  }
  const float sum = softmax.row_sum(0);
  const RowTotal total = total_row(p, own_row().head, softmax.maximum[0], sum);
  return {softmax.maximum[0], total.log_sum_exp, total.factor, __saturatef(1.0f - sum * total.factor),
          sum_over_row(product) * total.factor * g.dv_scale};
}
