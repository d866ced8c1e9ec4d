// LoRA adapters. lora_shrink.cu computes `shrunk = x downᵀ`; the GEMM's own kernel or
// lora_expand.cu then adds the delta `shrunk · up` to the GEMM's result.
//
// A GEMM row is a token or, for experts, an assignment of a token to an expert. Its `lora` index
// selects the factor matrices of its adapter and expert.
#pragma once
#include "common.cuh"

constexpr int NO_LORA = -1;

struct LoraFactors {
  const float *down, *up;
  float* shrunk;        // [GEMM rows, rank]
  const int* adapters;  // For each token; negative for none.
  int rank;             // 0 where a weight has no adapters.
  int stack;

  INLINE int lora_of(int row, int expert = 0) const {
    int adapter = rank ? adapters[row] : -1;
    return adapter < 0 ? NO_LORA : adapter * stack + expert;
  }

  // One element of a GEMM row's delta. Sixteen loads are in flight at a time.
  INLINE float delta(int lora, int gemm_row, int row, int rows) const {
    float sum = 0;
    if (lora == NO_LORA) return sum;
    const float* factors = up + u64(lora) * rank * rows + row;
    for (int first = 0; first < rank; first += 16) {
      UNROLL for (int i = 0; i < 16; i++) {
        int k = min(first + i, rank - 1);
        sum +=
            (first + i < rank ? shrunk[gemm_row * rank + k] : 0) * __ldg(factors + u64(k) * rows);
      }
    }
    return sum;
  }
};

// Maps a GEMM's rows to their tokens, experts, input rows and output rows.
struct RowMap {
  const int* experts;  // Null for a dense op.
  // Each GEMM row's position after sorting by expert, or null if rows are not sorted.
  const int* sorted_rows;
  int top_k;  // GEMM rows per token.
  // Whether the input has a row per GEMM row (in sorted order), or one per token.
  int own_inputs;

  INLINE int sorted_row(int gemm_row) const {
    return sorted_rows ? sorted_rows[gemm_row] : gemm_row;
  }
  INLINE int input_row(int gemm_row) const {
    return own_inputs ? sorted_row(gemm_row) : gemm_row / top_k;
  }
  INLINE int lora_of(const LoraFactors& lora_factors, int gemm_row) const {
    return lora_factors.lora_of(gemm_row / top_k, experts ? experts[gemm_row] : 0);
  }
};

// Calls `body(lora, members)` once for each distinct LoRA index among N rows, so that its factors
// are read once. Bit i of `members` says whether row i uses it.
template <int N, class Body>
INLINE void for_each_lora(const int (&loras)[N], Body body) {
  u32 remaining = 0;
  UNROLL for (int i = 0; i < N; i++) { remaining |= u32(loras[i] != NO_LORA) << i; }
  while (remaining) {
    int lora = 0;
    u32 members = 0;
    UNROLL for (int i = 0; i < N; i++) { lora = remaining >> i & 1 ? loras[i] : lora; }
    UNROLL for (int i = 0; i < N; i++) { members |= u32(loras[i] == lora) << i; }
    body(lora, members);
    remaining &= ~members;
  }
}

// The same for a warp whose lanes have N rows each, in order of the index.
template <int N, class Body>
INLINE void for_each_lora_of_warp(const int (&loras)[N], Body body) {
  for (u32 from = 0;;) {
    u32 lowest = NO_LORA;
    UNROLL for (u32 lora : loras) { lowest = lora >= from ? min(lowest, lora) : lowest; }
    lowest = __reduce_min_sync(ALL_LANES, lowest);
    if (lowest == NO_LORA) return;
    body(int(lowest));
    from = lowest + 1;
  }
}
