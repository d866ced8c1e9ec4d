// result = log_softmax(logits)[target]. A block takes a row.
#include "logits.cuh"

KERNEL(THREADS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  if (blockIdx.x >= args.launch.rows()) return;
  float highest = -INFINITE, total = 0;
  for_each_logit(args, [&](int, float logit) { highest = fmaxf(highest, logit); });
  highest = across_block(highest, Max());
  for_each_logit(args, [&](int, float logit) { total += __expf(logit - highest); });
  total = across_block(total, Sum());
  float target = args.logits[blockIdx.x * args.vocabulary + args.outputs[blockIdx.x].target];
  if (threadIdx.x == 0) args.results[blockIdx.x] = __float_as_uint(target - highest - logf(total));
}
