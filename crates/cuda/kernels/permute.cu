// Reorders the columns of each row, for a weight whose own are sorted by group.
//
// A thread takes one element.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const float *input, *order;
  float* output;
  u64 width;
};

KERNEL(32 * WARPS, 1) {
  u64 at = u64(blockIdx.x) * 32 * WARPS + threadIdx.x;
  u64 column = at % args.width;
  bool wanted = at < args.width * args.launch.rows();
  // The conversion saturates.
  u32 source = min(__float2uint_rz(args.order[column]), u32(args.width - 1));
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (wanted) args.output[at] = args.input[at - column + source];
}
