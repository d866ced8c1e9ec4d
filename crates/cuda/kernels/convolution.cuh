// Convolution as an implicit product: output channels are operand A, and pixels operand B.
//
// A job is 128 output channels of a tile 8 pixels wide and TILE_ROWS high. For each 64 input
// channels, the patch under that tile comes into shared memory once, activated on its way, and every
// tap reads it at another offset. With a stride, each phase (the pixels that a tap's coordinates
// modulo the stride select) is a patch of its own. With UPSAMPLE the filter is four 2x2 filters,
// one for each parity of the output. A filter's tiles lie in the order in which they are used.
#pragma once
#include "image.cuh"
#include "weights.cuh"

struct Args {
  Launch launch;
  Matrix filter;
  Grid from, to;
  GroupNorm norm;
  const INPUT* input;
  const RESIDUAL* residual;
  const float* bias;
  OUTPUT* output;
  Moments* moments;  // [image][channel][tile], if GATHERS.
};

constexpr int PARITIES = UPSAMPLE ? 4 : 1, PHASES = SIZE < STRIDE ? SIZE : STRIDE;

// Where a parity's window starts, along one axis.
INLINE int padding(int parity) { return UPSAMPLE ? 1 - parity : PADDING; }

// Mirrors a coordinate if the border reflects. Returns whether it then lies in the image.
INLINE bool resolve(int& at, int side) {
  if (REFLECT) at = side - 1 - abs(side - 1 - abs(at));
  return u32(at) < side;
}

// Calls `visit(y, x)` for each phase, or for each tap of one, in the order of the filter's tiles.
template <class Visit> INLINE void for_each_phase(Visit visit) {
  UNROLL for (int i = 0; i < PHASES * PHASES; i++) visit(i / PHASES, i % PHASES);
}
template <class Visit> INLINE void for_each_tap(int phase_y, int phase_x, Visit visit) {
  UNROLL for (int y = 0; y < divide_up(SIZE, STRIDE); y++)
    UNROLL for (int x = 0; x < divide_up(SIZE, STRIDE); x++)
      if (y * STRIDE + phase_y < SIZE && x * STRIDE + phase_x < SIZE) visit(y, x);
}
