// Makes a matmul's operand B: each row normed, fitted to f16's range, and laid out in panels.
//
// A panel is TOKENS rows. Its tiles of 64 columns follow each other, each already in the 128-byte
// swizzle that the tensor cores read, so that a plain copy brings one into shared memory. A block
// takes one row. For experts it writes the row to each of its COPIES places.
#include "linear.cuh"

struct Args {
  Launch launch;
  Input input;
  u8* panels;
  float* row_scales;
  const int* places;  // For each copy of each row; null keeps rows where they are.
  int tiles;
  int picks;  // Above 0, the input has this many rows a token, and they are in their places already.
};

constexpr int THREADS = 32 * WARPS;

KERNEL(THREADS, 1) {
  const Input& input = args.input;
  bool wanted = blockIdx.x < args.launch.rows() * max(args.picks, 1);
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  int places[COPIES];
  UNROLL for (int copy = 0; copy < COPIES; copy++) places[copy] = args.places ? args.places[blockIdx.x * COPIES + copy] : blockIdx.x;
  const float* row = input.row(args.picks ? places[0] : blockIdx.x);

  // The row stays in registers between finding its peak and scaling it.
  float4 x[ROUNDS][2];
  float squares = 0, peak = 0;
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) x[i / 2][i % 2] = load4<ALIGNED>(row, (i / 2 * THREADS + threadIdx.x) * 8 + i % 2 * 4, input.columns);
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    float4& four = x[i / 2][i % 2];
    if (NORMED) {
      squares += squares_of(four);
      four = four * load4<ALIGNED>(input.gain, (i / 2 * THREADS + threadIdx.x) * 8 + i % 2 * 4, input.columns);
    }
    peak = fmaxf(peak, peak_of(four));
  }
  Fit fit(across_block(peak, Max()));
  float scale = NORMED ? fit.down * input.norm_factor(across_block(squares, Sum())) : fit.down;

  UNROLL for (int copy = 0; copy < COPIES; copy++) {
    int panel = places[copy] / TOKENS, token = places[copy] % TOKENS;
    if (threadIdx.x == 0) args.row_scales[places[copy]] = scale;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      int eighth = round * THREADS + threadIdx.x, tile = eighth / 8;
      uint2 low = fit.halves(x[round][0]), high = fit.halves(x[round][1]);
      u64 line = (u64(panel) * args.tiles + tile) * TOKENS + token;
      if (tile < args.tiles) reinterpret_cast<uint4*>(args.panels)[line * 8 + (eighth ^ token) % 8] = {low.x, low.y, high.x, high.y};
    }
  }
}
