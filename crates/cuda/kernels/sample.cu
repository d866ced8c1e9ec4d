// Picks one token a row, as `Sampling` defines it, without sorting. A block takes a row, and a thread
// the summary of one group. Only groups that can matter are read.
//
// A token's depth is how far its score lies under the best, in 22-bit fixed point. Top-k and top-p
// each find the deepest depth to keep from two histograms, of the high and then the low 11 bits.
// Their sums are of integers, so the order does not matter.
#include "sampling.cuh"

constexpr int BINS = 2 * THREADS, DEPTHS = BINS * BINS;
static_assert(GROUPS == THREADS, "a thread for each group");

// Adding 2^23 rounds to an integer four times as fast as a conversion does.
INLINE u32 depth_of(float score) { return __float_as_uint(fmaf(score, -DEPTHS / REACH, 0x1p23f)) - __float_as_uint(0x1p23f); }

// Where a running total reaches its target: the bin, and what that must supply.
struct Cut {
  u32 bin, missing;
};

__shared__ u32 bins[BINS];
__shared__ Cut found;

// `fill()` makes a histogram, and `target(its sum)` is to be reached. The last bin if it never is.
template <class Fill, class Target> INLINE Cut find_cut(Fill fill, Target target) {
  bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
  __syncthreads();
  fill();
  if (threadIdx.x == 0) found = {BINS - 1, 0xffffffff};
  __syncthreads();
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
  const Args& args;
  const Summary& mine;
  float highest, coldness;
  u32 deepest = DEPTHS - 1;

  INLINE float score_of(float logit) const { return (logit - highest) * coldness; }
  INLINE u32 my_depth() const { return depth_of(score_of(mine.best.score)); }

  // Calls `visit(id, score, depth)` for each survivor in the groups of the threads that want it.
  template <class Visit> INLINE void each(bool wanted, Visit visit) const {
    constexpr int BATCH = divide_up(8, EACH);
    for (u32 left = __ballot_sync(ALL_LANES, wanted && my_depth() <= deepest); left;) {
      int groups[BATCH];
      float logits[BATCH][EACH];
      UNROLL for (int b = 0; b < BATCH; b++, left &= left - 1) {
        groups[b] = left ? threadIdx.x / 32 * 32 + __ffs(left) - 1 : -1;
        if (left) args.load(logits[b], groups[b]);
      }
      UNROLL for (int b = 0; b < BATCH; b++) {
        if (groups[b] < 0) break;
        UNROLL for (int i = 0; i < EACH; i++) {
          float score = score_of(logits[b][i]);
          u32 id = Args::id_of(groups[b], i), depth = depth_of(score);
          if (depth <= deepest && id < args.logits.vocabulary) visit(id, score, depth);
        }
      }
    }
  }

  INLINE Cut keep_bins(Cut cut) {
    deepest = min(deepest, cut.bin * BINS + BINS - 1);
    return cut;
  }

  // Keeps the likeliest, down to the bin in which their weights add up to `target(all weights)`.
  template <class Weight, class Target> INLINE Cut cut_coarsely(Weight weight, Target target) {
    auto fill = [&] { each(true, [&](u32, float score, u32 depth) { atomicAdd(bins + depth / BINS, weight(score)); }); };
    return keep_bins(find_cut(fill, target));
  }

  // Then down to the very depth.
  template <class Weight> INLINE void cut_finely(Weight weight, Cut coarse) {
    auto fill = [&] {
      each(true, [&](u32, float score, u32 depth) {
        if (depth / BINS == coarse.bin) atomicAdd(bins + depth % BINS, weight(score));
      });
    };
    deepest = min(deepest, coarse.bin * BINS + find_cut(fill, [&](u32) { return coarse.missing; }).bin);
  }

  // The k-th of the groups' bests is no likelier than the k-th of all, which rules out most groups.
  INLINE void keep_top(u32 k) {
    auto one = [](float) { return 1u; };
    auto target = [&](u32) { return k; };
    keep_bins(find_cut([&] { if (my_depth() <= deepest) atomicAdd(bins + my_depth() / BINS, 1); }, target));
    cut_finely(one, cut_coarsely(one, target));
  }

  // A group is read only if its own draw has not survived, and would have led.
  INLINE u32 draw(const Output& output) const {
    float floor = logf(output.min_p), my_score = score_of(mine.drawn_logit), my_sum = my_score + mine.drawn_noise;
    bool has_drawn = mine.drawn != NO_TOKEN, survived = has_drawn && my_score >= floor && depth_of(my_score) <= deepest;
    Best drawn = survived ? Best{my_sum, mine.drawn} : Best{};
    float leading = across_block(drawn.score, Max());
    each(!survived && (!has_drawn || my_sum >= leading), [&](u32 id, float score, u32) {
      if (score >= floor) drawn.offer(id, score + noise(output.seed, id));
    });
    return drawn.of_block().id;
  }
};

INLINE u32 pick(const Args& args, const Output& output) {
  Summary mine = threadIdx.x < args.groups() ? args.summaries[blockIdx.x * GROUPS + threadIdx.x] : Summary{{}, 0, NO_TOKEN};
  if (__syncthreads_or(isnan(mine.best.score))) return NO_TOKEN;
  Best best = mine.best.of_block();
  if (output.temperature == 0) return best.id;

  Survivors survivors{args, mine, best.score, coldness_of(output)};
  if (args.has_top_k(output)) survivors.keep_top(output.top_k);
  bool nucleus = output.top_p < 1;
  float unit = nucleus ? 0x1p31f / across_block(mine.mass * __expf(survivors.score_of(mine.best.score)), Sum()) : 0;
  auto weight = [&](float score) { return __float2uint_rn(__expf(score) * unit); };
  Cut coarse = {BINS};
  if (nucleus) coarse = survivors.cut_coarsely(weight, [&](u32 all) { return max(1u, u32(double(output.top_p) * all)); });
  // The fine cut can only change a draw from its own bin.
  for (;; coarse.bin = BINS) {
    u32 token = survivors.draw(output);
    if (depth_of(survivors.score_of(args.logits.row()[token])) / BINS < coarse.bin) return token;
    survivors.cut_finely(weight, coarse);
  }
}

KERNEL(THREADS, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  Output output = args.logits.output();
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  u32 token = pick(args, output);
  if (threadIdx.x == 0) args.results[blockIdx.x] = token;
}
