// Prepacking: a kernel that writes a matmul's input also writes it as f16 panels (panel.cuh), which
// saves pack_input.cu a pass.
//
// No thread sees a whole row, so the row is not scaled to f16's range. It nearly always fits as it
// is, and the kernel notes whether it did. One that did not is packed again, with a scale.
//
// pack_input.cu does that, or makes FP8 of every row, from the panels themselves. It reads the f32
// form only of the pairs of elements that are outside f16's normal range. If nothing else reads the
// f32 form, a kernel need therefore write no other pairs of it.
#pragma once
#include "common.cuh"

// What the threads that wrote a row saw of it. It starts as zeros.
struct __align__(4) RowRange {
  u16 has_large, overflows;

  INLINE bool fits_f16() const { return has_large && !overflows; }
};

// The columns of one partial sum of squares: four for each lane of a warp.
constexpr int SQUARES_COLUMNS = 128;

struct Prepack {
  // Beside an element this large, subnormals lose less than rounding to f16 does anyway.
  static constexpr float LARGE = 0x1p-10f;
  static constexpr float LEAST_NORMAL_F16 = 0x1p-14f;
  static constexpr float LARGEST_F16 = 65504;
  // Only the start of a row is searched for one, since all those stores go to one address.
  static constexpr u32 SEARCHED_COLUMNS = 256;

  u8* panels;  // Null if no matmul wants them.
  RowRange* ranges;
  // If not null, the weight of the matmul's RMS norm, and each row's partial sums of squares.
  const float* norm_weight;
  float* squares;
  u32 tokens;      // In a panel.
  u32 reciprocal;  // 2^32 / tokens, rounded up.
  u32 panel_gap;   // The lines of a panel after its first stage.
  u32 skips_f32;   // Whether only pack_input.cu reads the f32 form.

  // Whether f16 holds a pair to its full precision, relative to the larger element. If that is true
  // before rounding, it is true after. A NaN counts as held.
  static INLINE bool is_normal(float first, float second) {
    float absmax = fmaxf(fabsf(first), fabsf(second));
    return !(absmax < LEAST_NORMAL_F16) & !(absmax > LARGEST_F16);
  }
  INLINE bool needs_f32(float first, float second) const {
    return !skips_f32 | !is_normal(first, second);
  }
  INLINE bool needs_f32(Vec<4> x) const {
    return needs_f32(x.at[0], x.at[1]) | needs_f32(x.at[2], x.at[3]);
  }

  // Notes the largest magnitude among some elements of a row, the first of which is at `column`.
  INLINE void note(u32 row, u32 column, float absmax) const {
    if (column < SEARCHED_COLUMNS && absmax >= LARGE) ranges[row].has_large = true;
    if (absmax > LARGEST_F16) ranges[row].overflows = true;
  }
  INLINE bool is_noteworthy(u32 column, float absmax) const {
    return column < SEARCHED_COLUMNS || absmax > LARGEST_F16;
  }

  // A row's line in the first stage of its panel, counted from the start of the first panel.
  INLINE u32 line_of(u32 row) const { return row + __umulhi(row, reciprocal) * panel_gap; }
  INLINE u8* address(u32 row, u32 column) const {
    u32 line = line_of(row) + column / 64 * tokens;
    return panels + (column % 64 * 2 ^ row % 8 * 16) + u64(line) * 128;
  }

  // Writes four consecutive elements of a row, and returns their largest magnitude.
  INLINE float store(u32 row, u32 column, Vec<4> x) const {
    *reinterpret_cast<uint2*>(address(row, column)) = {pack(x.at[0], x.at[1]),
                                                       pack(x.at[2], x.at[3])};
    return fmaxf(fmaxf(fabsf(x.at[0]), fabsf(x.at[1])), fmaxf(fabsf(x.at[2]), fabsf(x.at[3])));
  }

  INLINE Vec<4> norm_weights_at(u32 column) const {
    return norm_weight ? Vec<4>::in(norm_weight + column) : Vec<4>{1, 1, 1, 1};
  }

  // Writes and notes four elements, and does their part of any norm. The warp must have
  // SQUARES_COLUMNS of one row. `at` is their index in the f32 rows.
  INLINE void store_normed(u64 at, u32 row, u32 column, Vec<4> x, Vec<4> weights) const {
    float sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      sum += x.at[i] * x.at[i];
      x.at[i] *= weights.at[i];
    }
    note(row, column, store(row, column, x));
    if (!norm_weight) return;
    sum = warp_reduce(sum, Sum());
    if (lane_id() == 0) squares[at / SQUARES_COLUMNS] = sum;
  }
};
