// One warp's running softmax(q kᵀ) v on the tensor cores, over 16 * TILES queries. Scores are in
// powers of two: queries carry the scale and log2(e).
#pragma once
#include "attention.cuh"

// A head in shared memory. The padding spreads `ldmatrix` over all banks, and starts with the shift.
constexpr int HEAD_BYTES = 2 * DIM + 16;
// Below any score, but finite, so that a row that has seen no key yet makes no NaN.
constexpr float NO_SCORE = -1e30f;

INLINE u16* shared_head(u8* heads, int index) { return reinterpret_cast<u16*>(heads + index * HEAD_BYTES); }

// The shifts of COUNT heads in shared memory, STRIDE bytes apart. Made by a whole warp.
template <int COUNT, int STRIDE = HEAD_BYTES> struct Shifts {
  const u8* first;
  bool any;  // Seldom true, and the work of applying them is skipped otherwise.

  INLINE Shifts(const u8* first) : first(first) {
    int all = 0;
    UNROLL for (int i = 0; i < COUNT; i += 32) all |= (*this)[(i + lane_id()) % COUNT];
    any = __any_sync(ALL_LANES, all);
  }

  INLINE int operator[](u32 head) const { return *reinterpret_cast<const int*>(first + head * STRIDE); }
};

template <int COUNT> INLINE Shifts<COUNT> shifts_of(const u8* heads) { return {heads + 2 * DIM}; }

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// COPIERS threads request COUNT heads that lie in one page, from `first` on, a multiple of 8. Those
// outside [low, high) become zeros: the cache may hold NaN there, which a zero share would not cancel.
template <int COUNT, int COPIERS>
INLINE void request_heads(u8* to, const u8* cache, u32 page, int key_head, int first, int low, int high) {
  constexpr int PARTS = DIM / 8;
  const u8* from = cache + halves_offset(page, key_head) + 2 * (u32(first) % PAGE_TOKENS * SLICE);
  UNROLL for (int round = 0; round < COUNT * PARTS; round += COPIERS) {
    u32 part = round + threadIdx.x % COPIERS;
    int key = part / PARTS;
    if (COUNT * PARTS % COPIERS == 0 || key < COUNT)
      copy16_or_zero(to + key * HEAD_BYTES + part % PARTS * 16, from + 2 * half_offset(key, part % PARTS * 8), first + key >= low && first + key < high);
  }
  const u8* shifts = cache + shifts_offset(page, key_head) + 4 * (u32(first) % PAGE_TOKENS);
  if (int key = threadIdx.x % COPIERS; key < COUNT)
    copy4_or_zero(to + key * HEAD_BYTES + 2 * DIM, shifts + 4 * key, first + key >= low && first + key < high);
}

// Operand A for elements 16 * step and on of 16 queries.
INLINE void load_queries(u32 (&a)[4], const u8* queries, int step) {
  load_matrices(a, queries + lane_id() % 16 * HEAD_BYTES + step * 32 + lane_id() / 16 * 16);
}

