// Takes a warp's sums from its registers to global memory.
#pragma once

#include "../common/fragment.cuh"
#include "../ptx/gradients.cuh"
#include "key_item.cuh"

// Adds 16 rows to dq, from `tile_row` of the tile that starts at `first_row`. Piece i has 16 columns from
// `first_column` + i x STEP.
//
// A branch would keep the assembler from spreading the additions among other work. So the sums are as wide
// as the tile, and rows past the end, which are zeros, are added to the tile's first rows.
template <int STEP, int PIECES>
INLINE void add_to_dq(const Gradients& g, int first_row, int tile_row, int first_column,
                      const float (&pieces)[PIECES][8]) {
  const KeyItem& item = saved_item();
  const u32 row = first_row + (first_row + tile_row < item.row_end ? tile_row : 0);
  char* sums = item.dq_sums + u64(row / BLOCK_ROWS) * g.dq_block_bytes +
               (first_column * DQ_COLUMN_BYTES + thread_from_here() % 32 * 4);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
    for (int i = 0; i < 8; ++i)
      reduce_add(sums + piece * STEP * DQ_COLUMN_BYTES + i * DQ_VALUE_BYTES, pieces[piece][i]);
}

// Where an item's dk or dv goes, and the factor that its sums still lack.
template <bool VALUES> class KeyResult {
 public:
  float scale;
  int columns;
  i64 key_stride;

  INLINE KeyResult(const Problem& p, const Gradients& g, const KeyItem& item) {
    const WorkItem& own = item.sequence;
    const Strides& strides = VALUES ? g.dv_strides : g.dk_strides;
    scale = own.is_invalid() ? NOT_A_NUMBER
            : VALUES         ? g.dv_scale * inverse_power(weight_gain())
                             : g.dqk_scale * inverse_power(item.gradient_gain);
    columns = VALUES ? p.v_size : p.qk_size;
    result = VALUES ? g.dv : g.dk;
    partials = VALUES ? g.dv_partials + 4 * own.split * g.dv_elements
                      : g.dk_partials + 4 * own.split * g.dk_elements;
    first = strides.offset(own.kv_batch, own.kv_offset + item.first_key, own.kv_head);
    key_stride = strides.row;
  }

  INLINE i64 offset(u32 tile_key, u32 column) const { return first + tile_key * key_stride + 2 * column; }
  INLINE char* rounded(i64 offset) const { return result + offset; }
  // If the rows are split.
  INLINE float* partial(i64 offset) const { return reinterpret_cast<float*>(partials + 2 * offset); }

 private:
  char *result, *partials;
  i64 first;
};

// Takes KEYS x COLUMNS of dk or dv through shared memory, so that whole rows are written at once. This
// overwrites the tiles.
template <int KEYS, int COLUMNS, int THREADS> class KeyGradients {
  static constexpr u32 PITCH = 4 * (COLUMNS + 8);  // padded, so that rows start in different banks
  static constexpr int ROW_THREADS = 16;

 public:
  static constexpr u32 BYTES = KEYS * PITCH;

  // A warp's sums for 16 keys from `tile_key`, in pieces as above.
  template <int STEP, int PIECES>
  static INLINE void collect(int tile_key, int first_column, const float (&pieces)[PIECES][8]) {
    const u32 lane = thread_from_here() % 32;
    const u32 own = address(tile_key + lane_row(0, lane), first_column + lane_column(lane));
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
      for (int i = 0; i < 8; i += 2)
        store_shared(own + i / 2 % 2 * 8 * PITCH + 4 * (piece * STEP + i / 4 * 8),
                     float2{pieces[piece][i], pieces[piece][i + 1]});
  }

  // The whole block calls this. It writes the gradient from `first_column` on, or its split's partial sums.
  template <bool VALUES> static INLINE void store(const Problem& p, const Gradients& g, int first_column) {
    const KeyResult<VALUES> result(p, g, saved_item());
    const float scale = result.scale;
    const u32 thread = thread_from_here(), column = thread % ROW_THREADS * 4;
    const int keys = min(saved_item().stored_keys, KEYS);
    const int columns = result.columns - first_column - int(column);
    __syncthreads();
#pragma unroll 1
    for (int key = thread / ROW_THREADS; key < keys; key += THREADS / ROW_THREADS)
#pragma unroll
      for (int step = 0; step < COLUMNS; step += 4 * ROW_THREADS) {
        const float4 sums = load_shared<float4>(address(key, column + step));
        const float4 four{sums.x * scale, sums.y * scale, sums.z * scale, sums.w * scale};
        const i64 offset = result.offset(key, first_column + column) + 2 * step;
        if (step >= columns) continue;
        if (p.splits > 1) store_global(result.partial(offset), four);
        else store_global(result.rounded(offset), uint2{pack(four.x, four.y), pack(four.z, four.w)});
      }
    __syncthreads();
  }

 private:
  static INLINE u32 address(u32 key, u32 column) {
    return shared_base() + ITEM_BYTES + key * PITCH + 4 * column;
  }
};
