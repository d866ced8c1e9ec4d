// A norm of kind NORM, as a launch of its own.
//
// A run has `columns` elements, and is a whole row unless the weight is shorter. RUN_WARPS warps
// hold it in registers, with ROUNDS vectors of VECTOR_WIDTH elements for each thread. They are the
// whole block, or for a short run one warp.
#include "norm.cuh"

struct Args {
  LaunchHeader launch;
  RowNorm norm;
  float* output;
  u64 runs;  // In a row.
};

using Vector = Vec<VECTOR_WIDTH>;
constexpr int RUN_THREADS = 32 * RUN_WARPS;

KERNEL(32 * WARPS, 1) {
  const RowNorm& norm = args.norm;
  auto column_of = [](int round) {
    return (round * RUN_THREADS + threadIdx.x % RUN_THREADS) * VECTOR_WIDTH;
  };
  auto load = [&](Vector(&to)[ROUNDS], const float* from) {
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      to[i] = from && column_of(i) < norm.columns ? Vector::in(from + column_of(i)) : Vector{};
    }
  };
  Vector weight[ROUNDS], x[ROUNDS], addend[ROUNDS];
  u64 run = u64(blockIdx.x) * (WARPS / RUN_WARPS) + threadIdx.x / RUN_THREADS;
  load(weight, norm.weight + (NORM == GATED_NORM ? run % args.runs * norm.columns : 0));
  if (NORM == LAYER_NORM) load(addend, norm.bias);
  float scale = norm.load_scale();
  bool wanted = run < args.launch.rows() * args.runs;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  u64 start = run * norm.columns;
  load(x, norm.input + start);
  if (NORM == POST_NORM || NORM == GATED_NORM) load(addend, norm.base + start);
  UNROLL for (int i = 0; NORM == GATED_NORM && i < ROUNDS * VECTOR_WIDTH; i++) {
    x[i / VECTOR_WIDTH].at[i % VECTOR_WIDTH] *= silu(addend[i / VECTOR_WIDTH].at[i % VECTOR_WIDTH]);
  }
  auto for_each = [&](auto visit) {
    UNROLL for (int i = 0; i < ROUNDS * VECTOR_WIDTH; i++) {
      visit(x[i / VECTOR_WIDTH].at[i % VECTOR_WIDTH], column_of(i / VECTOR_WIDTH) < norm.columns);
    }
  };
  float factor = norm.centre_and_measure<NORM>(for_each, [](float sum) {
    return RUN_WARPS == 1 ? warp_reduce(sum, Sum()) : block_reduce(sum, Sum());
  });
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    UNROLL for (int j = 0; j < VECTOR_WIDTH; j++) {
      float y = (NORM != LAYER_NORM || norm.weight ? weight[i].at[j] : 1) * x[i].at[j] * factor;
      x[i].at[j] = NORM == RMS_NORM || NORM == GATED_NORM ? y : scale * (addend[i].at[j] + y);
    }
    if (column_of(i) < norm.columns) Vector::in(args.output + start + column_of(i)) = x[i];
  }
}
