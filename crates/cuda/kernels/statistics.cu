// Merges the moments of a group's channels to its mean and variance. A block takes one group.
#include "image.cuh"

struct Args {
  Launch launch;
  const Moments* moments;
  float2* statistics;
  u64 parts;  // In one group.
};

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  const Moments* moments = args.moments + blockIdx.x * args.parts;
  double pivot = moments[0].mean, count = 0, sum = 0, squares = 0;
  _Pragma("unroll 8") for (u64 i = threadIdx.x; i < args.parts; i += blockDim.x) {
    Moments part = moments[i];
    double distance = part.mean - pivot;
    count += part.count, sum += part.count * distance, squares += part.squares + part.count * distance * distance;
  }
  count = across_block(count, Sum());
  double shift = across_block(sum, Sum()) / count, variance = across_block(squares, Sum()) / count - shift * shift;
  // Not `fmax`, which would hide a NaN.
  if (threadIdx.x == 0) args.statistics[blockIdx.x] = {float(pivot + shift), float(variance < 0 ? 0 : variance)};
}
