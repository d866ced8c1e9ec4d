// One warp's flash attention on the tensor cores: the online softmax of Q Kᵀ and the accumulation
// of P V, for 16 * TILES queries and COUNT keys at a time.
//
// Scores are in base 2, because queries are premultiplied by the softmax scale and log2(e).
#pragma once
#include "attention.cuh"

// The sizes of head vectors in shared memory. Their 16 bytes of padding avoid `ldmatrix` bank
// conflicts, and hold the shift.
constexpr int PADDING = 16;
constexpr int QUERY_BYTES = 2 * HEAD_DIM + PADDING;
constexpr int KEY_BYTES = sizeof(CACHED) * HEAD_DIM + PADDING;
constexpr int VALUE_BYTES = sizeof(CACHED) * (LATENT ? RESULT_DIM : VALUE_DIM) + PADDING;
// The initial row maximum. It is finite, so that a fully masked row gives no NaN.
constexpr float NO_SCORE = -1e30f;

// The shifts of COUNT heads in shared memory, STRIDE bytes apart. A whole warp constructs it.
template <int COUNT, int STRIDE, class Element = CACHED>
struct Shifts {
  using Shift = typename Rounding<Element>::Shift;
  const u8* first;
  bool any = true;  // Whether any shift is not 0. In f16 that is rare, so others skip the work.

  INLINE Shifts(const u8* first) : first(first) {
    if constexpr (sizeof(Element) == 2) {
      int all = 0;
      UNROLL for (int i = 0; i < COUNT; i += 32) { all |= (*this)[(i + lane_id()) % COUNT]; }
      any = __any_sync(ALL_LANES, all);
    }
  }

  INLINE Shift operator[](u32 head) const {
    return *reinterpret_cast<const Shift*>(first + head * STRIDE);
  }
};

// For padded heads of BYTES each.
template <int COUNT, int BYTES, class Element = CACHED>
INLINE Shifts<COUNT, BYTES, Element> shifts_of(const u8* heads) {
  return {heads + BYTES - PADDING};
}

// What a head's accumulator is multiplied by in the end. A sink is one more term of the
// denominator.
INLINE float normaliser(float denominator, float row_max, float sink) {
  return 1 / (SINKS ? denominator + fast_exp2(sink * LOG2_E - row_max) : denominator);
}

// COPIERS threads start copying COUNT heads of one page, from position `first`, a multiple of 8.
// Positions outside [low, high) become zeros: the KV cache may hold NaN there, and 0 × NaN is NaN.
// Of each head, they take DIM of its STORED elements from `first_element`, a multiple of 64.
template <int COUNT, int COPIERS, int DIM = HEAD_DIM, int STORED = HEAD_DIM>
INLINE void request_heads(u8* to, const u8* cache, u32 page, int kv_head, int first, int low,
                          int high, int first_element = 0) {
  constexpr int SIZE = sizeof(CACHED);
  constexpr int BYTES = SIZE * DIM + PADDING;
  // Threads read a slice's lines in order, and undo the swizzle where they write. That leaves one
  // 64-bit address to compute.
  constexpr int RUN = DIM < SLICE ? DIM : SLICE;
  constexpr u32 PARTS = SIZE * RUN / 16;
  __builtin_assume(first % 8 == 0 && first_element % 64 == 0);
  const u8* from =
      cache + slices_offset<STORED>(page, kv_head) + SIZE * index_in_page(first, first_element);
  UNROLL for (int round = 0; round < COUNT * PARTS; round += COPIERS) {
    u32 mine = round % PARTS + threadIdx.x % COPIERS;
    u32 key = round / PARTS + mine / PARTS;
    if (COUNT * PARTS % COPIERS != 0 && key >= COUNT) break;
    const u8* part = from + (mine / PARTS * SIZE * SLICE + mine % PARTS * 16);
    u8* place = to + key * BYTES + (mine % PARTS * 16 ^ SIZE * swizzle_of(key));
    UNROLL for (int slice = 0; slice < DIM / RUN; slice++) {
      copy16_or_zero(place + slice * SIZE * RUN,
                     part + (slice * PAGE_TOKENS + int(round / PARTS)) * SIZE * SLICE,
                     first + int(key) >= low && first + int(key) < high);
    }
  }
  const u8* shifts = cache + shifts_offset<STORED>(page, kv_head) + 4 * (u32(first) % PAGE_TOKENS);
  if (int key = threadIdx.x % COPIERS; key < COUNT) {
    copy4_or_zero(to + key * BYTES + SIZE * DIM, shifts + 4 * key,
                  first + key >= low && first + key < high);
  }
}

