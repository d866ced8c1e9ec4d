// Packs an image's keys, or its transposed values, in the weight layout, so that the matmul kernels
// can compute attention over pixels.
//
// A block takes one tile of one strip, and each warp 16 of its columns.
#include "image.cuh"
#include "weights.cuh"

struct Args {
  LaunchHeader launch;
  Matrix matrix;
  const INPUT* input;
  u32 row_step, column_step;
  u64 columns;
};

KERNEL(32 * WARPS, 1) {
  static_assert(WARPS == 4, "a warp for each step of 16 columns");
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  int tiles = divide_up(args.columns, TILE_COLUMNS);
  int index = blockIdx.x / tiles;
  int tile = blockIdx.x % tiles;
  int lane = lane_id();
  int step = warp_id();
  Strip strip = args.matrix.strip(index);
  // Each of a lane's eight weights: two pairs, two rows, two columns.
  __align__(16) OUTPUT weights[8];
  UNROLL for (int i = 0; i < 8; i++) {
    u64 row = index * STRIP_ROWS + lane / 4 * 2 + i / 2 % 2;
    u64 column = tile * TILE_COLUMNS + 16 * step + i / 4 * 8 + lane % 4 * 2 + i % 2;
    bool inside = row < args.matrix.rows && column < args.columns;
    write(weights + i,
          inside ? read(args.input + row * args.row_step + column * args.column_step) : 0);
  }
  u8* to = const_cast<u8*>(strip.chunks) + tile * STRIP_ROWS * TILE_COLUMNS * sizeof(OUTPUT);
  if constexpr (sizeof(OUTPUT) == 2) {
    UNROLL for (int i = 0; i < 4; i++) {
      reinterpret_cast<u32*>(to)[HalfTile::word_at(2 * step + i / 2, i % 2, lane)] =
          reinterpret_cast<u32*>(weights)[i];
    }
  } else {
    UNROLL for (int i = 0; i < 2; i++) {
      reinterpret_cast<uint4*>(to)[(2 * step + i) * 32 + lane] =
          reinterpret_cast<uint4*>(weights)[i];
    }
  }
  if (tile == 0 && threadIdx.x < STRIP_ROWS / 2) {
    const_cast<float2*>(strip.row_factors)[threadIdx.x] = {1 / STORED<OUTPUT>, 1 / STORED<OUTPUT>};
  }
}
