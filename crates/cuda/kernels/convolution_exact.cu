// output = convolution(input) + bias + residual in f32, for an input that is already activated.
//
// Grid: (pixels, strip of 16 output channels, parity). A warp takes one strip and PIXELS pixels.
#include "convolution.cuh"

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  const ImageShape& from = args.from;
  const ImageShape& to = args.to;
  int lane = lane_id();
  int parity = blockIdx.z;
  int height = to.height >> UPSAMPLE;
  int width = to.width >> UPSAMPLE;
  u64 first = (u64(blockIdx.x) * WARPS + warp_id()) * PIXELS;
  u64 count = u64(to.images) * height * width;
  Strip strip = args.filter.strip(blockIdx.y, parity);
  int3 pixels[PIXELS];  // Column, row and image.
  UNROLL for (int p = 0; p < PIXELS; p++) {
    u64 pixel = min(first + p, count - 1);
    pixels[p] = {int(pixel % width), int(pixel / width % height), int(pixel / width / height)};
  }

  float accumulators[PIXELS][2] = {};
  for (int base = 0, tile = 0; base < from.channels; base += TILE_COLUMNS) {
    UNROLL_BY(1) for (int phase = 0; phase < PHASES * PHASES; phase++) {
      UNROLL_BY(1) for (int tap_y = phase / PHASES; tap_y < SIZE; tap_y += STRIDE) {
        UNROLL_BY(1) for (int tap_x = phase % PHASES; tap_x < SIZE; tap_x += STRIDE) {
          FORMAT weights = strip.tile<FORMAT>(tile++, lane);
          UNROLL for (int p = 0; p < PIXELS; p++) {
            int y = pixels[p].y * STRIDE + tap_y - padding(parity / 2);
            int x = pixels[p].x * STRIDE + tap_x - padding(parity % 2);
            if (!resolve(y, from.height) || !resolve(x, from.width)) continue;
            const float* pixel = args.input + from.at(pixels[p].z, y, x);
            UNROLL for (int i = 0; i < 16; i++) {
              int channel = base + i / 2 * 8 + lane % 4 * 2 + i % 2;
              float value = channel < from.channels ? pixel[channel] : 0;
              accumulators[p][0] += weights.exact(i / 2, 0, i % 2) * value;
              accumulators[p][1] += weights.exact(i / 2, 1, i % 2) * value;
            }
          }
        }
      }
    }
  }

  float2 factors = strip.factors();
  UNROLL for (int i = 0; i < 2 * PIXELS; i++) {
    int3 coordinates = pixels[i / 2];
    int channel = blockIdx.y * STRIP_ROWS + lane / 4 * 2 + i % 2;
    float y = warp_reduce<4>(accumulators[i / 2][i % 2], Sum()) * (i % 2 ? factors.y : factors.x);
    if (lane % 4 || first + i / 2 >= count || channel >= to.channels) continue;
    u64 at = to.at(coordinates.z, (coordinates.y << UPSAMPLE) + parity / 2,
                   (coordinates.x << UPSAMPLE) + parity % 2) +
             channel;
    args.output[at] = y + (args.bias ? args.bias[channel] : 0) + (ADDS ? args.residual[at] : 0);
  }
}
