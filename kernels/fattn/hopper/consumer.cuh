// A consumer warpgroup: the main loop and the epilogue for its 64 rows.
#pragma once

#include "../common/dropout.cuh"
#include "../common/epilogue.cuh"
#include "../common/mask.cuh"
#include "products.cuh"

class Consumer {
 public:
  INLINE Consumer(const Problem& problem, const TensorMaps& tensor_maps, const Dropout& dropout_fields,
                  int consumer_index)
      : p(problem), maps(tensor_maps), dropout(dropout_fields), index(consumer_index) {}

  INLINE void run() {
    if (index == CONSUMERS - 1) pass_turn();
#pragma unroll 1
    for (;; ++items_done) {
      storage.q_channel().wait_until_full(items_done);
      const int order = read_word(storage.order());
      if (order == STOP) break;
      Softmax softmax;
      float output[OWN_V_COLUMNS / 2] = {};
      if (order == WRITE_EMPTY_ROWS) storage.q_channel().release(items_done);
      else if (row_group() * 64 < broadcast(item().rows)) attend(softmax, output);
      else let_tiles_pass();
      write_rows(softmax, output);
    }
    if (index == 0) take_turn();
    if (STAGED_OUTPUT) tma_store_wait();
  }

 private:
  static constexpr int FIRST_BARRIER = 1;  // 0 is __syncthreads'
  const Problem& p;
  const TensorMaps& maps;
  const Dropout& dropout;
  const int index;
  Storage storage;
  u32 items_done = 0, tiles_done = 0;

  INLINE static bool drops() { return QK_SIZE <= 256 && has_dropout(); }  // wider heads are refused
  INLINE int row_group() const { return COLUMN_GROUPS == 1 ? index : 0; }
  INLINE int column_group() const { return COLUMN_GROUPS == 1 ? 0 : index; }
  INLINE int warp() const { return index * 4 + threadIdx.x / 32 % 4; }
  INLINE int first_row() const { return row_group() * 64 + thread_from_here() / 32 % 4 * 16; }
  // Read again where it is needed, to leave the registers to the sums.
  INLINE WorkItem item() const { return load_shared<WorkItem>(storage.item(items_done)); }
  INLINE static u32 read_word(u32 address) { return broadcast(load_shared<u32>(address)); }

  // Consumers issue their products in turn, so that the softmax of one overlaps the products of another.
  INLINE void take_turn() const {
    if (COLUMN_GROUPS == 1) named_barrier_sync(FIRST_BARRIER + index, 2 * WARPGROUP);
  }

  INLINE void pass_turn() const {
    if (COLUMN_GROUPS == 1)
      named_barrier_arrive(FIRST_BARRIER + (index + 1 == CONSUMERS ? 0 : index + 1), 2 * WARPGROUP);
  }

  // Within a consumer too, the softmax of one tile overlaps the previous tile's product with V.
  INLINE void attend(Softmax& softmax, float (&output)[OWN_V_COLUMNS / 2]) {
    float scores[TILE_KEYS / 2];
    u32 weights[TILE_KEYS / 4];

    storage.k_channel().wait_until_full(tiles_done);
    u32 note = start_scores(scores);
    wgmma_wait<0>();
    finish_scores(note, softmax, scores);
    pack_weights(note, scores, weights);
    await_next_keys(note);

#pragma unroll 1
    while (!(note & LAST_TILE)) {
      ++tiles_done;
      take_turn();
      note = start_scores(scores);
      start_sum(tiles_done - 1, weights, output);
      pass_turn();
      wgmma_wait<1>();
      const bool raised = finish_scores(note, softmax, scores);
      // The assembler moves a wgmma wait up to the last branch, so a branch here holds it back.
      pin(scores), await_next_keys(note);
      finish_sum(tiles_done - 1, output);
      if (raised) softmax.rescale_output(output);
      pack_weights(note, scores, weights);
    }
    start_sum(tiles_done, weights, output);
    finish_sum(tiles_done++, output);
  }

  INLINE void await_next_keys(u32 note) const {
    if (!(note & LAST_TILE)) storage.k_channel().wait_until_full(tiles_done + 1);
  }

  // A consumer with no rows in the work item still takes its turns and releases every buffer.
  INLINE void let_tiles_pass() {
    storage.q_channel().release(items_done);
#pragma unroll 1
    for (bool last = false; !last; ++tiles_done) {
      storage.k_channel().wait_until_full(tiles_done);
      last = read_word(storage.tile_note(tiles_done)) & LAST_TILE;
      storage.k_channel().release(tiles_done);
      if (!last) take_turn(), pass_turn();
      storage.v_channel().wait_until_full(tiles_done);
      __syncwarp();
      storage.v_channel().release(tiles_done);
    }
  }

