// Multiplies each head of a row by its own matrix, of up to K_TILES tiles of columns.
//
// Grid: (WARPS strips, head, rows). A warp dequantises its strip into registers before
// `await_inputs`. The block then takes TOKENS rows at a time, which it rounds to f16 in shared
// memory.
#include "gemm.cuh"

struct Args {
  LaunchHeader launch;
  Matrix matrix;
  const float* input;
  float* output;
  int heads, columns;
};

// A lane converts four columns at a time. The padding avoids bank conflicts.
constexpr int ROUNDS = divide_up(K_TILES * TILE_COLUMNS, 128);
constexpr int LINE = 128 * ROUNDS + 8;

using Format = FORMAT;

KERNEL(32 * WARPS, 1) {
  __shared__ __align__(16) u16 operands[TOKENS][LINE];
  __shared__ float row_scales[TOKENS];
  int tokens = args.launch.rows();
  if (blockIdx.z * TOKENS >= tokens) return;
  int lane = lane_id();
  int warp = warp_id();
  int head = blockIdx.y;
  int rows = args.matrix.rows;
  int index = blockIdx.x * WARPS + warp;
  Strip strip = args.matrix.strip(min(index, args.matrix.strips() - 1), head);
  float2 factors = strip.factors();
  Format::prepare();
  u32 a[4 * K_TILES][4];
  UNROLL for (int tile = 0; tile < K_TILES; tile++) {
    Format weights = strip.tile<Format>(tile, lane);
    UNROLL for (int step = 0; step < 4; step++) { weights.fragment(step, a[4 * tile + step]); }
  }
  ProfileScope profile = await_inputs(args.launch);
  release_next();

  for (int first = blockIdx.z * TOKENS; first < tokens; first += gridDim.z * TOKENS) {
    float4 x[TOKENS / WARPS][ROUNDS];
    UNROLL for (int i = 0; i < TOKENS / WARPS * ROUNDS; i++) {
      u64 token = min(first + i / ROUNDS * WARPS + warp, tokens - 1);
      const float* from = args.input + (token * args.heads + head) * args.columns;
      x[i / ROUNDS][i % ROUNDS] = load4<ALIGNED>(from, i % ROUNDS * 128 + 4 * lane, args.columns);
    }
    __syncthreads();
    UNROLL for (int i = 0; i < TOKENS / WARPS; i++) {
      float absmax = 0;
      UNROLL for (float4 four : x[i]) { absmax = fmaxf(absmax, absmax_of(four)); }
      RangeScale range(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(absmax))));
      row_scales[i * WARPS + warp] = range.down;
      UNROLL for (int round = 0; round < ROUNDS; round++) {
        reinterpret_cast<uint2*>(operands[i * WARPS + warp])[32 * round + lane] =
            range.halves(x[i][round]);
      }
    }
    __syncthreads();

    float sums[TOKENS / 8][4] = {};
    UNROLL for (int step = 0; step < 4 * K_TILES; step += 2) {
      UNROLL for (int n = 0; n < TOKENS / 8; n++) {
        u32 b[4];
        load_matrices(b, &operands[8 * n + lane % 8][16 * step + lane / 8 * 8]);
        mma(sums[n], a[step], b[0], b[1]);
        mma(sums[n], a[step + 1], b[2], b[3]);
      }
    }
    int row = index * STRIP_ROWS + lane / 4 * 2;
    UNROLL for (int i = 0; i < TOKENS / 4; i++) {
      int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      if (first + token >= tokens || row >= rows) continue;
      float* to = args.output + (u64(first + token) * args.heads + head) * rows + row;
      float low = sums[i / 2][i % 2] * factors.x * row_scales[token];
      float high = sums[i / 2][2 + i % 2] * factors.y * row_scales[token];
      if (EVEN_ROWS) {
        Vec<2>::in(to) = {low, high};
      } else {
        to[0] = low;
        if (row + 1 < rows) to[1] = high;
      }
    }
  }
}
