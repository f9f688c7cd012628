// Finds a block's work item in the backward pass: a tile of keys, and the rows that may see it.
#pragma once

#include "gradients.cuh"

struct alignas(16) KeyItem {
  WorkItem sequence;           // all of its rows, and all of its keys that any row may see
  int row_begin, row_end;      // only these rows may see the tile
  int clear_begin, clear_end;  // and the bounds hide none of it from these
  int turn, first_key;
  int stored_keys;  // how many rows of dk and dv the sequence has from `first_key` on, seen or not
  float gradient_gain;
  // The sequence's first row in each of these.
  const char *q, *d_out, *row_terms;
  const char* row_maxima;  // null if they are all 0
  char* dq_sums;
};

// Turn number `turn` of the call's item `index`, which has no more once `stored_keys` is 0 or less.
//
// The forward pass's order serves here with its tiles reversed, since the most rows see the first keys.
template <int KEYS>
INLINE KeyItem locate_key_item(const Problem& p, const Gradients& g, int index, int turn) {
  const RowTile place = tile_in_sections(p, index);
  const int number = p.row_tiles - 1 - place.number;
  const u32 head_range = place.range / p.splits;
  int tile = number;
  const int batch = g.finds_sequence ? find_sequence_of_keys<KEYS>(p, tile) : head_range / g.kv_heads;

  KeyItem item;
  WorkItem& own = item.sequence;
  const int queries = locate_rows(p, batch, head_range % g.kv_heads, own);
  own.split = place.range % p.splits;
  const Extremes extremes = *extremes_of(g, own);
  item.gradient_gain = extremes.gradient_gain(g);

  item.turn = turn;
  item.first_key = max(tile, 0) * KEYS + turn * g.key_step;
  const int stored = p.cu_seqlens_k ? key_boundary(p, batch + 1) - own.kv_offset : p.kv_rows;
  item.stored_keys = (tile < 0) | load_global<u32>(disorder_flag(p, g)) ? 0 : stored - item.first_key;

  const int first = max(item.first_key, own.key_begin), last = min(item.first_key + KEYS, own.key_end) - 1;
  const auto rows_before = [&](int query) { return clamp(query, 0, queries) * p.packed_heads.value; };
  item.row_begin = item.row_end = item.clear_begin = item.clear_end = 0;
  if (first <= last) {
    item.row_begin = rows_before(first - own.position - p.window_right);
    item.row_end = rows_before(last - own.position + p.window_left + 1);
  }
  // Maxima are taken off where the bounds are applied, so that other tiles pay nothing for them.
  if (last - first == KEYS - 1 && !extremes.has_row_maxima) {
    item.clear_begin = rows_before(last - own.position - p.window_right);
    item.clear_end = rows_before(first - own.position + p.window_left + 1);
  }

  const i64 block = first_row_block(p, g, own);
  item.q = p.q + p.q_strides.offset(batch, own.first_token, own.first_head);
  item.d_out = (g.d_out_copy ? g.d_out_copy : g.d_out) +
               g.vector_d_out_strides.offset(batch, own.first_token, own.first_head);
  item.row_terms = g.row_terms + block * BLOCK_TERMS_BYTES;
  item.row_maxima = extremes.has_row_maxima ? g.row_maxima + block * (BLOCK_ROWS * sizeof(float)) : nullptr;
  item.dq_sums = g.dq_sums + (g.dq_copies > 1 ? number * g.dq_copy_bytes : 0) + block * g.dq_block_bytes;
  return item;
}

// The item lives at the start of shared memory, which leaves the registers to the sums.
constexpr u32 ITEM_BYTES = 128;
static_assert(sizeof(KeyItem) <= ITEM_BYTES);

INLINE const KeyItem& saved_item() { return *static_cast<KeyItem*>(__cvta_shared_to_generic(shared_base())); }

INLINE bool may_have_item(const Problem& p, const Gradients& g, int turn) {
  return !turn || turn * g.key_step < p.kv_rows;
}

// The whole block calls this. It is false when the block has no more items.
template <int KEYS> INLINE bool begin_item(const Problem& p, const Gradients& g, int turn) {
  if (!may_have_item(p, g, turn)) return false;
  const KeyItem item = locate_key_item<KEYS>(p, g, from_here(blockIdx.x), turn);
  if (__all_sync(ALL_LANES, item.stored_keys <= 0)) return false;
  __syncthreads();
  if (threadIdx.x == 0) store_shared(shared_base(), item);
  __syncthreads();
  return true;
}

// How far a row of the sequence is from its first, in q or d_out.
INLINE i64 row_offset(const Problem& p, const Strides& strides, u32 row) {
  const u32 query = p.packed_heads.divide(row);
  return query * strides.row + (row - query * p.packed_heads.value) * strides.head;
}

// The address of one of the tile's keys in k or v, and whether it may be read.
INLINE bool tile_key_address(const char* tensor, const Strides& strides, int tile_key, const char*& address) {
  const WorkItem& own = saved_item().sequence;
  const int key = saved_item().first_key + tile_key;
  address = tensor + strides.offset(own.kv_batch, own.kv_offset + key, own.kv_head);
  return (key >= own.key_begin) & (key < own.key_end);
}
