// Writes a row for each assignment of a token to an expert: its input row, in that expert's order
// of columns. The rows are sorted by expert if `row_map` is.
//
// Grid: (assignments, columns). A thread takes one element.
#include "common.cuh"
#include "lora.cuh"

struct Args {
  LaunchHeader launch;
  RowMap row_map;
  const float *input, *orders;
  float* output;
  u64 width;
};

KERNEL(32 * WARPS, 1) {
  const RowMap& map = args.row_map;
  int assignment = blockIdx.x;
  u32 column = blockIdx.y * 32 * WARPS + threadIdx.x;
  bool wanted = assignment < args.launch.rows() * map.top_k && column < args.width;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  // The conversion saturates.
  u32 source = __float2uint_rz(args.orders[map.experts[assignment] * args.width + column]);
  args.output[map.sorted_row(assignment) * args.width + column] =
      args.input[map.input_row(assignment) * args.width + min(source, u32(args.width - 1))];
}
