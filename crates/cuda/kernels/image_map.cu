// output = silu(norm(input)) + addend, with each stage optional, and 2x nearest-neighbour
// upsampling if UPSAMPLE. This serves every elementwise image op that is not fused into a
// convolution. Output channels beyond the input's become zeros.
//
// Grid: (image × output line, part of the line). A thread takes one element at a time.
#include "image.cuh"

struct Args {
  LaunchHeader launch;
  ImageShape from, to;
  GroupNorm norm;
  const INPUT* input;
  const RESIDUAL* addend;
  OUTPUT* output;
};

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  const ImageShape& from = args.from;
  const ImageShape& to = args.to;
  u32 image = blockIdx.x / to.height;
  u32 y = blockIdx.x % to.height;
  for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < to.width * to.channels;
       i += gridDim.y * blockDim.x) {
    u32 x = i / to.channels;
    u32 channel = i % to.channels;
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