// Loads operand A: 16 queries, and their 16 elements from 16 * step.
INLINE void load_queries(u32 (&a)[4], const u8* queries, int step) {
  load_matrices(a, queries + lane_id() % 16 * QUERY_BYTES + step * 32 + lane_id() / 16 * 16);
}

// Loads two operands B, of 8 keys each, with their 16 elements from 16 * step.
template <int STRIDE = KEY_BYTES>
INLINE void load_keys(u32 (&b)[4], const u8* keys, int step) {
  int lane = lane_id();
  if constexpr (INT8_CACHE) {
    u32 bytes[2];
    load_matrices(bytes, keys + lane % 16 * STRIDE + step * 16);
    UNROLL for (int i = 0; i < 4; i++) { b[i] = Rounding<u8>::widen(bytes[i / 2], i % 2); }
  } else {
    load_matrices(b, keys + (lane / 16 * 8 + lane % 8) * STRIDE + step * 32 + lane / 8 % 2 * 16);
  }
}

// Loads two operands B of 16 values, which have 8 elements each, from 16 * step.
INLINE void load_values(u32 (&b)[4], const u8* values, int step) {
  const u8* value = values + lane_id() % 16 * VALUE_BYTES;
  if constexpr (INT8_CACHE) {
    u32 bytes[2];
    load_matrices_transposed(bytes, value + step * 16);
    UNROLL for (int i = 0; i < 4; i++) { b[i] = Rounding<u8>::widen(bytes[i % 2], i / 2); }
  } else {
    load_matrices_transposed(b, value + step * 32 + lane_id() / 16 * 16);
  }
}

// In each tile of 16 queries, a lane has rows lane / 4 (`half` 0) and lane / 4 + 8 (`half` 1).
template <int TILES, int COUNT>
struct FlashAttention {
  float accumulator[TILES][VALUE_DIM / 8][4] = {};
  float denominator[TILES][2] = {};
  float row_max[TILES][2];
  float scores[TILES][COUNT / 8][4], rescale_factors[TILES][2];

  INLINE FlashAttention() {
    UNROLL for (int i = 0; i < 2 * TILES; i++) { row_max[i / 2][i % 2] = NO_SCORE; }
  }

  // scores = Q Kᵀ.
  INLINE void score(const u8* queries, const u8* keys) {
    UNROLL for (int i = 0; i < TILES * COUNT / 2; i++) {
      scores[i % TILES][i / TILES / 4][i / TILES % 4] = 0;
    }
    UNROLL for (int step = 0; step < HEAD_DIM / 16; step++) {
      u32 a[TILES][4], b[4];
      UNROLL for (int t = 0; t < TILES; t++) {
        load_queries(a[t], queries + 16 * t * QUERY_BYTES, step);
      }
      UNROLL for (int n = 0; n < COUNT / 8; n += 2) {
        load_keys(b, keys + 8 * n * KEY_BYTES, step);
        UNROLL for (int t = 0; t < TILES; t++) {
          mma(scores[t][n], a[t], b[0], b[1]);
          mma(scores[t][n + 1], a[t], b[2], b[3]);
        }
      }
    }
  }

  // Calls `visit(row, key, score)` for each of the lane's scores. `row` counts the lane's own rows.
  template <class Visit>
  INLINE void for_each_score(Visit visit) {
    UNROLL for (int i = 0; i < COUNT / 4; i++) {
      UNROLL for (int row = 0; row < 2 * TILES; row++) {
        visit(row, i / 2 * 8 + lane_id() % 4 * 2 + i % 2,
              scores[row / 2][i / 2][row % 2 * 2 + i % 2]);
      }
    }
  }

  // Undoes the shifts of the queries and keys.
  template <class QueryShifts, class KeyShifts>
  INLINE void unshift(const QueryShifts& queries, const KeyShifts& keys) {
    if (!queries.any && !keys.any) return;
    for_each_score([&](int row, int key, float& score) {
      score = score * shift_factor(keys[key]) * shift_factor(queries[8 * row + lane_id() / 4]);
    });
  }

  INLINE void softcap() {
    if constexpr (SCORE_SOFTCAP > 0) {
      UNROLL for (int t = 0; t < TILES; t++) {
        UNROLL for (int i = 0; i < COUNT / 2; i++) {
          scores[t][i / 4][i % 4] = softcapped(scores[t][i / 4][i % 4], SCORE_SOFTCAP * LOG2_E);
        }
      }
    }
  }

