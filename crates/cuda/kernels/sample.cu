// Samples one token per row, as `Sampling` defines it, by the Gumbel-max trick and without sorting.
//
// A block takes one row, and a thread the summary of one group of logits (sample_summary.cu). Only
// the groups that can affect the result are read again.
//
// A token's score is (logit - max logit) / temperature, and its depth is minus that score in 22-bit
// fixed point. Top-k and top-p are radix selections: each finds the greatest depth to keep from two
// histograms, of the high and then the low 11 bits. The histograms hold integers, so the result
// does not depend on the order of the atomics.
//
// The usual top-k leaves so few candidates that a shortlist in shared memory is quicker than that.
#include "sampling.cuh"

constexpr int BINS = 2 * THREADS;
constexpr int DEPTHS = BINS * BINS;
static_assert(GROUPS == THREADS, "a thread for each group");

// Adding 2^23 rounds to an integer four times as fast as a conversion does.
INLINE u32 depth_of(float score) {
  return __float_as_uint(fmaf(score, -DEPTHS / NOISE_RANGE, 0x1p23f)) - __float_as_uint(0x1p23f);
}

// The bin in which a histogram's prefix sum reaches its target, and how much that bin must supply.
struct Cut {
  u32 bin, missing;
};

__shared__ u32 bins[BINS];
__shared__ Cut found;

// `fill()` builds a histogram, and `target(total)` gives the prefix sum to reach. Returns the last
// bin if that is never reached.
template <class Fill, class Target>
INLINE Cut find_cut(Fill fill, Target target) {
  bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
  __syncthreads();
  fill();
  if (threadIdx.x == 0) found = {BINS - 1, 0xffffffff};
  __syncthreads();
  u32 first = bins[2 * threadIdx.x];
  u32 both = first + bins[2 * threadIdx.x + 1];
  auto [before, all] = block_prefix_sum(both);
  u32 wanted = target(all);
  if (before < wanted && wanted <= before + both) {
    bool second = before + first < wanted;
    found = {2 * threadIdx.x + second, wanted - before - (second ? first : 0)};
  }
  __syncthreads();
  return found;
}

// The candidates of a small top-k. Their order depends on timing, so masses are added as integers.
struct Shortlist {
  static constexpr u32 ROOM = 256;
  struct __align__(16) Candidate {
    float score;
    u32 mass, id;
  };
  Candidate candidates[ROOM];
  u32 count, top_k_mass;

  INLINE void add(u32 id, float score) {
    u32 at = atomicAdd(&count, 1);
    if (at < ROOM) candidates[at] = {score, __float2uint_rn(__expf(score) * (0x1p31f / ROOM)), id};
  }

  // A thread compares one candidate with all the others.
  INLINE u32 draw(const Output& output) {
    bool has_one = threadIdx.x < count;
    Candidate own = candidates[threadIdx.x % ROOM];
    u32 rank = 0;
    u32 mass_ahead = 0;
    for (u32 at = 0; has_one && at < count; at++) {
      Candidate other = candidates[at];
      rank += other.score > own.score;
      mass_ahead += other.score > own.score ? other.mass : 0;
    }
    bool in_top_k = has_one && rank < output.top_k;
    u32 warp_mass = __reduce_add_sync(ALL_LANES, in_top_k ? own.mass : 0);
    if (lane_id() == 0 && warp_mass) atomicAdd(&top_k_mass, warp_mass);
    __syncthreads();
    bool in_nucleus = output.top_p == 1 || mass_ahead < fmaxf(1, output.top_p * top_k_mass);
    Best drawn;
    if (in_top_k && in_nucleus && own.score >= logf(output.min_p)) {
      drawn = {own.score + gumbel_noise(output.seed, own.id), own.id};
    }
    return drawn.of_block().id;
  }
};

__shared__ Shortlist shortlist;

// The tokens that pass the filters so far: those no deeper than `deepest`.
struct Survivors {
  const Args& args;
  const Summary& mine;
  float max_logit, inverse_temperature;
  u32 deepest = DEPTHS - 1;

  INLINE float score_of(float logit) const { return (logit - max_logit) * inverse_temperature; }
  INLINE u32 my_depth() const { return depth_of(score_of(mine.best.score)); }

