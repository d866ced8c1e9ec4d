// output = norm(x) Wᵀ + bias in f32, for one projection.
//
// Grid: (strips, GEMM rows). A warp takes one strip of W and TOKENS rows. For experts TOKENS is 1,
// since each row has its own expert. With BY_HEAD, a GEMM row is a head, which has its own matrix.
#include "gemm.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  Projection projection;
  RowMap row_map;
};

template <class Format>
INLINE void project(const Args& args) {
  const Input& input = args.input;
  const Matrix& matrix = args.projection.matrix;
  int lane = lane_id();
  int index = blockIdx.x * WARPS + warp_id();
  int count = args.launch.rows() * args.row_map.top_k;
  if (index >= matrix.strips()) return;
  for (int first = blockIdx.y * TOKENS; first < count; first += gridDim.y * TOKENS) {
    int expert = BY_HEAD                ? first % args.row_map.top_k
                 : args.row_map.experts ? args.row_map.experts[first]
                                        : 0;
    Strip strip = matrix.strip(index, expert);
    const float* rows[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) {
      rows[t] = input.row(args.row_map.input_row(min(first + t, count - 1)));
    }
    float accumulators[TOKENS][2] = {};
    float squares[TOKENS] = {};
    for (int tile = 0; tile * TILE_COLUMNS < input.columns; tile++) {
      Format weights = strip.tile<Format>(tile, lane);
      UNROLL for (int i = 0; i < 16; i++) {
        int column = tile * TILE_COLUMNS + i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (column >= input.columns) continue;
        float norm_weight = input.norm_weight ? input.norm_weight[column] : 1;
        float low = norm_weight * weights.exact(i / 2, 0, i % 2);
        float high = norm_weight * weights.exact(i / 2, 1, i % 2);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          float x = rows[t][column];
          accumulators[t][0] += low * x;
          accumulators[t][1] += high * x;
          squares[t] += x * x;
        }
      }
    }
    float2 factors = strip.factors();
    UNROLL for (int i = 0; i < 2 * TOKENS; i++) {
      int t = i / 2;
      int row = index * STRIP_ROWS + lane / 4 * 2 + i % 2;
      float y = warp_reduce<4>(accumulators[t][i % 2], Sum()) * (i % 2 ? factors.y : factors.x);
      y = y * input.norm_factor(warp_reduce<4>(squares[t], Sum())) +
          args.projection.bias_of(row, expert);
      if (lane % 4 == 0 && first + t < count && row < matrix.rows) {
        args.projection.output[u64(first + t) * matrix.rows + row] = y;
      }
    }
  }
}

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  project<FORMAT>(args);
}
