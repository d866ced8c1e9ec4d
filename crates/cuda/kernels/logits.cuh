// Passes over one row of logits by one block. blockIdx.x is the row.
#pragma once
#include "batch.cuh"

constexpr int THREADS = 32 * WARPS;

// A sort key: a higher score wins, and on a tie the lower id. Key 0 stands for NO_TOKEN.
INLINE u64 ranking(float score, u32 id) { return u64(sortable(score)) << 32 | ~id; }
INLINE u32 ranked_id(u64 key) { return ~u32(key); }

struct Logits {
  const Output* outputs;
  const float* rows;
  u64 vocabulary;

  INLINE const Output& output() const { return outputs[blockIdx.x]; }
  INLINE const float* row() const { return rows + blockIdx.x * vocabulary; }

  // Calls `visit(id, logit)` for this thread's part of the row, in increasing order of id.
  template <class Visit>
  INLINE void each(Visit visit) const {
    if (vocabulary % 4 == 0) {
      walk<4, 8>(visit);
    } else {
      walk<1, 16>(visit);
    }
  }

  // Keeps BATCH loads in flight per thread, since a single SM has to read the whole row.
  template <int N, int BATCH, class Visit>
  INLINE void walk(Visit visit) const {
    int vectors = vocabulary / N;
    for (int first = threadIdx.x; first < vectors; first += BATCH * THREADS) {
      Vec<N> loaded[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        loaded[i] = Vec<N>::in(row() + N * min(first + i * THREADS, vectors - 1));
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS >= vectors) break;
        UNROLL for (int j = 0; j < N; j++) {
          visit(N * (first + i * THREADS) + j, loaded[i].at[j]);
        }
      }
    }
  }

  // Every thread of the block must call this. Each may ask for a different token.
  INLINE float log_prob(u32 token) const {
    float max_logit = -INFINITE;
    float denominator = 0;
    each([&](int, float logit) { max_logit = fmaxf(max_logit, logit); });
    max_logit = block_reduce(max_logit, Max());
    each([&](int, float logit) { denominator += __expf(logit - max_logit); });
    return row()[token] - max_logit - logf(block_reduce(denominator, Sum()));
  }
};
