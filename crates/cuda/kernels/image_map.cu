// output = activation(input) + addend, element by element, doubling the image if UPSAMPLE.
// This is every op on images that no convolution has absorbed. Extra channels become zeros.
#include "image.cuh"

struct Args {
  Launch launch;
  Grid from, to;
  GroupNorm norm;
  const INPUT* input;
  const RESIDUAL* addend;
  OUTPUT* output;
};

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  const Grid &from = args.from, &to = args.to;
  // A block takes part of one line of pixels.
  u32 image = blockIdx.x / to.height, y = blockIdx.x % to.height;
  for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < to.width * to.channels; i += gridDim.y * blockDim.x) {
    u32 x = i / to.channels, channel = i % to.channels;
    u64 at = to.at(image, y, 0) + i;
    if (channel >= from.channels) {
      write(args.output + at, 0);
      continue;
    }
    float value = read(args.input + from.at(image, y >> UPSAMPLE, x >> UPSAMPLE) + channel);
    if (NORMED) {
      Affine affine = args.norm.of(from, image, channel);
      value = (value - affine.mean) * affine.factor + affine.bias;
    }
    if (SILU) value = gated(value, 1);
    write(args.output + at, ADDS ? value + read(args.addend + at) : value);
  }
}
