// Copies words between pinned host memory and the device. As kernels, these copies are part of the
// step's graph, and cost no hand-over to the copy engine.
#include "common.cuh"

struct Args {
  Launch launch;
  const u32* from;
  u32* to;
  u64 width;  // Words in each of the launch's rows.
};

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  // It does not release the next kernel early: that one reads the step's record before its wait.
  u64 words = args.launch.rows() * args.width;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) args.to[i] = args.from[i];
}
