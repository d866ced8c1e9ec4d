// One block's walk over one row of logits.
#pragma once
#include "step.cuh"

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
    int count = vocabulary, id = 0;
    if (count % 4 == 0) {
      constexpr int BATCH = 8;  // Loads in flight: one multiprocessor reads the whole row.
      for (; id + BATCH * 4 * THREADS <= count; id += BATCH * 4 * THREADS) {
        float4 fours[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) fours[i] = reinterpret_cast<const float4*>(row() + id)[i * THREADS + threadIdx.x];
        UNROLL for (int i = 0; i < BATCH; i++) {
          int first = id + 4 * (i * THREADS + threadIdx.x);
          visit(first, fours[i].x), visit(first + 1, fours[i].y), visit(first + 2, fours[i].z), visit(first + 3, fours[i].w);
        }
      }
    }
    constexpr int BATCH = 16;
    for (id += threadIdx.x; id < count; id += BATCH * THREADS) {
      float ones[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) ones[i] = row()[min(id + i * THREADS, count - 1)];
      UNROLL for (int i = 0; i < BATCH; i++)
        if (id + i * THREADS < count) visit(id + i * THREADS, ones[i]);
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
