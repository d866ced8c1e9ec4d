// RMS norm: y = weight * x / sqrt(mean(x²) + epsilon). With RESIDUAL, the output is
// scale * (base + y).
//
// A block takes one run of `columns` elements, which is a whole row unless the weight is shorter.
// It holds the run in registers: ROUNDS vectors of VECTOR_WIDTH elements for each thread.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const float *input, *weight, *base, *scale;
  float* output;
  float epsilon;
  int columns;
  u64 runs;  // In a row.
};

using Vector = Vec<VECTOR_WIDTH>;

KERNEL(32 * WARPS, 1) {
  auto column_of = [](int round) { return (round * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH; };
  auto load = [&](Vector(&to)[ROUNDS], const float* from) {
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      to[i] = column_of(i) < args.columns ? Vector::in(from + column_of(i)) : Vector{};
    }
  };
  Vector weight[ROUNDS], x[ROUNDS], base[ROUNDS];
  load(weight, args.weight);
  float scale = args.scale ? *args.scale : 1;
  bool wanted = blockIdx.x < args.launch.rows() * args.runs;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  u64 start = u64(blockIdx.x) * args.columns;
  load(x, args.input + start);
  if (RESIDUAL) load(base, args.base + start);
  float squares = 0;
  UNROLL for (const Vector& vector : x) {
    UNROLL for (float element : vector.at) { squares += element * element; }
  }
  float factor = rsqrtf(block_reduce(squares, Sum()) / args.columns + args.epsilon);
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    UNROLL for (int j = 0; j < VECTOR_WIDTH; j++) {
      float y = weight[i].at[j] * x[i].at[j] * factor;
      x[i].at[j] = RESIDUAL ? scale * (base[i].at[j] + y) : y;
    }
    if (column_of(i) < args.columns) Vector::in(args.output + start + column_of(i)) = x[i];
  }
}
