// Finds a workgroup's work item: a tile of query rows, and the keys that those rows may see.
// Every length and index that is read from device memory is checked here, so later code can trust it.
#pragma once

#include "problem.slang"

[SpecializationConstant] const int ROWS = 16;  // of a tile. They run over (query, head of one group)
[SpecializationConstant] const int KEYS = 64;  // of a tile
[SpecializationConstant] const int K_HEAD = 64;
[SpecializationConstant] const int V_HEAD = 64;
[SpecializationConstant] const bool PAGED = false;

static const int K_CHUNKS = K_HEAD / 8, V_CHUNKS = V_HEAD / 8;

struct WorkItem {
  int batch, first_head, first_row, rows;
  int first_token;  // of the sequence, in a packed Q
  int position;     // the key position of query 0
  int key_begin, key_end;
  int split, kv_batch, kv_head, kv_offset;
  bool is_valid;  // if not, it has no keys, and its results are NaN
}

static WorkItem item;

struct Row {
  int query, head;
}

// Rows past the tile's last stand in for the last, so that reads made for them stay in bounds.
Row row_of(int tile_row) {
  const int row = item.first_row + min(tile_row, item.rows - 1), query = p.packed_heads.divide(row);
  return Row(query, item.first_head + row - query * p.packed_heads.value);
}

// The rows of K or V that belong to the work item.
struct Cache {
  Address start;
  int64_t page_stride, row_stride, column_stride;
  Address table;
  Paging paging;

  __init(Address tensor, Strides strides) {
    start = tensor + strides.offset(PAGED ? 0 : item.kv_batch, item.kv_offset, item.kv_head);
    page_stride = strides.batch;
    row_stride = strides.row;
    column_stride = strides.column;
    table = p.block_table;
    paging = p.paging;
  }

  // What lies outside a sequence may be NaN, so a key there is read as the nearest inside, with no weight.
  Address row(int key) {
    const int nearest = clamp(key, item.key_begin, item.key_end - 1);
    int row = nearest;
    const int page = PAGED ? paging.page_of(table, item.kv_batch, nearest, row) : 0;
    return start + uint(page) * page_stride + uint(row) * row_stride;
  }
}

static Cache k, v;

// Intel's GPUs have no scalar registers, so each value that all threads share takes a whole one. With PARKED
// they wait in shared memory, and each step of the key loop calls `unpark` to read those that it uses.
[SpecializationConstant] const bool PARKED = false;

struct Uniforms {
  Address problem;  // or what was read through it would be kept
  WorkItem item;
  Cache k, v;
  int zero;  // added to `thread`, so that offsets are computed from it anew
}

groupshared Uniforms parked;

// The whole workgroup calls this once it has rows to work on.
void locate_caches() {
  k = Cache(p.k, p.k_strides);
  v = Cache(p.v, p.v_strides);
  if (!PARKED) return;
  if (thread == 0) parked = Uniforms(Address(p), item, k, v, 0);
  barrier();
}

void unpark() {
  if (!PARKED) return;
  p = (Problem*)parked.problem;
  item = parked.item;
  k = parked.k;
  v = parked.v;
  thread += parked.zero;
}

// Packed sequence b owns the tile numbers from (its first row / ROWS) + b on. That leaves room for each
// one's ragged end, and finds a tile's sequence by bisection with no prefix sum.
int first_tile_of(int batch) { return query_boundary(batch) * p.packed_heads.value / ROWS + batch; }

int sequence_of_tile(int tile) {
  int low = 0;
  for (int high = p.batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (first_tile_of(middle) <= tile) low = middle;
    else high = middle;
  }
  return low;
}

int locate_queries() {
  item.first_token = 0;
  if (!is_packed()) return p.q_rows;
  const int first = load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, item.batch);
  const int end = load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, item.batch + 1);
  item.first_token = clamp(first, 0, p.q_rows);
  const int queries = clamp(end, item.first_token, p.q_rows) - item.first_token;
  item.is_valid = first >= 0 && end <= p.q_rows && queries <= p.max_queries;
  return queries;
}

int locate_keys(out int left_padding) {
  int keys = p.max_keys, room = keys;
  item.kv_batch = item.batch;
  item.kv_offset = left_padding = 0;
  if (p.cu_seqlens_k != 0) {
    const int first = load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, item.batch);
    const int end = load_index(p.cu_seqlens_k, p.cu_seqlens_k_stride, item.batch + 1);
    if (first < 0 || first > end) item.is_valid = false;
    keys = end - first;
    if (!PAGED) {
      item.kv_batch = 0;
      item.kv_offset = clamp(first, 0, p.kv_rows);
      room = min(room, min(keys, p.kv_rows - item.kv_offset));
    }
  }
  if (p.kv_batch_index != 0) {
    item.kv_batch = load_index(p.kv_batch_index, p.kv_batch_index_stride, item.batch);
    if (uint(item.kv_batch) >= uint(p.kv_batch)) room = 0;
  }
  if (p.kv_lengths != 0) keys = load_index(p.kv_lengths, p.kv_lengths_stride, item.batch);
  if (p.kv_starts != 0) left_padding = load_index(p.kv_starts, p.kv_starts_stride, item.batch);
  if (keys < 0 || keys > room || left_padding < 0) item.is_valid = false;
  return item.is_valid ? keys : 0;
}

