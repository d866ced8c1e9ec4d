// RMS norm: y = weight * x / sqrt(mean(x²) + epsilon). With RESIDUAL, the output is
// scale * (base + y).
//
// A block takes one run of `columns` elements, which is a whole row unless the weight is shorter.
// It holds the run in registers: ROUNDS vectors of VECTOR_WIDTH elements for each thread.
#include "norm.cuh"

struct Args {
  LaunchHeader launch;
  PostNorm norm;
  float* output;
  u64 runs;  // In a row.
};

using Vector = Vec<VECTOR_WIDTH>;

KERNEL(32 * WARPS, 1) {
  const PostNorm& norm = args.norm;
  auto column_of = [](int round) { return (round * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH; };
  auto load = [&](Vector(&to)[ROUNDS], const float* from) {
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      to[i] = column_of(i) < norm.columns ? Vector::in(from + column_of(i)) : Vector{};
    }
  };
  Vector weight[ROUNDS], x[ROUNDS], base[ROUNDS];
  load(weight, norm.weight);
  float scale = norm.load_scale();
  bool wanted = blockIdx.x < args.launch.rows() * args.runs;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  u64 start = u64(blockIdx.x) * norm.columns;
  load(x, norm.branch + start);
  if (RESIDUAL) load(base, norm.base + start);
  float squares = 0;
  UNROLL for (const Vector& vector : x) {
    UNROLL for (float element : vector.at) { squares += element * element; }
  }
  float factor = norm.factor(block_reduce(squares, Sum()));
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    UNROLL for (int j = 0; j < VECTOR_WIDTH; j++) {
      float y = weight[i].at[j] * x[i].at[j] * factor;
      x[i].at[j] = RESIDUAL ? scale * (base[i].at[j] + y) : y;
    }
    if (column_of(i) < norm.columns) Vector::in(args.output + start + column_of(i)) = x[i];
  }
}
