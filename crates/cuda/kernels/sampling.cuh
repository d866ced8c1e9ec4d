// Shared by the two sampling kernels. A row of logits is divided into at most GROUPS groups. A warp
// reads a group, LANE_LOGITS logits per lane.
#pragma once
#include "logits.cuh"

constexpr int GROUP = 32 * LANE_LOGITS;

// An argmax: the highest score, and the lowest id that has it.
struct Best {
  float score = -INFINITE;
  u32 id = 0;

  INLINE void offer(u32 token, float value) {
    if (value > score || (value == score && token < id)) {
      score = value;
      id = token;
    }
  }
  INLINE Best of_warp() const {
    u32 highest = __reduce_max_sync(ALL_LANES, sortable(score));
    return {from_sortable(highest),
            __reduce_min_sync(ALL_LANES, sortable(score) == highest ? id : NO_TOKEN)};
  }
  INLINE Best of_block() const {
    u64 key = block_reduce(ranking(score, id), Max());
    return {from_sortable(key >> 32), ranked_id(key)};
  }
};

// What sample_summary.cu finds out about one group.
struct __align__(8) Summary {
  Best best;   // Its score is a logit, and NaN if any logit is not finite.
  float mass;  // The sum of exp((logit - best logit) / temperature).
  // The group's Gumbel-max winner before any filter. It is NO_TOKEN in rows with top-k, where it
  // would seldom survive.
  u32 drawn;
  float drawn_logit, drawn_noise;
};

struct Args {
  LaunchHeader launch;
  Logits logits;
  Summary* summaries;
  u32* results;

  INLINE bool has_top_k(const Output& output) const {
    return output.top_k && output.top_k < logits.vocabulary;
  }
  INLINE int groups() const { return divide_up(logits.vocabulary, GROUP); }

  // This lane's logits of a group. Past the row's end, the last one repeats.
  INLINE void load(float (&mine)[LANE_LOGITS], int group) const {
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
      mine[i] = logits.row()[min(id_of(group, i), u32(logits.vocabulary) - 1)];
    }
  }
  static INLINE u32 id_of(int group, int i) { return group * GROUP + i * 32 + lane_id(); }
};

INLINE float inverse_temperature_of(const Output& output) {
  return fminf(1 / output.temperature, 1e30f);
}

// The 32-bit finaliser of MurmurHash3.
INLINE u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

INLINE float gumbel_noise(u32 seed, u32 token) {
  u32 bits = scramble(scramble(token) ^ scramble(seed ^ 0x9e3779b9));
  return -__logf(-logf(__uint_as_float(0x3f800000 | bits >> 9) - (1 - 0x1p-24f)));
}
