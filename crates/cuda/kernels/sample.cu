// Picks one token a row, as `Sampling` defines it, without sorting. A block takes a row.
//
// A token's depth is how far its score lies under the best, in 22-bit fixed point. Top-k and top-p
// each find the deepest depth to keep from two histograms, of the high and then the low 11 bits.
// All sums are of integers, so their order does not matter.
#include "logits.cuh"

struct Args {
  Launch launch;
  Logits logits;
  u32* results;
};

constexpr int BINS = 2 * THREADS, DEPTHS = BINS * BINS;
constexpr u32 MANY = 0xffffffff;

INLINE u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

INLINE float uniform(u32 seed, u32 token) {
  u32 bits = scramble(scramble(token) ^ scramble(seed ^ 0x9e3779b9));
  return __uint_as_float(0x3f800000 | bits >> 9) - (1 - 0x1p-24f);
}

INLINE float noise(float uniform) { return -__logf(-logf(uniform)); }

// The highest score, and the lowest id that has it.
struct Best {
  float score = -INFINITE;
  u32 id = 0;

  INLINE void offer(u32 token, float value) {
    if (value > score || (value == score && token < id)) score = value, id = token;
  }
  INLINE Best of_block() const {
    return {across_block(score, Max()), ranked_id(across_block(ranking(score, id), Max()))};
  }
};

// The first bin at which the running total reaches `target(sum of all bins)`, and what that bin must
// supply. The last bin if the total never does.
template <class Target> INLINE uint2 find_bin(const u32* bins, Target target) {
  __shared__ uint2 found;
  __syncthreads();
  if (threadIdx.x == 0) found = {BINS - 1, MANY};
  u32 first = bins[2 * threadIdx.x], both = first + bins[2 * threadIdx.x + 1];
  auto [before, all] = running_total(both);
  u32 wanted = target(all);
  if (before < wanted && wanted <= before + both) {
    bool second = before + first < wanted;
    found = {2 * threadIdx.x + second, wanted - before - (second ? first : 0)};
  }
  __syncthreads();
  return found;
}

struct Survivors {
  const Logits& logits;
  float highest, coldness;
  float my_best;  // The highest score in this thread's share of the row.
  u32 deepest = DEPTHS - 1;
  u32 count = MANY;  // Once they are no more than the threads, each thread holds one.
  int my_id;
  float my_score;

  // Adding 2^23 rounds to an integer four times as fast as a conversion does.
  static INLINE u32 depth_of(float score) { return __float_as_uint(fmaf(score, -DEPTHS / REACH, 0x1p23f)) - __float_as_uint(0x1p23f); }

  template <class Visit> INLINE void each(Visit visit) const {
    auto consider = [&](int id, float score) {
      if (depth_of(score) <= deepest) visit(id, score, depth_of(score));
    };
    if (count <= THREADS) {
      if (threadIdx.x < count) consider(my_id, my_score);
    } else if (depth_of(my_best) <= deepest) {
      logits.each([&](int id, float logit) { consider(id, (logit - highest) * coldness); });
    }
  }

  // Deals them out, in any order, if they are few enough. That saves all later passes over the row.
  INLINE void deal() {
    __shared__ u32 dealt, ids[THREADS];
    __shared__ float scores[THREADS];
    count = MANY;
    if (threadIdx.x == 0) dealt = 0;
    __syncthreads();
    each([&](int id, float score, u32) {
      u32 place = atomicAdd(&dealt, 1);
      if (place < THREADS) ids[place] = id, scores[place] = score;
    });
    __syncthreads();
    count = dealt, my_id = ids[threadIdx.x], my_score = scores[threadIdx.x];
  }

  // Keeps the likeliest, down to where their weights add up to `target(all weights)`.
  template <class Target, class Weight> INLINE void cut(Target target, Weight weight) {
    __shared__ u32 bins[BINS];
    u32 found = 0, missing = 0;
    _Pragma("unroll 1") for (int level = 0; level < 2; level++) {
      bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
      __syncthreads();
      each([&](int, float score, u32 depth) {
        if (level == 0 || depth / BINS == found) atomicAdd(bins + (level ? depth % BINS : depth / BINS), weight(score));
      });
      uint2 bin = find_bin(bins, [&](u32 all) { return level ? missing : target(all); });
      found = found * BINS + bin.x, missing = bin.y;
      deepest = min(deepest, level ? found : found * BINS + BINS - 1);
    }
  }

  // The k-th of the threads' own bests is no likelier than the k-th of all. So a first cut among
  // those leaves few threads with anything to look for, and few tokens for the true cut.
  INLINE void keep_top(u32 k) {
    _Pragma("unroll 1") for (int rough = k < THREADS; rough >= 0; rough--) {
      if (rough) count = THREADS, my_score = my_best;
      cut([&](u32) { return k; }, [](float) { return 1u; });
      if (rough) deal();
    }
  }
};

INLINE u32 pick(const Logits& logits, const Output& output) {
  Best best;
  float coldness = fminf(1 / output.temperature, 1e30f);
  float mass = 0;     // Of this thread's share, where its best has 1.
  float spoiled = 0;  // NaN once any logit is not finite.
  logits.each([&](int id, float logit) {
    float ratio = __expf(-fabsf(logit - best.score) * coldness);
    if (logit > best.score) best = {logit, u32(id)}, mass = mass * ratio + 1;
    else mass += ratio;
    spoiled = fmaf(logit, 0, spoiled);
  });
  if (__syncthreads_or(spoiled != 0)) return NO_TOKEN;
  Best overall = best.of_block();
  if (output.temperature == 0) return overall.id;

  Survivors survivors{logits, overall.score, coldness, (best.score - overall.score) * coldness};
  if (output.top_k && output.top_k < logits.vocabulary) survivors.keep_top(output.top_k);
  if (output.top_p < 1) {
    float unit = 0x1p31f / across_block(mass * __expf(survivors.my_best), Sum());
    survivors.cut([&](u32 all) { return max(1u, u32(double(output.top_p) * all)); }, [&](float score) { return __float2uint_rn(__expf(score) * unit); });
  }
  // The best always survives. The noise is less than -log(1 - uniform), which rules out most others.
  Best drawn = {noise(uniform(output.seed, overall.id)), overall.id};
  float floor = logf(output.min_p);
  survivors.each([&](int id, float score, u32) {
    float draw = uniform(output.seed, id);
    if (score >= floor && score - __logf(1 - draw) + 1e-3f >= drawn.score) drawn.offer(id, score + noise(draw));
  });
  return drawn.of_block().id;
}

KERNEL(THREADS, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  Output output = args.logits.output();
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  u32 token = pick(args.logits, output);
  if (threadIdx.x == 0) args.results[blockIdx.x] = token;
}
