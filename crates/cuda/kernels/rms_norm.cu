// RMS norm: output = weight * x / sqrt(mean(x²) + epsilon). A block takes one row.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const float *input, *weight;
  float* output;
  float epsilon;
  int columns;
};

KERNEL(256, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (blockIdx.x >= args.launch.rows()) return;
  u64 row = u64(blockIdx.x) * args.columns;
  float squares = 0;
  for (int i = threadIdx.x; i < args.columns; i += 256) {
    squares += args.input[row + i] * args.input[row + i];
  }
  float factor = rsqrtf(block_reduce(squares, Sum()) / args.columns + args.epsilon);
  for (int i = threadIdx.x; i < args.columns; i += 256) {
    args.output[row + i] = args.weight[i] * args.input[row + i] * factor;
  }
}
