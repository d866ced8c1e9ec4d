// output[i] = input[outputs[i].row]: gathers the rows that the step needs logits for.
//
// Grid: (output, columns). A thread copies one element at a time.
#include "batch.cuh"

struct Args {
  LaunchHeader launch;
  const Output* outputs;
  const float* input;
  u64 columns;
  float* output;
};

KERNEL(1024, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  const float* from = args.input + args.outputs[blockIdx.x].row * args.columns;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  for (u64 i = blockIdx.y * 1024 + threadIdx.x; i < args.columns; i += gridDim.y * 1024) {
    args.output[blockIdx.x * args.columns + i] = from[i];
  }
}
