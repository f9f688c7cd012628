// Finds a block's work item: a tile of query rows, and the keys that those rows may see.
// Every length and index read from device memory is checked here, so later code can trust it.
#pragma once

#include "problem.cuh"

// A tile's rows run over (query, head) with the head fastest, for the heads that are packed together.
struct alignas(16) WorkItem {
  int batch, first_head, first_row, rows;
  int first_token;  // of the sequence, in a packed q
  int position;     // the key position of query 0
  int key_begin, key_end;
  int split, kv_batch, kv_head, kv_offset;

  // An invalid item has no keys, so it reads nothing, and its results are NaN.
  INLINE void invalidate() { key_begin = key_end = -1; }
  INLINE bool is_invalid() const { return key_end < 0; }
};

struct Row {
  int query, head;
};

// Rows past the tile's last stand in for the last, so that reads made for them stay in bounds.
INLINE Row row_of(const Problem& p, const WorkItem& item, int tile_row) {
  const int row = item.first_row + min(tile_row, item.rows - 1);
  const int query = p.packed_heads.divide(row);
  return {query, item.first_head + row - query * int(p.packed_heads.value)};
}

// The address of a query's row in Q, and whether it is one of the tile's.
INLINE bool query_address(const Problem& p, const WorkItem& item, int tile_row, const char*& address) {
  const Row row = row_of(p, item, tile_row);
  address = p.q + p.q_strides.offset(item.batch, item.first_token + row.query, row.head);
  return tile_row < item.rows;
}

// Where a key's row is in K and V. `batch` is a page in a paged cache, and -1 for a row that may not be read.
struct KeyPlace {
  int batch, row;
};

INLINE KeyPlace place_of_key(const Problem& p, const WorkItem& item, int key) {
  const bool readable = (key < item.key_end) & (!has_lower_bound() | (key >= item.key_begin));
  if (!is_paged()) return {readable ? item.kv_batch : -1, item.kv_offset + key};
  int row;
  const int page =
      p.paging.page_of(p.block_table, item.kv_batch, clamp(key, item.key_begin, item.key_end - 1), row);
  return {readable && page < p.paging.pages ? page : -1, row};
}

// The address of a key's row in K or V, or null.
INLINE const char* key_address(const char* tensor, const Strides& strides, KeyPlace place, int kv_head) {
  return place.batch < 0 ? nullptr : tensor + strides.offset(place.batch, place.row, kv_head);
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

struct Sequence {
  int queries, keys, left_padding;
  bool is_valid;  // it lies within its tensors and its mask. If not, it has no keys
};

// Fills in where the queries and keys of sequence `item.batch` are.
INLINE Sequence locate_sequence(const Problem& p, WorkItem& item) {
  int queries = p.q_rows, keys = p.max_keys, room = p.max_keys, left_padding = 0;
  bool valid = true;
  item.kv_batch = item.batch;
  item.first_token = item.kv_offset = 0;
  if (p.cu_seqlens_q) {
    const int first = load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, item.batch);
    const int end = load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, item.batch + 1);
    item.first_token = clamp(first, 0, p.q_rows);
    queries = clamp(end, item.first_token, p.q_rows) - item.first_token;
    valid = (first >= 0) & (end <= p.q_rows) & (queries <= p.max_queries);
  }
  if (p.cu_seqlens_k) {
    const int first = load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, item.batch);
    const int end = load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, item.batch + 1);
    valid &= (first >= 0) & (first <= end);
    keys = int(u32(end) - u32(first));
    if (!is_paged()) {
      item.kv_batch = 0;
      item.kv_offset = clamp(first, 0, p.kv_rows);
      room = min(room, min(keys, p.kv_rows - item.kv_offset));
    }
  }
  if (p.kv_batch_index) {
    item.kv_batch = load_index(p.kv_batch_index, p.kv_batch_index_stride, item.batch);
    if (u32(item.kv_batch) >= u32(p.kv_batch)) room = 0;
  }
  if (p.kv_lengths) keys = load_index(p.kv_lengths, p.kv_lengths_stride, item.batch);
  if (has_lower_bound() && p.kv_starts)
    left_padding = load_index(p.kv_starts, p.kv_starts_stride, item.batch);
  valid &= (keys >= 0) & (keys <= room) & (left_padding >= 0);
  return {queries, valid ? keys : 0, left_padding, valid};
}

