// result = log_softmax(logits)[target]. A block takes a row.
#include "logits.cuh"

struct Args {
  Launch launch;
  Logits logits;
  float* results;
};

KERNEL(THREADS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  if (blockIdx.x >= args.launch.rows()) return;
  float log_prob = args.logits.log_prob(args.logits.output().target);
  if (threadIdx.x == 0) args.results[blockIdx.x] = log_prob;
}
