// The sampled token and the likeliest ones, RANKED in all, with their log-probabilities. A block
// takes a row. Each thread offers its best token, and the one that wins a place looks for its next.
#include "logits.cuh"

struct Args {
  Launch launch;
  Logits logits;
  const u32* sampled;
  u32* ids;
  float* log_probs;
};

// The `ranking` of this thread's best token under `limit`, or 0 if it has none.
INLINE u64 best_under(const Logits& logits, u64 limit) {
  u64 best = 0;
  logits.each([&](int id, float logit) {
    if (u64 key = ranking(logit, id); key < limit) best = max(best, key);
  });
  return best;
}

KERNEL(THREADS, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  Output output = args.logits.output();
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  // Thread i ends with the token of place i.
  u32 id = output.ranked ? args.sampled[blockIdx.x] : NO_TOKEN;
  float log_prob = 0;
  if (id != NO_TOKEN) {
    u64 mine = ~0ull, winner = mine;
    _Pragma("unroll 1") for (int place = 1; place < RANKED; place++) {
      if (mine == winner) mine = best_under(args.logits, winner);
      winner = across_block(mine, Max());
      if (threadIdx.x == place) id = ranked_id(winner);
    }
    log_prob = args.logits.log_prob(id == NO_TOKEN ? 0 : id);
  }
  if (threadIdx.x >= RANKED) return;
  args.ids[blockIdx.x * RANKED + threadIdx.x] = id;
  args.log_probs[blockIdx.x * RANKED + threadIdx.x] = id == NO_TOKEN ? 0 : log_prob;
}