  // Calls `visit(id, score, depth)` for each survivor in the groups whose threads pass `wanted`.
  template <class Visit>
  INLINE void each(bool wanted, Visit visit) const {
    constexpr int BATCH = divide_up(8, LANE_LOGITS);
    for (u32 left = __ballot_sync(ALL_LANES, wanted && my_depth() <= deepest); left;) {
      int groups[BATCH];
      float logits[BATCH][LANE_LOGITS];
      UNROLL for (int b = 0; b < BATCH; b++, left &= left - 1) {
        groups[b] = left ? threadIdx.x / 32 * 32 + __ffs(left) - 1 : -1;
        if (left) args.load(logits[b], groups[b]);
      }
      UNROLL for (int b = 0; b < BATCH; b++) {
        if (groups[b] < 0) break;
        UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
          float score = score_of(logits[b][i]);
          u32 id = Args::id_of(groups[b], i);
          u32 depth = depth_of(score);
          if (depth <= deepest && id < args.logits.vocabulary) visit(id, score, depth);
        }
      }
    }
  }

  INLINE Cut keep_bins(Cut cut) {
    deepest = min(deepest, cut.bin * BINS + BINS - 1);
    return cut;
  }

  // The first radix pass: keeps tokens down to the bin where their weights reach `target(total)`.
  template <class Weight, class Target>
  INLINE Cut cut_coarsely(Weight weight, Target target) {
    auto fill = [&] {
      each(true,
           [&](u32, float score, u32 depth) { atomicAdd(bins + depth / BINS, weight(score)); });
    };
    return keep_bins(find_cut(fill, target));
  }

  // The second radix pass: finds the exact depth within that bin.
  template <class Weight>
  INLINE void cut_finely(Weight weight, Cut coarse) {
    auto fill = [&] {
      each(true, [&](u32, float score, u32 depth) {
        if (depth / BINS == coarse.bin) atomicAdd(bins + depth % BINS, weight(score));
      });
    };
    deepest =
        min(deepest, coarse.bin * BINS + find_cut(fill, [&](u32) { return coarse.missing; }).bin);
  }

  // The k-th largest group maximum is a lower bound on the k-th largest logit, which rules out most
  // groups before any is read.
  INLINE void bound_top_k(u32 k) {
    auto fill = [&] {
      if (my_depth() <= deepest) atomicAdd(bins + my_depth() / BINS, 1);
    };
    keep_bins(find_cut(fill, [&](u32) { return k; }));
  }

  // Returns whether the shortlist had room for them all.
  INLINE bool fill_shortlist() const {
    each(true, [&](u32 id, float score, u32) { shortlist.add(id, score); });
    __syncthreads();
    return shortlist.count <= Shortlist::ROOM;
  }

  INLINE void keep_top_k(u32 k) {
    auto one = [](float) { return 1u; };
    cut_finely(one, cut_coarsely(one, [&](u32) { return k; }));
  }

  // Takes the argmax of score + Gumbel noise over the survivors. A group is read again only if it
  // has no draw in its summary, or if that draw was filtered out but would have won.
  INLINE u32 draw(const Output& output) const {
    float floor = logf(output.min_p);
    float my_score = score_of(mine.drawn_logit);
    float my_sum = my_score + mine.drawn_noise;
    bool has_drawn = mine.drawn != NO_TOKEN;
    bool survived = has_drawn && my_score >= floor && depth_of(my_score) <= deepest;
    Best drawn = survived ? Best{my_sum, mine.drawn} : Best{};
    float leading = block_reduce(drawn.score, Max());
    each(!survived && (!has_drawn || my_sum >= leading), [&](u32 id, float score, u32) {
      if (score >= floor) drawn.offer(id, score + gumbel_noise(output.seed, id));
    });
    return drawn.of_block().id;
  }
};

INLINE u32 sample_row(const Args& args, const Output& output) {
  Summary mine = threadIdx.x < args.groups() ? args.summaries[blockIdx.x * GROUPS + threadIdx.x]
                                             : Summary{{}, 0, NO_TOKEN};
  if (__syncthreads_or(isnan(mine.best.score))) return NO_TOKEN;
  Best best = mine.best.of_block();
  if (output.temperature == 0) return best.id;

  Survivors survivors{args, mine, best.score, inverse_temperature_of(output)};
  if (args.has_top_k(output)) {
    survivors.bound_top_k(output.top_k);
    bool is_short = output.top_k <= Shortlist::ROOM && survivors.fill_shortlist();
    if (is_short) return shortlist.draw(output);
    survivors.keep_top_k(output.top_k);
  }
  bool nucleus = output.top_p < 1;
  float unit =
      nucleus
          ? 0x1p31f / block_reduce(mine.mass * __expf(survivors.score_of(mine.best.score)), Sum())
          : 0;
  auto weight = [&](float score) { return __float2uint_rn(__expf(score) * unit); };
  Cut coarse = {BINS};
  if (nucleus) {
    coarse = survivors.cut_coarsely(
        weight, [&](u32 all) { return max(1u, u32(double(output.top_p) * all)); });
  }
  // The second pass of top-p matters only if the drawn token lies in the boundary bin.
  for (;; coarse.bin = BINS) {
    u32 token = survivors.draw(output);
    if (depth_of(survivors.score_of(args.logits.row()[token])) / BINS < coarse.bin) return token;
    survivors.cut_finely(weight, coarse);
  }
}

KERNEL(THREADS, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  Output output = args.logits.output();
  if (threadIdx.x == 0) shortlist.count = shortlist.top_k_mass = 0;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  u32 token = sample_row(args, output);
  if (threadIdx.x == 0) args.results[blockIdx.x] = token;
}
