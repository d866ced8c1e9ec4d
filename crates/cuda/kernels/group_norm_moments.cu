// The first pass of group norm: the moments of each channel over each run of PIXELS pixels. It is
// needed only when the convolution that made the image did not sum them.
//
// Grid: (image × run, channels). A thread takes one channel of one run.
#include "image.cuh"

struct Args {
  LaunchHeader launch;
  ImageShape grid;
  const INPUT* input;
  Moments* moments;  // [image][channel][run]
};

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  const ImageShape& grid = args.grid;
  int runs = divide_up(grid.pixels(), PIXELS);
  int image = blockIdx.x / runs;
  int run = blockIdx.x % runs;
  int channel = blockIdx.y * blockDim.x + threadIdx.x;
  int count = min(PIXELS, grid.pixels() - run * PIXELS);
  if (channel >= grid.channels) return;
  const INPUT* first = args.input + grid.at(image, 0, run * PIXELS) + channel;
  MomentSums sums = {read(first)};
  UNROLL_BY(16) for (int i = 0; i < count; i++) { sums.add(read(first + i * grid.channels)); }
  args.moments[(u64(image) * grid.channels + channel) * runs + run] = sums.of(count);
}
