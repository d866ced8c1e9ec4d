// One block's walk over one row of logits.
#pragma once
#include "step.cuh"

struct Args {
  Launch launch;
  const Output* outputs;
  const float* logits;
  u32* results;
  u64 vocabulary;
};

constexpr int THREADS = 32 * WARPS;

// Calls `visit(id, logit)` for this thread's share of the row, in rising order of id.
template <class Visit> INLINE void for_each_logit(const Args& args, Visit visit) {
  const float* row = args.logits + blockIdx.x * args.vocabulary;
  int count = args.vocabulary, id = 0;
  if (count % 4 == 0) {
    constexpr int BATCH = 8;  // Loads in flight: one multiprocessor reads the whole row.
    for (; id + BATCH * 4 * THREADS <= count; id += BATCH * 4 * THREADS) {
      float4 fours[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) fours[i] = reinterpret_cast<const float4*>(row + id)[i * THREADS + threadIdx.x];
      UNROLL for (int i = 0; i < BATCH; i++) {
        int first = id + 4 * (i * THREADS + threadIdx.x);
        visit(first, fours[i].x), visit(first + 1, fours[i].y), visit(first + 2, fours[i].z), visit(first + 3, fours[i].w);
      }
    }
  }
  constexpr int BATCH = 16;
  for (id += threadIdx.x; id < count; id += BATCH * THREADS) {
    float ones[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) ones[i] = row[min(id + i * THREADS, count - 1)];
    UNROLL for (int i = 0; i < BATCH; i++)
      if (id + i * THREADS < count) visit(id + i * THREADS, ones[i]);
  }
}
