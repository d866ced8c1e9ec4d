// output[row] = base + scale * Σ share * result[place of pick], in the order of the picks.
#include "common.cuh"

struct Args {
  Launch launch;
  const float *results, *shares, *base;
  const int* places;  // Null if results are in the order of the picks.
  float* output;
  float branch_scale;
  int columns;
};

KERNEL(256, 1) {
  u64 row = blockIdx.x;
  bool wanted = row < args.launch.rows();
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  const float* results[TOP_K];
  float shares[TOP_K];
  UNROLL for (int i = 0; i < TOP_K; i++) {
    results[i] = args.results + (args.places ? args.places[row * TOP_K + i] : row * TOP_K + i) * args.columns;
    shares[i] = args.shares[row * TOP_K + i];
  }
  for (int column = blockIdx.y * 256 + threadIdx.x; column < args.columns; column += gridDim.y * 256) {
    float mix = 0, base = args.base ? args.base[row * args.columns + column] : 0;
    UNROLL for (int i = 0; i < TOP_K; i++) mix += shares[i] * results[i][column];
    args.output[row * args.columns + column] = base + args.branch_scale * mix;
  }
}
