// Moves rows between row spaces. Each row of the output is the sum of a few rows of the inputs:
// - GATHER: the row of its token, and the rows after that if it is wider than those.
// - SCATTER: a token's row of `patches`, of `input`, or with ADDS of both.
// - POOL: the mean of an output's `pooled` rows.
//
// Grid: (row, columns). A thread takes VECTOR_WIDTH elements at a time.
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
  for (u32 column = (blockIdx.y * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH; column < args.width;
       column += gridDim.y * 32 * WARPS * VECTOR_WIDTH) {
    Vector sum = patch ? Vector::in(patch + column) : Vector{};
    UNROLL_BY(MOVE == POOL ? 8 : 1) for (int i = 0; i < count; i++) {
      sum += Vector::in(args.input + (first + i) * args.input_width + column);
    }
    UNROLL for (int i = 0; MOVE == POOL && i < VECTOR_WIDTH; i++) { sum.at[i] /= count; }
    Vector::in(args.output + row * args.width + column) = sum;
  }
}