  // Masks each row's scores outside keys `visible(row).x` to `visible(row).y`, inclusive.
  template <class Visible>
  INLINE void mask(Visible visible) {
    UNROLL for (int row = 0; row < 2 * TILES; row++) {
      int2 keys = visible(8 * row + lane_id() / 4);
      int first = keys.x - lane_id() % 4 * 2;
      int last = keys.y - lane_id() % 4 * 2;
      UNROLL for (int i = 0; i < COUNT / 4; i++) {
        int key = i / 2 * 8 + i % 2;
        float& score = scores[row / 2][i / 2][row % 2 * 2 + i % 2];
        score = (key >= first) & (key <= last) ? score : -INFINITE;
      }
    }
  }

  INLINE float new_max(int row) const {
    float highest = row_max[row / 2][row % 2];
    UNROLL for (int i = 0; i < COUNT / 4; i++) {
      highest = fmaxf(highest, scores[row / 2][i / 2][row % 2 * 2 + i % 2]);
    }
    return warp_reduce<4>(highest, Max());
  }

  // Online softmax: exponentiates against the new row maximum. Call `rescale` before adding P V to
  // the accumulator.
  //
  // A value's shift is added to its score, so that P carries the value's factor and still lies
  // within [0, 1]. The denominator takes that factor out again. That branch comes first, so that
  // the compiler can interleave all the rest with P V.
  template <class ValueShifts>
  INLINE void online_softmax(const ValueShifts& values) {
    float sums[2 * TILES] = {};
    float maxima[2 * TILES];
    if (values.any) {
      for_each_score([&](int, int key, float& score) { score += values[key]; });
      UNROLL for (int row = 0; row < 2 * TILES; row++) { maxima[row] = new_max(row); }
      for_each_score([&](int row, int key, float& score) {
        sums[row] = fmaf(fast_exp2(score - maxima[row]), shift_factor(-values[key]), sums[row]);
      });
    }
    float is_unsummed = !values.any;
    UNROLL for (int row = 0; row < 2 * TILES; row++) {
      int t = row / 2;
      int half = row % 2;
      maxima[row] = new_max(row);
      rescale_factors[t][half] = fast_exp2(row_max[t][half] - maxima[row]);
      row_max[t][half] = maxima[row];
      UNROLL for (int i = 0; i < COUNT / 4; i++) {
        float& score = scores[t][i / 2][2 * half + i % 2];
        score = fast_exp2(score - maxima[row]);
        if (!INT8_CACHE) sums[row] = fmaf(score, is_unsummed, sums[row]);
      }
      denominator[t][half] = fmaf(denominator[t][half], rescale_factors[t][half], sums[row]);
    }
  }

  INLINE void rescale() {
    UNROLL for (int t = 0; t < TILES; t++) {
      UNROLL for (int i = 0; i < VALUE_DIM / 2; i++) {
        accumulator[t][i / 4][i % 4] *= rescale_factors[t][i / 2 % 2];
      }
    }
  }

  // The probabilities of the 16 keys from 16 * step, as operand A.
  INLINE void probability_fragment(u32 (&a)[4], int t, int step) const {
    UNROLL for (int i = 0; i < 4; i++) {
      a[i] =
          pack(scores[t][2 * step + i / 2][i % 2 * 2], scores[t][2 * step + i / 2][i % 2 * 2 + 1]);
    }
  }

  // accumulator = accumulator * rescale factor + P V.
  INLINE void accumulate(const u8* values) {
    rescale();
    UNROLL for (int step = 0; step < COUNT / 16; step++) {
      u32 a[TILES][4], b[4];
      UNROLL for (int t = 0; t < TILES; t++) { probability_fragment(a[t], t, step); }
      UNROLL for (int n = 0; n < VALUE_DIM / 8; n += 2) {
        load_values(b, values + 16 * step * VALUE_BYTES, n / 2);
        UNROLL for (int t = 0; t < TILES; t++) {
          mma(accumulator[t][n], a[t], b[0], b[1]);
          mma(accumulator[t][n + 1], a[t], b[2], b[3]);
        }
      }
    }
  }

  INLINE float row_denominator(int t, int half) const {
    return warp_reduce<4>(denominator[t][half], Sum());
  }
};
