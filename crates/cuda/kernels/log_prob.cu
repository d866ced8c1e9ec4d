// results[row] = log_softmax(logits[row])[target]. A block takes one row.
#include "logits.cuh"

struct Args {
  LaunchHeader launch;
  Logits logits;
  float* results;
};

KERNEL(THREADS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (blockIdx.x >= args.launch.rows()) return;
  float log_prob = args.logits.log_prob(args.logits.output().target);
  if (threadIdx.x == 0) args.results[blockIdx.x] = log_prob;
}
