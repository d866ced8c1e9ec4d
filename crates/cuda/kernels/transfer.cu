// Copies words between pinned host memory and the device, in a grid-stride loop. As a kernel, the
// copy avoids the latency of switching to the copy engine within the step's CUDA graph.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const u32* from;  // If null, it writes zeros.
  u32* to;
  u64 width;  // Words in each of the launch's rows.
};

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  // No `release_next`: the next kernel reads the encoded batch before its `await_inputs`.
  u64 words = args.launch.rows() * args.width;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    args.to[i] = args.from ? args.from[i] : 0;
  }
}
