// The scheduler: from a work index to a tile of query rows and the keys that it may see.
// Every length and index read from device memory is clamped here, so later code can trust it.
#pragma once

#include "problem.cuh"

// A tile's rows run over (query, head) with the head fastest, for the heads that are packed together.
struct alignas(16) Work {
  int batch, first_head, first_row, rows;
  int first_token;  // of the sequence, in a packed q
  int position;     // the key position of query 0
  int key_begin, key_end;
  int split, kv_batch, kv_head, kv_offset;
};

struct Row {
  int query, head;
};

// Rows past the tile's last stand in for the last, so that reads made for them stay in bounds.
INLINE Row row_of(const Problem& p, const Work& work, int tile_row) {
  const int row = work.first_row + min(tile_row, work.rows - 1);
  const int query = p.packed_heads.divide(row);
  return {query, work.first_head + row - query * int(p.packed_heads.value)};
}

// The address of a query's row in Q, and whether it is one of the tile's.
INLINE bool query_address(const Problem& p, const Work& work, int tile_row, const char*& address) {
  const Row row = row_of(p, work, tile_row);
  address = p.q + p.q_strides.offset(work.batch, work.first_token + row.query, row.head);
  return tile_row < work.rows;
}

// The address of a key's row in K or V, and whether it may be read.
INLINE bool key_address(const Problem& p, const Work& work, const char* tensor, const Strides& strides,
                        int key, const char*& address) {
  const bool readable = key < work.key_end && (!has_lower_bound() || key >= work.key_begin);
  if (is_paged()) {
    int row;
    const int page =
        p.paging.page_of(p.block_table, work.kv_batch, clamp(key, work.key_begin, work.key_end - 1), row);
    address = tensor + strides.offset(page, row, work.kv_head);
    return readable && page < p.paging.pages;
  }
  address = tensor + strides.offset(work.kv_batch, work.kv_offset, work.kv_head) + key * strides.row;
  return readable;
}

INLINE int query_boundary(const Problem& p, int batch) {
  return clamp(load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, batch), 0, p.q_rows);
}

// Packed sequence b owns the tile numbers from (its first row / tile_rows) + b on. That leaves
// room for each one's ragged end, and finds a tile's sequence by bisection with no prefix sum.
INLINE int find_packed_sequence(const Problem& p, int tile_rows, int& tile) {
  int low = 0, high = p.batch, first_tile = query_boundary(p, 0) * p.packed_heads.value / tile_rows;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    const int start = query_boundary(p, middle) * p.packed_heads.value / tile_rows + middle;
    if (start <= tile) low = middle, first_tile = start;
    else high = middle;
  }
  tile -= first_tile;
  return low;
}

// Fills in where the sequence's keys are, and returns its length.
INLINE int locate_keys(const Problem& p, Work& work) {
  int length = p.max_keys;
  work.kv_batch = work.batch;
  work.kv_offset = 0;
  if (p.cu_seqlens_k) {
    const int first = max(load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, work.batch), 0);
    const int last = max(load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, work.batch + 1), first);
    length = min(length, last - first);
    if (!is_paged()) {
      work.kv_batch = 0;
      work.kv_offset = min(first, p.kv_rows);
      length = min(length, p.kv_rows - work.kv_offset);
    }
  }
  if (p.kv_batch_index) {
    work.kv_batch = load_index(p.kv_batch_index, p.kv_batch_index_stride, work.batch);
    if (u32(work.kv_batch) >= u32(p.kv_batch)) length = 0;
  }
  return p.kv_lengths ? clamp(load_index(p.kv_lengths, p.kv_lengths_stride, work.batch), 0, length) : length;
}

// Narrows the keys to this split's share of whole tiles. The shares follow the length on the
// device, so one captured graph stays balanced while its cache grows.
template <int KEYS> INLINE void take_split(const Problem& p, Work& work) {
  const u32 first = u32(work.key_begin) / KEYS;
  const u32 tiles = u32(work.key_end + KEYS - 1) / KEYS - first;
  const int share = tiles / p.splits, longer = tiles % p.splits;
  const int begin = first + work.split * share + min(work.split, longer);
  work.key_begin = max(work.key_begin, begin * KEYS);
  work.key_end = min(work.key_end, (begin + share + (work.split < longer)) * KEYS);
}

// A stream is one (batch, split, head): the row tiles that read the same keys. Work comes in sections
// of as many streams as the L2 can hold, and in each the last rows, which see most keys, come first.
// A work with rows <= 0 is a gap between packed sequences.
template <int KEYS> INLINE Work locate_work(const Problem& p, int index, int tile_rows) {
  const u32 from_end = p.works - 1 - index, section_works = p.section_streams * p.row_tiles;
  const u32 first_stream = from_end / section_works * p.section_streams,
            in_section = from_end % section_works;
  const u32 width = min(u32(p.section_streams), p.streams - first_stream);
  const u32 stream = first_stream + in_section % width, head_tiles = p.packed_heads.divide(p.heads);
  int tile = in_section / width;

  Work work;
  work.first_head = stream % head_tiles * p.packed_heads.value;
  work.kv_head = u32(work.first_head) / p.group;
  work.split = stream / head_tiles % p.splits;
  work.batch = stream / head_tiles / p.splits;
  work.first_token = 0;
  int queries = p.max_queries;
  if (p.cu_seqlens_q) {
    work.batch = find_packed_sequence(p, tile_rows, tile);
    work.first_token = query_boundary(p, work.batch);
    queries = tile < 0 ? 0 : clamp(query_boundary(p, work.batch + 1) - work.first_token, 0, queries);
  }
  work.first_row = max(tile, 0) * tile_rows;
  work.rows = min(tile_rows, queries * int(p.packed_heads.value) - work.first_row);

  const int length = locate_keys(p, work);
  work.position = length - queries;
  work.key_end = clamp(work.position + row_of(p, work, tile_rows).query + p.window_right + 1, 0, length);
  work.key_begin = 0;
  if (has_lower_bound()) {
    const int padding = p.kv_starts ? load_index(p.kv_starts, p.kv_starts_stride, work.batch) : 0;
    work.key_begin =
        clamp(max(padding, work.position + row_of(p, work, 0).query - p.window_left), 0, work.key_end);
  }
  if (p.splits > 1) take_split<KEYS>(p, work);
  return work;
}
