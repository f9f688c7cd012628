// Copies Q, and slabs of K and V, to shared memory in Q's type. An odd pitch keeps rows in different banks.
#pragma once

#include "work_item.slang"

static const int Q_CHUNKS = (K_CHUNKS + 1) / 2 * 2, Q_PITCH = Q_CHUNKS + 1;  // zeros fill whole matrices
groupshared uint4 queries[ROWS * Q_PITCH];

void stage_queries() {
  for (uint i = thread; i < ROWS * Q_CHUNKS; i += THREADS) {
    const int tile_row = i / Q_CHUNKS, chunk = i % Q_CHUNKS;
    const Row row = row_of(tile_row);
    const Address start = p.q + p.q_strides.offset(item.batch, item.first_token + row.query, row.head);
    queries[tile_row * Q_PITCH + chunk] =
        chunk < K_CHUNKS ? load_plain_chunk(start, p.q_strides.column, chunk) : 0;
  }
}

// A slab is SLAB_CHUNKS chunks of each key of a tile, so that a head of any size fits.
[SpecializationConstant] const int SLAB_CHUNKS = 8;
static const int SLAB_PITCH = SLAB_CHUNKS + 1;
static const int K_SLABS = (K_CHUNKS + SLAB_CHUNKS - 1) / SLAB_CHUNKS;
static const int V_SLABS = (V_CHUNKS + SLAB_CHUNKS - 1) / SLAB_CHUNKS;

#if FOR_CPU
typealias Staged = uint64_t2;  // a software driver loads one component at a time
#else
typealias Staged = uint4;
#endif
groupshared Staged slab[KEYS * SLAB_PITCH];

// The whole workgroup calls this. The loads are issued before it waits for the last slab's readers.
void stage_slab(Cache cache, int format, int row_chunks, int first_key, int number) {
  static const int KEY_STEP = THREADS / SLAB_CHUNKS, STEPS = KEYS / KEY_STEP;
  const int key = uint(thread) / SLAB_CHUNKS, place = thread & SLAB_CHUNKS - 1;
  const int chunk = number * SLAB_CHUNKS + place;
  uint4 loaded[STEPS];
  [unroll] for (int i = 0; i < STEPS; ++i) {
    const Address row = cache.row(first_key + key + i * KEY_STEP);
    loaded[i] = load_packed_chunk(format, row, cache.column_stride, min(chunk, row_chunks - 1));
  }
  barrier();
  [unroll] for (int i = 0; i < STEPS; ++i)
    slab[(key + i * KEY_STEP) * SLAB_PITCH + place] = bit_cast<Staged>(chunk < row_chunks ? loaded[i] : 0);
  barrier();
}
