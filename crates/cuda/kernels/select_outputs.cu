// Copies the rows that the step wants results for. blockIdx.x is the output.
#include "batch.cuh"

struct Args {
  Launch launch;
  const Output* outputs;
  const float* input;
  u64 columns;
  float* output;
};

KERNEL(1024, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  const float* from = args.input + args.outputs[blockIdx.x].row * args.columns;
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  for (u64 i = blockIdx.y * 1024 + threadIdx.x; i < args.columns; i += gridDim.y * 1024) args.output[blockIdx.x * args.columns + i] = from[i];
}
