// Convolution as an implicit GEMM: the filter is operand A and the pixels are operand B.
//
// A work tile is 128 output channels of 8 × TILE_ROWS pixels. For each 64 input channels, the input
// patch under the tile is loaded into shared memory once, with the group norm and SiLU applied, and
// each filter tap reads it at its own offset.
//
// A strided convolution is decomposed into phases, one per value of the tap coordinates modulo the
// stride, and each phase has its own patch. With UPSAMPLE, the filter is folded into four 2x2
// filters, one per parity of the output coordinates. A filter's weight tiles are stored in the
// order of use.
#pragma once
#include "image.cuh"
#include "weights.cuh"

struct Args {
  LaunchHeader launch;
  Matrix filter;
  ImageShape from, to;
  GroupNorm norm;
  const INPUT* input;
  const RESIDUAL* residual;
  const float* bias;
  OUTPUT* output;
  Moments* moments;  // [image][channel][tile], if WITH_MOMENTS.
};

constexpr int PARITIES = UPSAMPLE ? 4 : 1;
constexpr int PHASES = SIZE < STRIDE ? SIZE : STRIDE;

// The leading padding along one axis, for one output parity.
INLINE int padding(int parity) { return UPSAMPLE ? 1 - parity : PADDING; }

// Mirrors a coordinate if the padding_mode reflects. Returns whether it then lies in the image.
INLINE bool resolve(int& at, int side) {
  if (REFLECT) at = side - 1 - abs(side - 1 - abs(at));
  return u32(at) < side;
}

// Calls `visit(y, x)` for each phase, or for each tap of one, in the order of the filter's tiles.
template <class Visit>
INLINE void for_each_phase(Visit visit) {
  UNROLL for (int i = 0; i < PHASES * PHASES; i++) { visit(i / PHASES, i % PHASES); }
}
template <class Visit>
INLINE void for_each_tap(int phase_y, int phase_x, Visit visit) {
  UNROLL for (int y = 0; y < divide_up(SIZE, STRIDE); y++) {
    UNROLL for (int x = 0; x < divide_up(SIZE, STRIDE); x++) {
      if (y * STRIDE + phase_y < SIZE && x * STRIDE + phase_x < SIZE) visit(y, x);
    }
  }
}
