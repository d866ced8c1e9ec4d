// The moments of each channel over each run of PIXELS pixels, for an image whose convolution did
// not gather them. A thread takes one channel of one run.
#include "image.cuh"

struct Args {
  Launch launch;
  Grid grid;
  const INPUT* input;
  Moments* moments;  // [image][channel][run]
};

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  const Grid& grid = args.grid;
  int runs = divide_up(grid.pixels(), PIXELS), image = blockIdx.x / runs, run = blockIdx.x % runs;
  int channel = blockIdx.y * blockDim.x + threadIdx.x, count = min(PIXELS, grid.pixels() - run * PIXELS);
  if (channel >= grid.channels) return;
  const INPUT* first = args.input + grid.at(image, 0, run * PIXELS) + channel;
  MomentSums sums = {read(first)};
  _Pragma("unroll 16") for (int i = 0; i < count; i++) sums.add(read(first + i * grid.channels));
  args.moments[(u64(image) * grid.channels + channel) * runs + run] = sums.of(count);
}
