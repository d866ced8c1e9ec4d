// Selects a token's TOP_K experts and their routing weights from the router's logits, as `Routing`
// defines it. A warp takes one token, and a lane every 32nd expert.
#pragma once
#include "common.cuh"

struct Routing {
  const float *logits, *selection_bias, *expert_scales;
  int* experts;
  float* routing_weights;
  float scale;
  int renormalise;
};

// Lane k has the k-th of a token's experts.
struct Selection {
  int expert;
  float weight;

  INLINE void store(const Routing& routing, int row) const {
    if (lane_id() >= TOP_K) return;
    routing.experts[row * TOP_K + lane_id()] = expert;
    routing.routing_weights[row * TOP_K + lane_id()] = weight;
  }
};

#ifdef EXPERTS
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

// The constructor reads only model constants, so it may run before `await_inputs`.
struct Router {
  const Routing& routing;
  float bias[LANE_EXPERTS], scales[LANE_EXPERTS];

  static INLINE bool exists(int i) { return i * 32 + lane_id() < EXPERTS; }

  INLINE Router(const Routing& routing) : routing(routing) {
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      int expert = i * 32 + lane_id();
      bias[i] = BIASED_SELECTION && exists(i) ? routing.selection_bias[expert] : 0;
      scales[i] = routing.expert_scales && exists(i) ? routing.expert_scales[expert] : 1;
    }
  }

  INLINE Selection select(int row) const {
    int lane = lane_id();
    float scores[LANE_EXPERTS];
    float max_logit = -INFINITE;
    float denominator = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      scores[i] =
          exists(i) ? __ldcg(routing.logits + u64(row) * EXPERTS + i * 32 + lane) : -INFINITE;
      max_logit = fmaxf(max_logit, scores[i]);
    }
    // Key 0 marks an expert that is already selected or does not exist. Even NaN has a higher key,
    // so the selected experts are always distinct. Where logits give the same order as scores, the
    // selection need not wait for those.
    auto key_of = [](int i, float merit) { return exists(i) ? max(sortable(merit), 1u) : 0; };
    u32 keys[LANE_EXPERTS];
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) { keys[i] = key_of(i, scores[i]); }
    if (SOFTMAX) {
      max_logit = from_sortable(__reduce_max_sync(ALL_LANES, sortable(max_logit)));
      UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        denominator += scores[i] = expf(scores[i] - max_logit);
      }
      denominator = warp_reduce(denominator, Sum());
    }
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      scores[i] = SOFTMAX ? __fdividef(scores[i], denominator) : 1 / (1 + expf(-scores[i]));
      if (BIASED_SELECTION || GROUPS > 1) keys[i] = key_of(i, scores[i] + bias[i]);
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
      u32 expert = __reduce_min_sync(
          ALL_LANES, key == __reduce_max_sync(ALL_LANES, key) ? candidate : EXPERTS);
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
    float scale = routing.scale;
    if (routing.expert_scales) {
      UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        float candidate = __shfl_sync(ALL_LANES, scales[i], my_expert % 32);
        if (my_expert / 32 == i) scale *= candidate;
      }
    }
    return {my_expert, my_score / (routing.renormalise ? selected_sum : 1) * scale};
  }
};
#endif
