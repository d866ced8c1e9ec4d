// output[token] = residual + scale * Σ routing weight * results[assignment], summed over the
// token's TOP_K assignments in order.
//
// Grid: (token, columns). A thread takes one column at a time.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const float *results, *routing_weights, *residual;
  const int* sorted_rows;  // Each assignment's row in `results`, or null if they are not sorted.
  float* output;
  float branch_scale;
  int columns;
};

KERNEL(256, 1) {
  u64 row = blockIdx.x;
  bool wanted = row < args.launch.rows();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  const float* results[TOP_K];
  float routing_weights[TOP_K];
  UNROLL for (int i = 0; i < TOP_K; i++) {
    results[i] =
        args.results +
        (args.sorted_rows ? args.sorted_rows[row * TOP_K + i] : row * TOP_K + i) * args.columns;
    routing_weights[i] = args.routing_weights[row * TOP_K + i];
  }
  for (int column = blockIdx.y * 256 + threadIdx.x; column < args.columns;
       column += gridDim.y * 256) {
    float combined = 0;
    float residual = args.residual ? args.residual[row * args.columns + column] : 0;
    UNROLL for (int i = 0; i < TOP_K; i++) {
      combined += routing_weights[i] * results[i][column];
    }
    args.output[row * args.columns + column] = residual + args.branch_scale * combined;
  }
}
