// A norm of kind NORM, as a launch of its own.
//
// A block takes one run of `columns` elements, which is a whole row unless the weight is shorter.
// It holds the run in registers: ROUNDS vectors of VECTOR_WIDTH elements for each thread.
#include "norm.cuh"

struct Args {
  LaunchHeader launch;
  RowNorm norm;
  float* output;
  u64 runs;  // In a row.
};

using Vector = Vec<VECTOR_WIDTH>;

KERNEL(32 * WARPS, 1) {
  const RowNorm& norm = args.norm;
  auto column_of = [](int round) { return (round * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH; };
  auto load = [&](Vector(&to)[ROUNDS], const float* from) {
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      to[i] = from && column_of(i) < norm.columns ? Vector::in(from + column_of(i)) : Vector{};
    }
  };
  Vector weight[ROUNDS], x[ROUNDS], addend[ROUNDS];
  load(weight, norm.weight);
  if (NORM == LAYER_NORM) load(addend, norm.bias);
  float scale = norm.load_scale();
  bool wanted = blockIdx.x < args.launch.rows() * args.runs;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;

  u64 start = u64(blockIdx.x) * norm.columns;
  load(x, norm.input + start);
  if (NORM == POST_NORM) load(addend, norm.base + start);
  auto for_each = [&](auto visit) {
    UNROLL for (int i = 0; i < ROUNDS * VECTOR_WIDTH; i++) {
      visit(x[i / VECTOR_WIDTH].at[i % VECTOR_WIDTH], column_of(i / VECTOR_WIDTH) < norm.columns);
    }
  };
  if (NORM == LAYER_NORM) {
    float sum = 0;
    for_each([&](float element, bool) { sum += element; });
    float mean = block_reduce(sum, Sum()) / norm.columns;
    for_each([&](float& element, bool exists) { element = exists ? element - mean : 0; });
  }
  float squares = 0;
  for_each([&](float element, bool) { squares += element * element; });
  float factor = norm.factor(block_reduce(squares, Sum()));
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    UNROLL for (int j = 0; j < VECTOR_WIDTH; j++) {
      float y = (NORM != LAYER_NORM || norm.weight ? weight[i].at[j] : 1) * x[i].at[j] * factor;
      x[i].at[j] = NORM == RMS_NORM ? y : scale * (addend[i].at[j] + y);
    }
    if (column_of(i) < norm.columns) Vector::in(args.output + start + column_of(i)) = x[i];
  }
}
