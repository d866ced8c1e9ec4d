// Lists the sampled token and then the most likely ones, TOP_LOG_PROBS_WIDTH in all, with their
// log-probabilities.
//
// A block takes one row. Each thread proposes its best token; for each rank, the thread that wins
// rescans for its next best.
#include "logits.cuh"

struct Args {
  LaunchHeader launch;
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
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  // Thread i ends up with entry i of the list.
  u32 id = output.top_log_probs ? args.sampled[blockIdx.x] : NO_TOKEN;
  float log_prob = 0;
  if (id != NO_TOKEN) {
    u64 mine = ~0ull;
    u64 winner = mine;
    UNROLL_BY(1) for (int rank = 1; rank < TOP_LOG_PROBS_WIDTH; rank++) {
      if (mine == winner) mine = best_under(args.logits, winner);
      winner = block_reduce(mine, Max());
      if (threadIdx.x == rank) id = ranked_id(winner);
    }
    log_prob = args.logits.log_prob(id == NO_TOKEN ? 0 : id);
  }
  if (threadIdx.x >= TOP_LOG_PROBS_WIDTH) return;
  args.ids[blockIdx.x * TOP_LOG_PROBS_WIDTH + threadIdx.x] = id;
  args.log_probs[blockIdx.x * TOP_LOG_PROBS_WIDTH + threadIdx.x] = id == NO_TOKEN ? 0 : log_prob;
}
