// Sums up each group of logits, on the whole card, so that sample.cu need read few of them. A warp
// takes one group of the row blockIdx.x.
#include "sampling.cuh"

KERNEL(THREADS, 1) {
  int group = blockIdx.y * WARPS + warp_id();
  bool wanted = blockIdx.x < args.launch.rows() && group < args.groups();
  Output output = args.logits.output();
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  float logits[EACH], spoiled = 0, mass = 0, coldness = coldness_of(output);
  args.load(logits, group);
  auto each = [&](auto visit) {
    UNROLL for (int i = 0; i < EACH; i++)
      if (Args::id_of(group, i) < args.logits.vocabulary) visit(Args::id_of(group, i), logits[i]);
  };
  Best best, drawn;
  each([&](u32 id, float logit) { best.offer(id, logit), spoiled = fmaf(logit, 0, spoiled); });
  best = best.of_warp();
  each([&](u32, float logit) { mass += __expf((logit - best.score) * coldness); });
  Summary summary = {best, across_lanes(mass, Sum()), NO_TOKEN};
  if (__any_sync(ALL_LANES, spoiled != 0)) {
    summary.best.score = __int_as_float(0x7fffffff);
  } else if (output.temperature > 0 && !args.has_top_k(output)) {
    each([&](u32 id, float logit) { drawn.offer(id, (logit - best.score) * coldness + noise(output.seed, id)); });
    summary.drawn = drawn.of_warp().id;
    summary.drawn_logit = args.logits.row()[summary.drawn], summary.drawn_noise = noise(output.seed, summary.drawn);
  }
  if (lane_id() == 0) args.summaries[blockIdx.x * GROUPS + group] = summary;
}
