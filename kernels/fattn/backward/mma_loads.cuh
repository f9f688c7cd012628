// The mma.sync kernel's copies into shared memory.
#pragma once

#include "mma_storage.cuh"

// Eight threads copy each row. `locate(row, address)` says whether a row may be read; the others, and the
// columns from `columns` on, become zeros. With `gathers`, elements are read one at a time.
template <int ROWS, int COLUMNS, class Locate>
INLINE void copy_rows(u32 tile, int columns, bool gathers, i64 column_stride, Locate locate) {
  constexpr int ROWS_AT_ONCE = THREADS / 8;
  const u32 thread = thread_from_here() % THREADS, chunk = thread % 8;
  const char* source;
  if (gathers) {
#pragma unroll 1
    for (u32 index = thread; index < ROWS * COLUMNS / 8; index += THREADS) {
      const int row = index / (COLUMNS / 8), column = index % (COLUMNS / 8) * 8;
      uint4 values{};
      if (locate(row, source) && column < columns)
        values = gather_chunk(source + column * column_stride, column_stride);
      store_shared(tile + swizzled_offset<ROWS>(row, column / 8), values);
    }
  } else if (ROWS >= ROWS_AT_ONCE || thread < 8 * ROWS) {
    const u32 destination = tile + swizzled_offset<ROWS>(thread / 8, chunk);
#pragma unroll
    for (int row = 0; row < ROWS; row += ROWS_AT_ONCE) {
      const int readable = locate(thread / 8 + row, source) ? columns - 8 * int(chunk) : 0;
#pragma unroll
      for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
        copy_async(swizzled_step<ROWS>(destination, row, column / 8), source + 16 * chunk + 2 * column,
                   column < readable);
    }
  }
}

INLINE void load_keys_and_values(const Problem& p) {
  copy_rows<TILE_KEYS, QK_SIZE>(
      k_tile(), p.qk_size, is_strided(), p.k_strides.column,
      [&](int key, const char*& at) { return tile_key_address(p.k, p.k_strides, key, at); });
  copy_rows<TILE_KEYS, V_SIZE>(
      v_tile(), p.v_size, is_strided(), p.v_strides.column,
      [&](int key, const char*& at) { return tile_key_address(p.v, p.v_strides, key, at); });
}

// Rows from `row_end` on are all zeros, so they add nothing to any gradient and need no masking.
// Nothing is read unless the tile `exists`.
INLINE void load_stage(const Problem& p, const Gradients& g, u32 stage, int first_row, bool exists) {
  const int rows = exists ? saved_item().row_end - first_row : 0;
  const char *const q = saved_item().q, *const d_out = saved_item().d_out,
                    *const terms = saved_item().row_terms;
  const auto rows_of = [&](const char* tensor, const Strides& strides) {
    return [&, tensor](int row, const char*& address) {
      address = tensor + row_offset(p, strides, first_row + row);
      return row < rows;
    };
  };
  copy_rows<TILE_ROWS, QK_SIZE>(q_tile(stage), p.qk_size, is_strided(), p.q_strides.column,
                                rows_of(q, p.q_strides));
  copy_rows<TILE_ROWS, V_SIZE>(d_out_tile(stage), p.v_size, false, 0, rows_of(d_out, g.vector_d_out_strides));
  const int row = 2 * thread_from_here();
  if (row < TILE_ROWS)
    copy_async(terms_tile(stage) + row * sizeof(RowTerms), terms + u32(first_row + row) * sizeof(RowTerms),
               row < rows);
  copy_commit();
}
