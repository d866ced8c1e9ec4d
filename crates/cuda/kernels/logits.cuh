// One block's walk over one row of logits.
#pragma once
#include "batch.cuh"

constexpr int THREADS = 32 * WARPS;

// A key that is highest for the highest score, and on a tie for the lowest id. 0 stands for NO_TOKEN.
INLINE u64 ranking(float score, u32 id) { return u64(sortable(score)) << 32 | ~id; }
INLINE u32 ranked_id(u64 key) { return ~u32(key); }

struct Logits {
  const Output* outputs;
  const float* rows;
  u64 vocabulary;

  INLINE const Output& output() const { return outputs[blockIdx.x]; }
  INLINE const float* row() const { return rows + blockIdx.x * vocabulary; }

  // Calls `visit(id, logit)` for this thread's share of the row, in rising order of id.
  template <class Visit> INLINE void each(Visit visit) const {
    if (vocabulary % 4 == 0) walk<4, 8>(visit);
    else walk<1, 16>(visit);
  }

  // BATCH loads are in flight at once, since one multiprocessor reads the whole row.
  template <int N, int BATCH, class Visit> INLINE void walk(Visit visit) const {
    int runs = vocabulary / N;
    for (int first = threadIdx.x; first < runs; first += BATCH * THREADS) {
      Run<N> loaded[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) loaded[i] = Run<N>::in(row() + N * min(first + i * THREADS, runs - 1));
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS >= runs) break;
        UNROLL for (int j = 0; j < N; j++) visit(N * (first + i * THREADS) + j, loaded[i].at[j]);
      }
    }
  }

  // The whole block calls this, each thread for any token.
  INLINE float log_prob(u32 token) const {
    float highest = -INFINITE, total = 0;
    each([&](int, float logit) { highest = fmaxf(highest, logit); });
    highest = across_block(highest, Max());
    each([&](int, float logit) { total += __expf(logit - highest); });
    return row()[token] - highest - logf(across_block(total, Sum()));
  }
};
