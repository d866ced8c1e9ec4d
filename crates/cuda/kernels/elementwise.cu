// The elementwise ops that no GEMM has as its epilogue. With CLAMPS, it limits the input to the two
// bounds. Otherwise output = base + scale * input + bias, with a scale and a bias for each column.
//
// A thread takes VECTOR_WIDTH consecutive elements.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const float* input;
  const float *lower, *upper;
  const float *scale, *bias, *base;  // The last two may be null.
  float* output;
  u64 width;
};

KERNEL(32 * WARPS, 1) {
  using Vector = Vec<VECTOR_WIDTH>;
  u64 at = (u64(blockIdx.x) * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH;
  u64 column = at % args.width;
  bool wanted = at < args.width * args.launch.rows();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  Vector x = Vector::in(args.input + at);
  if (CLAMPS) {
    // Unlike `fminf` and `fmaxf`, these comparisons keep a NaN.
    UNROLL for (float& element : x.at) {
      element = element < *args.lower ? *args.lower : element;
      element = element > *args.upper ? *args.upper : element;
    }
  } else {
    Vector scale = Vector::in(args.scale + column);
    Vector addend = args.base ? Vector::in(args.base + at) : Vector{};
    if (args.bias) addend += Vector::in(args.bias + column);
    UNROLL for (int i = 0; i < VECTOR_WIDTH; i++) {
      x.at[i] = fmaf(scale.at[i], x.at[i], addend.at[i]);
    }
  }
  Vector::in(args.output + at) = x;
}
