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

KERNEL(32 * WARPS, 1) {
  const Operand& first = args.reduction.operands[blockIdx.y];
  u64 at = (u64(blockIdx.x) * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH;
  bool wanted = at < first.width * args.launch.rows() * args.reduction.top_k;
  u64 column = at % first.width;
  u64 up_at = at + at / first.width * args.up_row_gap;
  u32 row = at / first.width;
  Vec<4> weight = args.prepack.norm_weights_at(column);
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  auto y = args.reduction.result<VECTOR_WIDTH>(at / GATED, up_at, column);
  y.in(first.output + at) = y;
#if VECTOR_WIDTH == 4
  if (args.prepack.panels) args.prepack.store_normed(at, row, column, y, weight);
#endif
}