// Narrows the keys to this split's share of whole tiles.
void take_split() {
  const int first = item.key_begin / KEYS, tiles = (item.key_end + KEYS - 1) / KEYS - first;
  const int share = tiles / p.splits, longer = tiles - share * p.splits;
  const int begin = first + item.split * share + min(item.split, longer);
  item.key_begin = max(item.key_begin, begin * KEYS);
  item.key_end = min(item.key_end, (begin + share + int(item.split < longer)) * KEYS);
}

// Neighbouring workgroups read the same keys, and the last rows, which see the most keys, come first.
void locate_item(uint group) {
  const uint range = group / p.row_tiles, kv_heads = p.packed_heads.divide(p.heads);
  int tile = p.row_tiles - 1 - int(group % p.row_tiles);
  item.is_valid = true;
  item.kv_head = range % kv_heads;
  item.first_head = item.kv_head * p.packed_heads.value;
  item.split = range / kv_heads % p.splits;
  item.batch = range / kv_heads / p.splits;
  if (is_packed()) {
    item.batch = sequence_of_tile(tile);
    tile -= first_tile_of(item.batch);
  }

  int left_padding;
  const int queries = locate_queries(), keys = locate_keys(left_padding);
  item.first_row = tile * ROWS;
  item.rows = tile < 0 ? 0 : min(ROWS, queries * p.packed_heads.value - item.first_row);
  if (item.rows <= 0) return;
  item.position = keys - queries;
  item.key_end = clamp(item.position + row_of(ROWS).query + p.window_right + 1, 0, keys);
  item.key_begin = clamp(max(left_padding, item.position + row_of(0).query - p.window_left), 0, item.key_end);
  take_split();
}

// No work item covers the padding of a packed Q, nor any token if the boundaries are out of order.
// A caller's own output keeps what its padding holds.
void write_uncovered_tokens(uint group, bool is_out_of_order) {
  const int before = is_out_of_order ? p.q_rows : query_boundary(0);
  const int after = is_out_of_order ? 0 : p.q_rows - query_boundary(p.batch);
  const int64_t threads = int64_t(max(p.work_items, 1)) * THREADS;
  for (int64_t i = int64_t(group) * THREADS + thread; i < (before + after) * p.heads; i += threads) {
    const int nth = int(i) / p.heads, head = int(i) - nth * p.heads;
    const int token = nth < before ? nth : p.q_rows - 1 - (nth - before);
    const Address out = p.out + p.out_strides.offset(0, token, head);
    const uint pair = is_out_of_order ? NAN_PAIR : 0;
    for (int column = 0; column < V_HEAD && (is_out_of_order || p.clears_padding != 0); column += 2)
      store_pair(out + column * p.out_strides.column, p.out_strides.column, pair);
    const float lse = is_out_of_order ? asfloat(NAN_PAIR) : minus_infinity();
    if (p.lse != 0) *(float*)(p.lse + p.lse_strides.offset(0, token, head)) = lse;
    if (is_out_of_order && p.partials != 0) *partial_total(0, i) = float2(0, lse);  // for the merge
  }
}

// The whole workgroup calls this first. It returns whether there are rows to work on.
bool begin_work(Problem* problem, uint group, int thread_index) {
  const uint OUT_OF_ORDER = 1, LACKS_PAGE = 2;
  p = problem;
  thread = thread_index;
  item.rows = 0;
  if (group < p.work_items) locate_item(group);
  if (!is_packed() && !PAGED) return item.rows > 0;

  uint faults = 0;
  for (int batch = thread; is_packed() && batch < p.batch; batch += THREADS) {
    const int first = load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, batch);
    if (first > load_index(p.cu_seqlens_q, p.cu_seqlens_q_stride, batch + 1)) faults |= OUT_OF_ORDER;
  }
  if (PAGED && item.rows > 0)
    if (p.paging.lacks_page(p.block_table, item.kv_batch, item.key_begin, item.key_end, thread))
      faults |= LACKS_PAGE;
  faults = vote(faults, thread);
  if (is_packed()) write_uncovered_tokens(group, (faults & OUT_OF_ORDER) != 0);
  if (faults != 0) {
    item.is_valid = false;
    item.key_end = item.key_begin;
  }
  return item.rows > 0 && (faults & OUT_OF_ORDER) == 0;
}
