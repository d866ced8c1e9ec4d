// The convolution for every card from Ampere on. A block does one job, loading and multiplying by
// turns; the other block on its multiprocessor fills the gaps.
#include "convolution_job.cuh"

KERNEL(32 * WARPS, 2) {
  static_assert(WARPS == JOB_STRIPS, "a warp for each strip");
  Running running = await_inputs(args.launch);
  release_next();
  Jobs jobs(args);
  Job job(args, jobs, blockIdx.x);
  int lane = lane_id(), warp = warp_id(), step = 0;
  Strip strip = job.strip(warp);
  float sums[4 * TILE_ROWS] = {};
  for (int channel = 0; channel < args.from.channels; channel += TILE_COLUMNS) {
    for_each_phase([&](int phase_y, int phase_x) {
      __syncthreads();
      Patch<32 * WARPS> patch(job, shared_memory, channel, phase_y * PHASES + phase_x);
      await_copies<0>();
      patch.activate();
      __syncthreads();
      if (job.first_strip + warp >= args.filter.strips()) return;
      for_each_tap(phase_y, phase_x, [&](int y, int x) {
        _Pragma("unroll 1") for (int half = 0; half < 2; half++) {
          u32 a[2][4], b[4];
          load_weights(a[0], strip, step++), load_weights(a[1], strip, step++);
          const u8* pixels = shared_memory + (4 * half + lane / 8) * PLANE_BYTES + 16 * (y * PATCH_WIDTH + x + lane % 8);
          UNROLL for (int row = 0; row < TILE_ROWS; row++) {
            load_matrices(b, pixels + 16 * PATCH_WIDTH * row);
            mma(sums + 4 * row, a[0], b[0], b[1]), mma(sums + 4 * row, a[1], b[2], b[3]);
          }
        }
      });
    });
  }
  job.store(sums, warp);
}
