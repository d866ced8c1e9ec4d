// Moves rows between row spaces. Each row of the output is the sum of a few rows of the inputs:
// - GATHER: the row of its token, and the rows after that if it is wider than those.
// - SCATTER: a token's row of `patches`, of `input`, or with ADDS of both.
// - POOL: the mean of an output's `pooled` rows.
//
// Grid: (row, columns). A thread takes BATCH vectors of VECTOR_WIDTH elements at a time.
#include "batch.cuh"

enum Move { GATHER, SCATTER, POOL };

struct Args {
  LaunchHeader launch;
  const int* row_tokens;
  const Token* tokens;
  const Output* outputs;
  const float *input, *patches;
  float* output;
  u32 input_width, width;
};

KERNEL(32 * WARPS, 1) {
  using Vector = Vec<VECTOR_WIDTH>;
  u64 row = blockIdx.x;
  bool wanted = row < args.launch.rows();
  // `count` rows from `first`, and one of the patches unless that is null.
  const float* patch = nullptr;
  u64 first = row;
  int count = 1;
  if (MOVE != SCATTER) first = args.row_tokens[row];
  if (MOVE == POOL) count = args.outputs[row].pooled;
  if (MOVE == SCATTER) {
    const Token& token = args.tokens[row];
    if (token.is_patch) patch = args.patches + u64(token.own_row) * args.width;
    if (INPUT_IS_TEXT) first = token.own_row;
    count = ADDS || !token.is_patch;
  }
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  constexpr int STEP = 32 * WARPS * VECTOR_WIDTH;
  for (u32 column = blockIdx.y * BATCH * STEP + threadIdx.x * VECTOR_WIDTH; column < args.width;
       column += gridDim.y * BATCH * STEP) {
    Vector sums[BATCH] = {};
    // Vectors past the end of the row repeat its last, so that no load is conditional.
    auto add = [&](const float* from) {
      UNROLL for (int b = 0; b < BATCH; b++) {
        sums[b] += Vector::in(from + min(column + b * STEP, args.width - VECTOR_WIDTH));
      }
    };
    if (patch) add(patch);
    constexpr int UNROLLED = MOVE == POOL ? 8 : 1;
    UNROLL_BY(UNROLLED) for (int i = 0; i < count; i++) { add(args.input + (first + i) * args.input_width); }
    UNROLL for (int b = 0; b < BATCH && column + b * STEP < args.width; b++) {
      UNROLL for (int i = 0; MOVE == POOL && i < VECTOR_WIDTH; i++) { sums[b].at[i] /= count; }
      Vector::in(args.output + row * args.width + column + b * STEP) = sums[b];
    }
  }
}
