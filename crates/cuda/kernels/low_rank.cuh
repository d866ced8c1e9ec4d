// The low-rank terms of adapters. shrink.cu makes `amounts = x downᵀ`; the matvec kernels or
// expand.cu then add `amounts up` to the product.
//
// A job is one row, or for experts one row's pick. Its set is the factors that it takes: those of
// its adapter and expert.
#pragma once
#include "common.cuh"

constexpr int NO_SET = -1;

struct LowRank {
  const float *down, *up;
  float* amounts;       // `rank` for each job.
  const int* adapters;  // For each row; negative for none.
  int rank;             // 0 where a weight has no adapters.
  int stack;

  INLINE int set_of(int row, int expert = 0) const {
    int adapter = rank ? adapters[row] : -1;
    return adapter < 0 ? NO_SET : adapter * stack + expert;
  }

  // One element of a job's term. Loads are in flight sixteen at a time.
  INLINE float term(int set, int job, int row, int rows) const {
    float sum = 0;
    if (set == NO_SET) return sum;
    const float* factors = up + u64(set) * rank * rows + row;
    for (int first = 0; first < rank; first += 16) {
      UNROLL for (int i = 0; i < 16; i++) {
        int k = min(first + i, rank - 1);
        sum += (first + i < rank ? amounts[job * rank + k] : 0) * __ldg(factors + u64(k) * rows);
      }
    }
    return sum;
  }
};

struct Jobs {
  const int* experts;  // Null for a dense op.
  const int* places;   // Of each job's row among the results; null keeps the jobs' order.
  int picks;           // Jobs for each row.
  int own_inputs;      // Whether the input has a row for each job, at its place.

  INLINE int place(int job) const { return places ? places[job] : job; }
  INLINE int input_row(int job) const { return own_inputs ? place(job) : job / picks; }
  INLINE int set_of(const LowRank& low_rank, int job) const { return low_rank.set_of(job / picks, experts ? experts[job] : 0); }
};

// Calls `body(set, members)` for each set among N jobs, so that they share one reading of its
// factors. Bit i of `members` says whether job i takes it.
template <int N, class Body> INLINE void for_each_set(const int (&sets)[N], Body body) {
  u32 left = 0;
  UNROLL for (int i = 0; i < N; i++) left |= u32(sets[i] != NO_SET) << i;
  while (left) {
    int set = 0;
    u32 members = 0;
    UNROLL for (int i = 0; i < N; i++) set = left >> i & 1 ? sets[i] : set;
    UNROLL for (int i = 0; i < N; i++) members |= u32(sets[i] == set) << i;
    body(set, members);
    left &= ~members;
  }
}
