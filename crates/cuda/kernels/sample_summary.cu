// The first pass of sampling: finds each group's argmax, softmax mass and Gumbel-max draw. It runs
// on all SMs, so that sample.cu, with one block per row, has few logits left to read.
//
// Grid: (row, groups). A warp takes one group.
#include "sampling.cuh"

KERNEL(THREADS, 1) {
  int group = blockIdx.y * WARPS + warp_id();
  bool wanted = blockIdx.x < args.launch.rows() && group < args.groups();
  Output output = args.logits.output();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  float logits[LANE_LOGITS];
  float non_finite = 0;
  float mass = 0;
  float inverse_temperature = inverse_temperature_of(output);
  args.load(logits, group);
  auto each = [&](auto visit) {
    UNROLL for (int i = 0; i < LANE_LOGITS; i++) {
      if (Args::id_of(group, i) < args.logits.vocabulary) visit(Args::id_of(group, i), logits[i]);
    }
  };
  Best best, drawn;
  each(
      [&](u32 id, float logit) { best.offer(id, logit), non_finite = fmaf(logit, 0, non_finite); });
  best = best.of_warp();
  each([&](u32, float logit) { mass += __expf((logit - best.score) * inverse_temperature); });
  Summary summary = {best, warp_reduce(mass, Sum()), NO_TOKEN};
  if (__any_sync(ALL_LANES, non_finite != 0)) {
    summary.best.score = __int_as_float(0x7fffffff);
  } else if (output.temperature > 0 && !args.has_top_k(output)) {
    each([&](u32 id, float logit) {
      drawn.offer(id, (logit - best.score) * inverse_temperature + gumbel_noise(output.seed, id));
    });
    summary.drawn = drawn.of_warp().id;
    summary.drawn_logit = args.logits.row()[summary.drawn];
    summary.drawn_noise = gumbel_noise(output.seed, summary.drawn);
  }
  if (lane_id() == 0) args.summaries[blockIdx.x * GROUPS + group] = summary;
}
