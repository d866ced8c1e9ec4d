// Picks one token a row, as `Sampling` defines it, without sorting. A block takes a row.
//
// A token's depth is how far its score lies under the best, in 22-bit fixed point. Top-k and top-p
// each find the deepest depth to keep from two histograms, of the high and then the low 11 bits.
// The bins are integers, so the order of the atomic adds does not matter.
#include "logits.cuh"

constexpr int BINS = 2 * THREADS, DEPTHS = BINS * BINS;

INLINE u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

INLINE float noise(u32 seed, u32 token) {
  u32 bits = scramble(scramble(token) ^ scramble(seed ^ 0x9e3779b9));
  return -__logf(-logf(((bits >> 9) + 0.5f) * 0x1p-23f));
}

// The highest score, and the lowest id that has it.
struct Best {
  float score = -INFINITE;
  u32 id = 0;

  INLINE void offer(u32 token, float value) {
    if (value > score) score = value, id = token;
  }
  INLINE Best of_block() const {
    return {across_block(score, Max()), ~u32(across_block(u64(sortable(score)) << 32 | ~id, Max()))};
  }
};

// The first bin at which the running total reaches `target`, which is left holding what that bin
// must supply. The last bin if the total never does.
INLINE u32 find_bin(const u32* bins, u32& target) {
  __shared__ u32 warp_totals[WARPS], found[2];
  __syncthreads();
  u32 first = bins[2 * threadIdx.x], both = first + bins[2 * threadIdx.x + 1], through = both;
  UNROLL for (int reach = 1; reach < 32; reach *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, through, reach);
    if (lane_id() >= reach) through += earlier;
  }
  if (lane_id() == 31) warp_totals[threadIdx.x / 32] = through;
  if (threadIdx.x == 0) found[0] = BINS - 1, found[1] = 0xffffffff;
  __syncthreads();
  through += __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? warp_totals[lane_id()] : 0);
  u32 before = through - both;
  if (before < target && target <= through) {
    bool second = before + first < target;
    found[0] = 2 * threadIdx.x + second, found[1] = target - before - (second ? first : 0);
  }
  __syncthreads();
  target = found[1];
  return found[0];
}

struct Survivors {
  const Args& args;
  float highest, coldness;
  u32 deepest = DEPTHS - 1;

  template <class Visit> INLINE void each(Visit visit) const {
    for_each_logit(args, [&](int id, float logit) {
      float score = (logit - highest) * coldness;
      u32 depth = __float2uint_rz(score * (-DEPTHS / REACH));
      if (depth <= deepest) visit(id, score, depth);
    });
  }

  // Keeps the likeliest, down to where their weights add up to `target`.
  template <class Weight> INLINE void cut(u32 target, Weight weight) {
    __shared__ u32 bins[BINS];
    u32 found = 0;
    _Pragma("unroll 1") for (int level = 0; level < 2; level++) {
      bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
      __syncthreads();
      each([&](int, float score, u32 depth) {
        if (level == 0 || depth / BINS == found) atomicAdd(bins + (level ? depth % BINS : depth / BINS), weight(score));
      });
      found = found * BINS + find_bin(bins, target);
    }
    deepest = min(deepest, found);
  }
};

INLINE u32 pick(const Args& args, const Output& output) {
  Best best;
  float spoiled = 0;  // NaN once any logit is not finite.
  for_each_logit(args, [&](int id, float logit) { best.offer(id, logit), spoiled = fmaf(logit, 0, spoiled); });
  if (__syncthreads_or(spoiled != 0)) return NO_TOKEN;
  best = best.of_block();
  if (output.temperature == 0) return best.id;

  Survivors survivors{args, best.score, fminf(1 / output.temperature, 1e30f)};
  if (output.top_k && output.top_k < args.vocabulary) survivors.cut(output.top_k, [](float) { return 1u; });
  if (output.top_p < 1) {
    float total = 0;
    survivors.each([&](int, float score, u32) { total += __expf(score); });
    float unit = 0x1p31f / across_block(total, Sum());
    survivors.cut(max(1u, u32(output.top_p * 0x1p31f)), [&](float score) { return __float2uint_rn(__expf(score) * unit); });
  }
  float floor = logf(output.min_p);
  Best drawn;
  survivors.each([&](int id, float score, u32) {
    if (score >= floor) drawn.offer(id, score + noise(output.seed, id));
  });
  return drawn.of_block().id;
}

KERNEL(THREADS, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  Output output = args.outputs[blockIdx.x];
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  u32 token = pick(args, output);
  if (threadIdx.x == 0) args.results[blockIdx.x] = token;
}
