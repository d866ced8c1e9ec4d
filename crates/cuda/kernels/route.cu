// Selects each token's TOP_K experts and their routing weights from the router's logits, as
// `Routing` defines it.
//
// A warp takes one token, and a lane every 32nd expert.
#include "common.cuh"

// The router of a shared expert, whose routing weight is scale * sigmoid(logit).
struct SharedGate {
  const float* logits;  // Null if there is none.
  int* experts;
  float* routing_weights;
  float scale;
  int padding;
};

struct Args {
  LaunchHeader launch;
  const float *logits, *selection_bias, *expert_scales;
  int* experts;
  float* routing_weights;
  float scale;
  int renormalise;
  SharedGate shared;
};

constexpr int LANE_EXPERTS = divide_up(EXPERTS, 32);

// Takes the experts outside the KEPT_GROUPS best groups out of the running. Lane g ranks group g.
INLINE void keep_best_groups(u32 (&keys)[LANE_EXPERTS]) {
  auto group_of = [](int i) { return (i * 32 + lane_id()) / (EXPERTS / GROUPS); };
  u32 merit = 0;
  UNROLL for (int group = 0; group < GROUPS; group++) {
    u32 best = 0;
    u32 second = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      u32 key = group_of(i) == group ? keys[i] : 0;
      second = max(second, min(best, key));
      best = max(best, key);
    }
    u32 highest = __reduce_max_sync(ALL_LANES, best);
    bool has_it = lane_id() == __ffs(__ballot_sync(ALL_LANES, best == highest)) - 1;
    u32 next = __reduce_max_sync(ALL_LANES, has_it ? second : best);
    float sum = from_sortable(highest) + (RANKED_BY == 2 && next ? from_sortable(next) : 0);
    if (lane_id() == group) merit = sortable(sum);
  }
  int rank = 0;
  UNROLL for (int group = 0; group < GROUPS; group++) {
    u32 other = __shfl_sync(ALL_LANES, merit, group);
    rank += other > merit || (other == merit && group < lane_id());
  }
  u32 kept = __ballot_sync(ALL_LANES, rank < KEPT_GROUPS);
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
    if (!(kept >> group_of(i) % 32 & 1)) keys[i] = 0;
  }
}

KERNEL(32 * WARPS, 1) {
  int lane = lane_id();
  int row = blockIdx.x * WARPS + warp_id();
  bool wanted = row < args.launch.rows();
  float scores[LANE_EXPERTS];
  float bias[LANE_EXPERTS];
  float scales[LANE_EXPERTS];
  float max_logit = -INFINITE;
  float denominator = 0;
  auto exists = [&](int i) { return i * 32 + lane < EXPERTS; };
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
    bias[i] = args.selection_bias && exists(i) ? args.selection_bias[i * 32 + lane] : 0;
    scales[i] = args.expert_scales && exists(i) ? args.expert_scales[i * 32 + lane] : 1;
  }
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  float shared_logit = args.shared.logits ? args.shared.logits[row] : 0;
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
    scores[i] = exists(i) ? args.logits[u64(row) * EXPERTS + i * 32 + lane] : -INFINITE;
    max_logit = fmaxf(max_logit, scores[i]);
  }
  if (SOFTMAX) {
    max_logit = warp_reduce(max_logit, Max());
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      denominator += scores[i] = expf(scores[i] - max_logit);
    }
    denominator = warp_reduce(denominator, Sum());
  }
  // Key 0 marks an expert that is already selected or does not exist. Even NaN has a higher key, so
  // the selected experts are always distinct.
  u32 keys[LANE_EXPERTS];
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
    scores[i] = SOFTMAX ? scores[i] / denominator : 1 / (1 + expf(-scores[i]));
    keys[i] = exists(i) ? max(sortable(scores[i] + bias[i]), 1u) : 0;
  }
  if (GROUPS > 1) keep_best_groups(keys);

  int my_expert = 0;
  float my_score = 0;
  float selected_sum = 0;
  UNROLL for (int k = 0; k < TOP_K; k++) {
    u32 key = 0;
    u32 candidate = 0;
    float score = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      if (keys[i] > key) {
        key = keys[i];
        candidate = i * 32 + lane;
        score = scores[i];
      }
    }
    u32 expert = __reduce_min_sync(ALL_LANES,
                                   key == __reduce_max_sync(ALL_LANES, key) ? candidate : EXPERTS);
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      if (i * 32 + lane == expert) keys[i] = 0;
    }
    score = __shfl_sync(ALL_LANES, score, expert % 32);
    selected_sum += score;
    if (lane == k) {
      my_expert = expert;
      my_score = score;
    }
  }
  float scale = args.scale;
  if (args.expert_scales) {
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      float candidate = __shfl_sync(ALL_LANES, scales[i], my_expert % 32);
      if (my_expert / 32 == i) scale *= candidate;
    }
  }
  if (args.shared.logits && lane == 0) {
    args.shared.experts[row] = 0;
    args.shared.routing_weights[row] = args.shared.scale / (1 + expf(-shared_logit));
  }
  if (lane < TOP_K) {
    args.experts[row * TOP_K + lane] = my_expert;
    args.routing_weights[row * TOP_K + lane] =
        my_score / (args.renormalise ? selected_sum : 1) * scale;
  }
}