// One of the parts into which keys are divided.
struct Share {
  int index = 0, count = 1;
};

// Narrows the keys to this split's share of whole tiles. The shares follow the length on the
// device, so one captured graph stays balanced while its cache grows.
template <int KEYS> INLINE void take_split(WorkItem& item, Share split) {
  const u32 first = u32(item.key_begin) / KEYS;
  const u32 tiles = u32(item.key_end + KEYS - 1) / KEYS - first;
  const int share = tiles / split.count, longer = tiles % split.count;
  const int begin = first + split.index * share + min(split.index, longer);
  item.key_begin = max(item.key_begin, begin * KEYS);
  item.key_end = min(item.key_end, (begin + share + (split.index < longer)) * KEYS);
}

// A key range is one (sequence, split, head): all of its row tiles read the same keys.
struct RowTile {
  u32 range;
  int number;
};

// The usual order of work items. A section has as many key ranges as the L2 cache can hold. Within a
// section the last rows, which see the most keys, come first.
INLINE RowTile tile_in_sections(const Problem& p, int index) {
  const u32 from_end = p.work_items - 1 - index, section_items = p.section_ranges * p.row_tiles;
  const u32 first_range = from_end / section_items * p.section_ranges, in_section = from_end % section_items;
  const u32 width = min(u32(p.section_ranges), p.key_ranges - first_range);
  return {first_range + in_section % width, int(in_section / width)};
}

// The order for plain causal attention: the longest tile is followed by the shortest, and so on, so that
// every pair sees equally many keys. Of an odd number of tiles, the middle one is paired with an empty one.
INLINE RowTile tile_in_pairs(const Problem& p, u32 index) {
  const u32 range_pairs = u32(p.row_tiles + 1) / 2;
  const int shorter = index / 2 % range_pairs, longer = p.row_tiles - 1 - shorter;
  return {index / 2 / range_pairs, index % 2 == 0 ? longer : shorter < longer ? shorter : p.row_tiles};
}

// The result has rows <= 0 for an empty tile, such as a gap between packed sequences. Where several blocks
// work on one item, `own` is this one's part of its keys.
template <int KEYS>
INLINE WorkItem locate_item(const Problem& p, RowTile row_tile, int tile_rows, Share own = {}) {
  const u32 range = row_tile.range, head_tiles = p.packed_heads.divide(p.heads);
  int tile = row_tile.number;

  WorkItem item;
  item.first_head = range % head_tiles * p.packed_heads.value;
  item.kv_head = u32(item.first_head) / p.group;
  item.split = range / head_tiles % p.splits;
  item.batch = range / head_tiles / p.splits;
  if (p.cu_seqlens_q) item.batch = find_packed_sequence(p, tile_rows, tile);
  const Sequence sequence = locate_sequence(p, item);
  const int queries = tile < 0 ? 0 : sequence.queries;
  item.first_row = max(tile, 0) * tile_rows;
  item.rows = min(tile_rows, queries * int(p.packed_heads.value) - item.first_row);

  item.position = sequence.keys - queries;
  item.key_end =
      clamp(item.position + row_of(p, item, tile_rows).query + p.window_right + 1, 0, sequence.keys);
  item.key_begin = 0;
  if (has_lower_bound()) {
    const int window_begin = item.position + row_of(p, item, 0).query - p.window_left;
    item.key_begin = clamp(max(sequence.left_padding, window_begin), 0, item.key_end);
  }
  const Share split{item.split * own.count + own.index, p.splits * own.count};
  if (split.count > 1) take_split<KEYS>(item, split);
  if (!sequence.is_valid) item.invalidate();
  return item;
}

// Pages are checked ahead of the main loop, which so pays nothing. Each of `threads` answers for its share.
INLINE bool lacks_page(const Problem& p, const WorkItem& item, int thread, int threads) {
  return item.rows > 0 &&
         p.paging.lacks_page(p.block_table, item.kv_batch, item.key_begin, item.key_end, thread, threads);
}

// For a kernel whose blocks take one item each. The whole block calls this.
template <int KEYS> INLINE WorkItem locate_block_item(const Problem& p, int tile_rows, Share own = {}) {
  WorkItem item = locate_item<KEYS>(p, tile_in_sections(p, blockIdx.x), tile_rows, own);
  if (is_paged() && any_in_block(lacks_page(p, item, threadIdx.x, blockDim.x))) item.invalidate();
  return item;
}
