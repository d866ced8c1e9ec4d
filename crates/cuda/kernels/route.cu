// Picks each row's TOP_K experts from its logits, as `Routing` defines it. A warp takes a row.
#include "common.cuh"

struct Args {
  Launch launch;
  const float *logits, *selection_bias;
  int* experts;
  float* shares;
  float scale;
  int renormalise;
};

constexpr int EACH = divide_up(EXPERTS, 32);

KERNEL(32 * WARPS, 1) {
  int lane = lane_id(), row = blockIdx.x * WARPS + warp_id();
  bool wanted = row < args.launch.rows();
  float scores[EACH], bias[EACH], highest = -INFINITE, total = 0;
  auto real = [&](int i) { return i * 32 + lane < EXPERTS; };
  UNROLL for (int i = 0; i < EACH; i++) bias[i] = args.selection_bias && real(i) ? args.selection_bias[i * 32 + lane] : 0;
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  UNROLL for (int i = 0; i < EACH; i++) {
    scores[i] = real(i) ? args.logits[u64(row) * EXPERTS + i * 32 + lane] : -INFINITE;
    highest = fmaxf(highest, scores[i]);
  }
  if (SOFTMAX) {
    highest = across_lanes(highest, Max());
    UNROLL for (int i = 0; i < EACH; i++) total += scores[i] = expf(scores[i] - highest);
    total = across_lanes(total, Sum());
  }
  // Rank 0 marks an expert that is taken or does not exist. Even NaN ranks above it, so the picks
  // are always distinct experts.
  u32 ranks[EACH];
  UNROLL for (int i = 0; i < EACH; i++) {
    scores[i] = SOFTMAX ? scores[i] / total : 1 / (1 + expf(-scores[i]));
    ranks[i] = real(i) ? max(sortable(scores[i] + bias[i]), 1u) : 0;
  }

  int my_expert = 0;
  float my_score = 0, picked = 0;
  UNROLL for (int pick = 0; pick < TOP_K; pick++) {
    u32 rank = 0, candidate = 0;
    float score = 0;
    UNROLL for (int i = 0; i < EACH; i++)
      if (ranks[i] > rank) rank = ranks[i], candidate = i * 32 + lane, score = scores[i];
    u32 expert = __reduce_min_sync(ALL_LANES, rank == __reduce_max_sync(ALL_LANES, rank) ? candidate : EXPERTS);
    UNROLL for (int i = 0; i < EACH; i++)
      if (i * 32 + lane == expert) ranks[i] = 0;
    score = __shfl_sync(ALL_LANES, score, expert % 32);
    picked += score;
    if (lane == pick) my_expert = expert, my_score = score;
  }
  if (lane < TOP_K) {
    args.experts[row * TOP_K + lane] = my_expert;
    args.shares[row * TOP_K + lane] = my_score / (args.renormalise ? picked : 1) * args.scale;
  }
}
