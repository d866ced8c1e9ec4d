// output = convolution(silu(norm(input))) + bias + residual, on `mma` (Ampere and later).
//
// A block takes one work tile, and each warp one strip of its output channels. The block alternates
// between loading and multiplying; a second block on the same SM fills the gaps.
#include "convolution_tile.cuh"

KERNEL(32 * WARPS, 2) {
  static_assert(WARPS == TILE_STRIPS, "a warp for each strip");
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  TileScheduler scheduler(args);
  WorkTile work(args, scheduler, blockIdx.x);
  int lane = lane_id();
  int warp = warp_id();
  int step = 0;
  Strip strip = work.strip(warp);
  float accumulators[4 * TILE_ROWS] = {};
  for (int channel = 0; channel < args.from.channels; channel += TILE_COLUMNS) {
    for_each_phase([&](int phase_y, int phase_x) {
      __syncthreads();
      Patch<32 * WARPS> patch(work, shared_memory, channel, phase_y * PHASES + phase_x);
      await_copies<0>();
      patch.activate();
      __syncthreads();
      if (work.first_strip + warp >= args.filter.strips()) return;
      for_each_tap(phase_y, phase_x, [&](int y, int x) {
        UNROLL_BY(1) for (int half = 0; half < 2; half++) {
          u32 a[2][4], b[4];
          load_weights(a[0], strip, step++);
          load_weights(a[1], strip, step++);
          const u8* pixels = shared_memory + (4 * half + lane / 8) * PLANE_BYTES +
                             16 * (y * PATCH_WIDTH + x + lane % 8);
          UNROLL for (int row = 0; row < TILE_ROWS; row++) {
            load_matrices(b, pixels + 16 * PATCH_WIDTH * row);
            mma(accumulators + 4 * row, a[0], b[0], b[1]);
            mma(accumulators + 4 * row, a[1], b[2], b[3]);
          }
        }
      });
    });
  }
  work.store(accumulators, warp);
}
