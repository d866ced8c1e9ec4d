// The LoRA expand, fused with a GEMM's split-K reduction and epilogue:
//   output = epilogue(Σ partials + bias + shrunk · up)
// `shrunk` is [GEMM rows, rank] and `up` is [rank, width].
//
// Grid: (GEMM rows, output, columns). A thread takes VECTOR_WIDTH columns of BLOCK_ROWS rows.
#include "epilogue.cuh"
#include "lora.cuh"
#include "prepack.cuh"

struct Args {
  LaunchHeader launch;
  Reduction reduction;
  RowMap row_map;
  LoraFactors each[MAX_PROJECTIONS];
  Prepack prepack;
};

INLINE void add_deltas(Vec<VECTOR_WIDTH> (&deltas)[BLOCK_ROWS], const Args& args,
                       const LoraFactors& lora_factors, int count, int column, u64 width) {
  int first = blockIdx.x * BLOCK_ROWS;
  int loras[BLOCK_ROWS];
  UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
    loras[j] = first + j < count ? args.row_map.lora_of(lora_factors, first + j) : NO_LORA;
  }
  for_each_lora(loras, [&](int lora, u32 members) {
    const float* up = lora_factors.up + u64(lora) * lora_factors.rank * width + column;
    UNROLL_BY(BLOCK_ROWS == 8 ? 1 : 4) for (int k = 0; k < lora_factors.rank; k += 4) {
      Vec<VECTOR_WIDTH> factors[4];
      UNROLL for (int i = 0; i < 4; i++) {
        factors[i] = Vec<VECTOR_WIDTH>::in(up + (k + i) * width);
      }
      UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
        Vec<4> shrunk = {};
        if (members >> j & 1) {
          shrunk = Vec<4>::in(lora_factors.shrunk + u64(first + j) * lora_factors.rank + k);
        }
        UNROLL for (int i = 0; i < 4 * VECTOR_WIDTH; i++) {
          deltas[j].at[i % VECTOR_WIDTH] +=
              shrunk.at[i / VECTOR_WIDTH] * factors[i / VECTOR_WIDTH].at[i % VECTOR_WIDTH];
        }
      }
    }
  });
}

KERNEL(32 * WARPS, 3) {
  const Operand& operand = args.reduction.operands[blockIdx.y];
  int first = blockIdx.x * BLOCK_ROWS;
  int count = args.launch.rows() * args.row_map.top_k;
  int column = (blockIdx.z * 32 * WARPS + threadIdx.x) * VECTOR_WIDTH;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (first >= count || column >= operand.width) return;
  Vec<VECTOR_WIDTH> deltas[2][BLOCK_ROWS] = {};
  Vec<VECTOR_WIDTH> results[BLOCK_ROWS];
  add_deltas(deltas[0], args, args.each[blockIdx.y], count, column, operand.width);
  if (EPILOGUE == GATE) add_deltas(deltas[1], args, args.each[1], count, column, operand.width);

  // All loads come before any store, so that they are in flight together.
  u64 offsets[BLOCK_ROWS];
  UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
    offsets[j] = args.row_map.sorted_row(min(first + j, count - 1)) * operand.width + column;
    results[j] = args.reduction.result(offsets[j], offsets[j], column, deltas[0][j], deltas[1][j]);
  }
  Vec<4> weights = args.prepack.norm_weights_at(column);
  UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
    if (first + j >= count) break;
    Vec<VECTOR_WIDTH>::in(operand.output + offsets[j]) = results[j];
#if VECTOR_WIDTH == 4
    if (args.prepack.panels) {
      args.prepack.store_normed(offsets[j], first + j, column, results[j], weights);
    }
#endif
  }
}
