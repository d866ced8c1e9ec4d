// The second pass of group norm: merges the partial moments of a group's channels into its mean and
// variance, in f64. A block takes one group of one image.
#include "image.cuh"

struct Args {
  LaunchHeader launch;
  const Moments* moments;
  float2* statistics;
  u64 parts;  // In one group.
};

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  const Moments* moments = args.moments + blockIdx.x * args.parts;
  double pivot = moments[0].mean;
  double count = 0;
  double sum = 0;
  double squares = 0;
  UNROLL_BY(8) for (u64 i = threadIdx.x; i < args.parts; i += blockDim.x) {
    Moments part = moments[i];
    double distance = part.mean - pivot;
    count += part.count;
    sum += part.count * distance;
    squares += part.squares + part.count * distance * distance;
  }
  count = block_reduce(count, Sum());
  double shift = block_reduce(sum, Sum()) / count;
  double variance = block_reduce(squares, Sum()) / count - shift * shift;
  // Not `fmax`, which would hide a NaN.
  if (threadIdx.x == 0) {
    args.statistics[blockIdx.x] = {float(pivot + shift), float(variance < 0 ? 0 : variance)};
  }
}
