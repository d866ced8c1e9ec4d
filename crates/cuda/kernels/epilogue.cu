// output = epilogue(Σ partials + bias): the split-K reduction and epilogue of a matmul. With one
// split it also serves as the stand-alone gate, add, activation and softcap ops.
//
// Grid: (elements, output). A thread takes VECTOR_WIDTH consecutive elements. An element of a gate
// serves GATED of them.
#include "epilogue.cuh"
#include "prepack.cuh"

struct Args {
  LaunchHeader launch;
  Reduction reduction;
  u64 up_row_gap;  // For GATE: how much wider the rows of `up` are than those of the output.
  Prepack prepack;
};

// A warp has SQUARES_COLUMNS of one row.
INLINE void prepack(const Prepack& to, u64 at, u32 row, u32 column, Vec<4> y, Vec<4> weight) {
  float squares = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    squares += y.at[i] * y.at[i];
    y.at[i] *= weight.at[i];
  }
  to.note(row, column, to.store(row, column, y));
  if (!to.norm_weight) return;
  squares = warp_reduce(squares, Sum());
  if (lane_id() == 0) to.squares[at / SQUARES_COLUMNS] = squares;
}

KERNEL(32 * WARPS, 1) {
  const Operand& first = args.reduction.operands[blockIdx.y];
  u64 at = (u64(blockIdx.x) * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH;
  bool wanted = at < first.width * args.launch.rows() * args.reduction.top_k;
  u64 column = at % first.width;
  u64 up_at = at + at / first.width * args.up_row_gap;
  u32 row = at / first.width;
  const float* norm_weight = args.prepack.norm_weight;
  Vec<4> weight = norm_weight ? Vec<4>::in(norm_weight + column) : Vec<4>{1, 1, 1, 1};
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  auto y = args.reduction.result<VECTOR_WIDTH>(at / GATED, up_at, column);
  y.in(first.output + at) = y;
#if VECTOR_WIDTH == 4
  if (args.prepack.panels) prepack(args.prepack, at, row, column, y, weight);
#endif
}