  // Returns the producer's note on the tile.
  INLINE u32 start_scores(float (&scores)[TILE_KEYS / 2]) const {
    const int column = column_group() * OWN_QK_COLUMNS;
    issue_scores(storage.q() + column * TILE_ROWS * 2 + row_group() * 64 * PANEL_ROW_BYTES,
                 storage.k(tiles_done) + column * TILE_KEYS * 2, scores);
    return read_word(storage.tile_note(tiles_done));
  }

  // Turns the scores into weights, and returns whether the output has to be rescaled.
  INLINE bool finish_scores(u32 note, Softmax& softmax, float (&scores)[TILE_KEYS / 2]) const {
    pin(scores);
    storage.k_channel().release(tiles_done);
    if (note & LAST_TILE) storage.q_channel().release(items_done);
    if constexpr (COLUMN_GROUPS > 1) add_other_half(scores);
    const KeyTile tile{int(note & ~TILE_FLAGS), bool(note & EDGE_TILE), bool(note & MIXED_TILE)};
    if (needs_mask(tile)) apply_mask(p, item(), first_row(), tile, scores);
    const bool raises = __any_sync(ALL_LANES, softmax.find_largest(p, scores));
    if (raises) softmax.raise_maximum(p, scores);
    softmax.exponentiate(p, scores);
    return raises;
  }

  // Dropout waits until here, where the last tile's weights have left their registers to the generator.
  INLINE void pack_weights(u32 note, float (&scores)[TILE_KEYS / 2], u32 (&weights)[TILE_KEYS / 4]) const {
    if (drops()) drop_weights(p, dropout, item(), first_row(), note & ~TILE_FLAGS, scores);
    pack_fragment(scores, weights);
  }

  // Two consumers that share rows each sum over half of the head. Addition commutes, so both get the same
  // bits.
  INLINE void add_other_half(float (&scores)[TILE_KEYS / 2]) const {
    float other[TILE_KEYS / 2];
    share_fragment(storage.scores(tiles_done, warp()) + 16 * lane_index(), scores);
    named_barrier_sync(FIRST_BARRIER + warp() % 4, 64);
    read_fragment(storage.scores(tiles_done, warp() ^ 4) + 16 * lane_index(), other);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) scores[i] += other[i];
  }

  INLINE void start_sum(u32 tile, u32 (&weights)[TILE_KEYS / 4], float (&output)[OWN_V_COLUMNS / 2]) const {
    storage.v_channel().wait_until_full(tile);
    issue_sum(weights, storage.v(tile) + column_group() * OWN_V_COLUMNS * TILE_KEYS * 2, output);
  }

  INLINE void finish_sum(u32 tile, float (&output)[OWN_V_COLUMNS / 2]) const {
    wgmma_wait<0>();
    pin(output);
    storage.v_channel().release(tile);
  }

  INLINE void write_rows(const Softmax& softmax, float (&output)[OWN_V_COLUMNS / 2]) const {
    const WorkItem done = item();
    if (drops()) scale_fragment(output, dropout.keep_scale);
    normalise_rows(p, done, first_row(), column_group() == 0, softmax, output);
    // TMA stops at the tensor's end, but not at a packed sequence's. The vote keeps the warp together.
    if (STAGED_OUTPUT && p.tma_output && __any_sync(ALL_LANES, first_row() + 16 <= done.rows))
      store_by_tma(done, output);
    else store_rows(p, done, first_row(), column_group() * OWN_V_COLUMNS, output);
  }

  // Each warp stages and stores its own 16 rows, so the epilogue needs no barrier.
  INLINE void store_by_tma(const WorkItem& done, const float (&output)[OWN_V_COLUMNS / 2]) const {
    const u32 staged = storage.output(warp());
    const u32 rows = staged + swizzled_offset<16>(lane_index() % 16, lane_index() / 16);
    tma_store_wait();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < OWN_V_COLUMNS / 2; i += 8)
      store_matrices(swizzled_step<16>(rows, 0, i / 4),
                     {pack(output[i], output[i + 1]), pack(output[i + 2], output[i + 3]),
                      pack(output[i + 4], output[i + 5]), pack(output[i + 6], output[i + 7])});
    fence_async_proxy();
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int column = 0; column < OWN_V_COLUMNS; column += PANEL_COLUMNS)
      tma_store(maps.out, query_box(p, done, first_row(), column), staged + column_offset<16>(column));
    tma_store_commit();
  }
};
