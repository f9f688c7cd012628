// Masking, for every family: which key tiles are visited, and what happens to each score in them.
#pragma once

#include "sparse_mask.slang"

static const int PLAIN_SCORES = 0, PRESCALED_SCORES = 1, CAPPED_SCORES = 2;

[SpecializationConstant] const int SCORE_FORM = 0;
[SpecializationConstant] const int MASK = 0;  // its element type
[SpecializationConstant] const bool ALIBI = false;

// Walks the work item's key tiles in order. Every thread takes the same steps.
struct KeyWalk {
  int first_key;
  bool is_mixed;  // the explicit mask has to be read

  __init() {
    first_key = item.key_begin < item.key_end ? item.key_begin / KEYS * KEYS : item.key_end;
    is_mixed = false;
    skip_hidden();
  }

  bool is_done() { return first_key >= item.key_end; }

  // Returns whether there is another tile. Test at the loop's end: lavapipe runs a body once more after a
  // test at its start has failed, with no thread active, and still makes some of its loads.
  [mutating] bool advance() {
    unpark();
    first_key += KEYS;
    skip_hidden();
    return !is_done();
  }

  [mutating] void skip_hidden() {
    if (MASK == SPARSE) return leap_over_hidden();
    for (; MASK != NO_ELEMENT && !is_done(); first_key += KEYS) {
      const uint tile_class = p.mask_classes != 0 ? read_class() : ANY_VISIBLE | ANY_BIAS;
      is_mixed = (tile_class & ANY_BIAS) != 0;
      if ((tile_class & ANY_VISIBLE) != 0) return;
    }
  }

  // Its loops test at their ends, for the reason that `advance` gives.
  [mutating] void leap_over_hidden() {
    if (is_done()) return;
    const int first_row = row_of(0).query / MASK_CELL, rows = row_of(ROWS).query / MASK_CELL + 1 - first_row;
    const int lines = rows * (p.class_strides.head != 0 ? p.packed_heads.value : 1);
    do {
      const int first = first_key / MASK_CELL, last = (min(first_key + KEYS, item.key_end) - 1) / MASK_CELL;
      int next_visible = NO_CELL, line = 0;
      is_mixed = false;
      do {
        const Run run = find_run(item.first_head + line / rows, first_row + line % rows, first);
        next_visible = min(next_visible, run.begin);
        is_mixed |= run.begin > first | run.end <= last | run.bits >= 0;
      } while (++line < lines);
      if (next_visible <= last) return;
      first_key = max(first_key + KEYS, next_visible * MASK_CELL / KEYS * KEYS);
    } while (!is_done());
  }

  // A tile has at most two cells' worth of keys, and its rows touch at most two cells of each head.
  uint read_class() {
    const Strides strides = p.class_strides;
    const int2 rows = int2(row_of(0).query, row_of(ROWS).query) / MASK_CELL;
    const int2 columns = int2(first_key, min(first_key + KEYS, item.key_end) - 1) / MASK_CELL;
    uint tile_class = 0;
    for (int head = strides.head != 0 ? p.packed_heads.value - 1 : 0; head >= 0; --head)
      [ForceUnroll] for (int corner = 0; corner < 4; ++corner) {
        const Address cells =
            p.mask_classes + strides.offset(item.batch, rows[corner / 2], item.first_head + head);
        if (corner % 2 == 0 || KEYS > MASK_CELL)
          tile_class |= load_byte(cells + columns[corner % 2] * strides.column);
      }
    return tile_class;
  }
}

// A driver's own tanh may give NaN for a large argument, and has no digits left for a small one.
float safe_tanh(float x) {
  const float square = x * x;
  const float series = x * (1 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))));
  const float falling = exp2(-2 * LOG2_E * asfloat(min(magnitude_bits(x), asuint(20.0))));
  const float far = asfloat(asuint((1 - falling) / (1 + falling)) | asuint(x) & SIGN_BIT);
  return magnitude_bits(x) < asuint(0.125) || is_nan(x) ? series : far;
}

// What one query row sees: softcap, then ALiBi and the explicit mask, then causal, window and length.
struct RowMask {
  int position, begin, end;
  float k_scale, score_factor, inverse_unit, slope;
  Address values;
  int column_stride;
  Row own;
  int word;   // of a sparse mask: the latest that was read,
  uint seen;  // and its bits

  __init(Row row) {
    position = item.position + row.query;
    begin = max(item.key_begin, position - p.window_left);
    end = min(item.key_end, position + p.window_right + 1);
    k_scale = K_FORMAT == FP8 ? scale_of(&p.k_scale, item.batch, item.kv_head) : 1;
    score_factor = p.score_factor;
    inverse_unit = p.inverse_unit;
    slope = 0;
    if (ALIBI)
      slope = *(float*)(p.alibi_slopes + item.batch * p.slope_batch_stride + row.head * p.slope_head_stride);
    values = p.mask + p.mask_strides.offset(item.batch, row.query, row.head);
    column_stride = int(p.mask_strides.column);
    own = row;
    word = -1;
    seen = 0;
  }

  // A hidden score is replaced, because it may be NaN.
  [mutating] float apply(float score, int key, bool is_mixed) {
    if (K_FORMAT == FP8) score *= k_scale;
    if (SCORE_FORM != PLAIN_SCORES) score *= score_factor;
    if (SCORE_FORM == CAPPED_SCORES) score = safe_tanh(score);
    if (ALIBI) score -= slope * inverse_unit * abs(float(position - key));
    if (MASK == SPARSE && is_mixed) {
      if (key / 32 != word) {
        word = key / 32;
        seen = visible_keys(own, word);
      }
      if ((seen >> key % 32 & 1) == 0) score = LOWEST_SCORE;
    } else if (MASK != NO_ELEMENT && is_mixed) {
      const float bias = load_mask_bias(values + int64_t(min(key, item.key_end - 1)) * column_stride, MASK);
      score = is_minus_infinity(bias) ? LOWEST_SCORE : fma(bias, inverse_unit, score);
    }
    return key >= begin & key < end ? score : LOWEST_SCORE;
  }
}