// A lane has rows lane / 4 (`half` 0) and that plus 8 of each tile.
template <int TILES, int COUNT> struct Flash {
  float mix[TILES][DIM / 8][4] = {}, total[TILES][2] = {}, highest[TILES][2];
  float scores[TILES][COUNT / 8][4], fades[TILES][2];

  INLINE Flash() {
    UNROLL for (int i = 0; i < 2 * TILES; i++) highest[i / 2][i % 2] = NO_SCORE;
  }

  INLINE void score(const u8* queries, const u8* keys) {
    int lane = lane_id();
    UNROLL for (int i = 0; i < TILES * COUNT / 2; i++) scores[i % TILES][i / TILES / 4][i / TILES % 4] = 0;
    UNROLL for (int step = 0; step < DIM / 16; step++) {
      u32 a[TILES][4], b[4];
      UNROLL for (int t = 0; t < TILES; t++) load_queries(a[t], queries + 16 * t * HEAD_BYTES, step);
      UNROLL for (int n = 0; n < COUNT / 8; n += 2) {
        load_matrices(b, keys + (8 * n + lane / 16 * 8 + lane % 8) * HEAD_BYTES + step * 32 + lane / 8 % 2 * 16);
        UNROLL for (int t = 0; t < TILES; t++) mma(scores[t][n], a[t], b[0], b[1]), mma(scores[t][n + 1], a[t], b[2], b[3]);
      }
    }
  }

  // Calls `visit(row, key, score)` for each of the lane's scores. `row` counts the lane's own rows.
  template <class Visit> INLINE void for_each_score(Visit visit) {
    UNROLL for (int i = 0; i < COUNT / 4; i++)
      UNROLL for (int row = 0; row < 2 * TILES; row++)
        visit(row, i / 2 * 8 + lane_id() % 4 * 2 + i % 2, scores[row / 2][i / 2][row % 2 * 2 + i % 2]);
  }

  // Multiplies the scores by what their queries and keys were divided by.
  template <class QueryShifts, class KeyShifts> INLINE void unshift(const QueryShifts& queries, const KeyShifts& keys) {
    if (!queries.any && !keys.any) return;
    for_each_score([&](int row, int key, float& score) {
      score *= shift_factor(min(queries[8 * row + lane_id() / 4] + keys[key], 127));
    });
  }

  INLINE void softcap() {
    if constexpr (SCORE_SOFTCAP > 0) {
      UNROLL for (int t = 0; t < TILES; t++)
        UNROLL for (int i = 0; i < COUNT / 2; i++) scores[t][i / 4][i % 4] = softcapped(scores[t][i / 4][i % 4], SCORE_SOFTCAP * LOG2_E);
    }
  }

  // Keeps each row's scores from key `visible(row).x` to key `visible(row).y`.
  template <class Visible> INLINE void mask(Visible visible) {
    UNROLL for (int row = 0; row < 2 * TILES; row++) {
      int2 keys = visible(8 * row + lane_id() / 4);
      int first = keys.x - lane_id() % 4 * 2, last = keys.y - lane_id() % 4 * 2;
      UNROLL for (int i = 0; i < COUNT / 4; i++) {
        int key = i / 2 * 8 + i % 2;
        float& score = scores[row / 2][i / 2][row % 2 * 2 + i % 2];
        score = (key >= first) & (key <= last) ? score : -INFINITE;
      }
    }
  }

  // Online softmax: exponentiates against the new row maximum. Call `fade` before adding P·V.
  //
  // A value's shift is added to its score, so that P carries the value's factor and still lies
  // within [0, 1]. The denominator then takes that factor out again.
  template <class ValueShifts> INLINE void soften(const ValueShifts& values) {
    if (values.any) for_each_score([&](int, int key, float& score) { score += values[key]; });
    float sums[2 * TILES] = {};
    UNROLL for (int row = 0; row < 2 * TILES; row++) {
      int t = row / 2, half = row % 2;
      float peak = highest[t][half];
      UNROLL for (int i = 0; i < COUNT / 4; i++) peak = fmaxf(peak, scores[t][i / 2][2 * half + i % 2]);
      peak = across_lanes<4>(peak, Max());
      fades[t][half] = power_of_two(highest[t][half] - peak);
      highest[t][half] = peak;
      UNROLL for (int i = 0; i < COUNT / 4; i++) {
        float& score = scores[t][i / 2][2 * half + i % 2];
        score = power_of_two(score - peak);
        sums[row] += score;
      }
    }
    if (values.any) {
      UNROLL for (float& sum : sums) sum = 0;
      for_each_score([&](int row, int key, float& score) { sums[row] += score * shift_factor(-values[key]); });
    }
    UNROLL for (int row = 0; row < 2 * TILES; row++)
      total[row / 2][row % 2] = total[row / 2][row % 2] * fades[row / 2][row % 2] + sums[row];
  }

  INLINE void fade() {
    UNROLL for (int t = 0; t < TILES; t++)
      UNROLL for (int i = 0; i < DIM / 2; i++) mix[t][i / 4][i % 4] *= fades[t][i / 2 % 2];
  }

  // The shares of keys 16 * step and on, as operand A.
  INLINE void shares(u32 (&a)[4], int t, int step) const {
    UNROLL for (int i = 0; i < 4; i++) a[i] = pack(scores[t][2 * step + i / 2][i % 2 * 2], scores[t][2 * step + i / 2][i % 2 * 2 + 1]);
  }

  INLINE void gather(const u8* values) {
    int lane = lane_id();
    fade();
    UNROLL for (int step = 0; step < COUNT / 16; step++) {
      u32 a[TILES][4], b[4];
      UNROLL for (int t = 0; t < TILES; t++) shares(a[t], t, step);
      UNROLL for (int n = 0; n < DIM / 8; n += 2) {
        load_matrices_transposed(b, values + (16 * step + lane % 16) * HEAD_BYTES + n * 16 + lane / 16 * 16);
        UNROLL for (int t = 0; t < TILES; t++) mma(mix[t][n], a[t], b[0], b[1]), mma(mix[t][n + 1], a[t], b[2], b[3]);
      }
    }
  }

  INLINE float row_total(int t, int half) const { return across_lanes<4>(total[t][half], Sum()); }
};
