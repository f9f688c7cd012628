// An epilogue warp: normalises and writes 32 rows of each half, while the others go on to the next job.
#pragma once

#include "../common/epilogue.cuh"
#include "storage.cuh"

class EpilogueWarp {
 public:
  INLINE EpilogueWarp(const Problem& problem, const TensorMaps& tensor_maps, int warp_index)
      : p(problem), maps(tensor_maps), warp(warp_index % 4) {}

  INLINE void run() {
    storage.for_each_job([&](const Job& job) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) finish(job, half);
    });
    tma_store_wait();
  }

 private:
  const Problem& p;
  const TensorMaps& maps;
  const int warp;
  Storage storage;
  u32 parities = 0;  // of the number of outputs that each half has had

  INLINE void finish(const Job& job, int half) {
    const int first_row = first_own_row(half) + warp * 32;
    const bool saw_keys = !job.halves[half].for_warp().is_empty();
    float2 total{LOWEST_SCORE, 0.0f};
    if (saw_keys) {
      storage.output_channel(half).wait_until_full(parities >> half);
      fence_after_barrier();
      parities ^= 1 << half;
      total = load_shared<float2>(storage.total(half));
    }
    if (first_row < broadcast(job.item.rows))
      write_rows(job.item, first_row, total, saw_keys, storage.tensor_memory(warp) + output_column(half));
    if (!saw_keys) return;
    fence_before_barrier();
    __syncwarp();
    if (lane_index() < BLOCKS) mbarrier_arrive({lane_index(), storage.output_channel(half).free(0)});
  }

  INLINE void write_rows(const WorkItem& item, int first_row, float2 total, bool saw_keys, u32 output) const {
    const Row row = row_of(p, item, first_row + lane_index());
    const bool is_own = first_row + lane_index() < item.rows;
    const float factor = write_total(item, row, is_own, total.x, total.y);
    // TMA stops at the tensor's end, but not at a packed sequence's.
    const bool by_tma = p.tma_output && __all_sync(ALL_LANES, is_own);
    if (by_tma) tma_store_wait(), __syncwarp();
#pragma unroll 1
    for (int column = 0; column < HEAD_SIZE; column += 32) {
      float values[32];
      if (saw_keys) load_scaled_columns(output + column, factor, values);
      else
#pragma unroll
        for (float& value : values) value = 0.0f * factor;  // NaN for an invalid item
      if (by_tma) stage(column, values);
      else if (is_own) store(item, row, column, values);
    }
    if (by_tma) store_by_tma(item, first_row);
  }

  // Writes the log-sum-exp, or a split's total for the merge, and returns what the output is multiplied by.
  INLINE float write_total(const WorkItem& item, Row row, bool is_own, float maximum, float sum) const {
    const float inverse_gain = Softmax().inverse_gain();
    sum *= item.is_invalid() ? NOT_A_NUMBER : inverse_gain;
    if (p.partials) {
      if (is_own)
        store_global(partial_total(p, item.split, output_row_index(p, item, row)), float2{maximum, sum});
      return inverse_gain;
    }
    const RowTotal total = total_row(p, row.head, maximum, sum);
    if (p.lse && is_own)
      store_global(p.lse + p.lse_strides.offset(item.batch, item.first_token + row.query, row.head),
                   total.log_sum_exp);
    return total.factor * inverse_gain;
  }

  INLINE static uint4 pack_chunk(const float* values) {
    return {pack(values[0], values[1]), pack(values[2], values[3]), pack(values[4], values[5]),
            pack(values[6], values[7])};
  }

  INLINE void stage(int column, const float (&values)[32]) const {
    const u32 start = storage.output(warp) + swizzled_offset<32>(lane_index(), column / 8);
#pragma unroll
    for (int i = 0; i < 32; i += 8) store_shared(swizzled_step<32>(start, 0, i / 8), pack_chunk(values + i));
  }

  INLINE void store_by_tma(const WorkItem& item, int first_row) const {
    fence_async_proxy();
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int column = 0; column < HEAD_SIZE; column += PANEL_COLUMNS)
      tma_store(maps.out, query_box(p, item, first_row, column),
                storage.output(warp) + column_offset<32>(column));
    tma_store_commit();
  }

  INLINE void store(const WorkItem& item, Row row, int column, const float (&values)[32]) const {
    if (p.partials) {
      float* start = partial_output(p, item.split, output_row_index(p, item, row)) + column;
#pragma unroll
      for (int i = 0; i < 32; i += 4)
        store_global(start + i, float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
    } else {
      char* start = p.out + p.out_strides.offset(item.batch, item.first_token + row.query, row.head);
#pragma unroll
      for (int i = 0; i < 32; i += 8) store_global(start + 2 * (column + i), pack_chunk(values + i));
    }
  }
};
