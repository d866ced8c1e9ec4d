// Projections in f32 throughout, with their biases. A warp takes one strip and TOKENS rows.
// For experts TOKENS is 1, and a row is one pick.
#include "linear.cuh"

struct Args {
  Launch launch;
  Input input;
  Projection projection;
  Jobs jobs;
};

template <class Format> INLINE void project(const Args& args) {
  const Input& input = args.input;
  const Matrix& matrix = args.projection.matrix;
  int lane = lane_id(), index = blockIdx.x * WARPS + warp_id(), count = args.launch.rows() * args.jobs.picks;
  if (index >= matrix.strips()) return;
  for (int first = blockIdx.y * TOKENS; first < count; first += gridDim.y * TOKENS) {
    Strip strip = matrix.strip(index, args.jobs.experts ? args.jobs.experts[first] : 0);
    const float* rows[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) rows[t] = input.row(args.jobs.input_row(min(first + t, count - 1)));
    float sums[TOKENS][2] = {}, squares[TOKENS] = {};
    for (int tile = 0; tile * TILE_COLUMNS < input.columns; tile++) {
      Format weights = strip.tile<Format>(tile, lane);
      UNROLL for (int i = 0; i < 16; i++) {
        int column = tile * TILE_COLUMNS + i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (column >= input.columns) continue;
        float gain = input.gain ? input.gain[column] : 1;
        float low = gain * weights.exact(i / 2, 0, i % 2), high = gain * weights.exact(i / 2, 1, i % 2);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          float x = rows[t][column];
          sums[t][0] += low * x, sums[t][1] += high * x, squares[t] += x * x;
        }
      }
    }
    float2 factors = strip.factors();
    UNROLL for (int i = 0; i < 2 * TOKENS; i++) {
      int t = i / 2, row = index * STRIP_ROWS + lane / 4 * 2 + i % 2;
      float y = across_lanes<4>(sums[t][i % 2], Sum()) * (i % 2 ? factors.y : factors.x);
      y = y * input.norm_factor(across_lanes<4>(squares[t], Sum())) + args.projection.bias_of(row);
      if (lane % 4 == 0 && first + t < count && row < matrix.rows) args.projection.output[u64(first + t) * matrix.rows + row] = y;
    }
  }
}

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  project<FORMAT>(args);
}
