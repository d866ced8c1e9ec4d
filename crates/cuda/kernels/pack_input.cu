// Packs a matmul's operand B: panel row = f16(x * norm weight * 2^e). The row's scale, 2^-e times
// the RMS norm's factor, goes to `row_scales` for the matmul's epilogue.
//
// A panel is TOKENS rows, stored as consecutive tiles of 64 columns. Each tile is already in the
// tensor cores' 128-byte swizzle, so a plain copy brings it into shared memory.
//
// A block takes one row. For experts it writes the row COPIES times, once per assignment.
#include "gemm.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  u8* panels;
  float* row_scales;
  const int* sorted_rows;  // The destination of each copy of each row, or null to keep the order.
  int tiles;
  int top_k;  // If not 0, the input has this many rows per token, already in sorted order.
};

constexpr int THREADS = 32 * WARPS;

// Where a thread's i-th four elements are in the row.
INLINE int column_of(int i) { return (i / 2 * THREADS + threadIdx.x) * 8 + i % 2 * 4; }

INLINE void prologue(const Input& input, float4 (&x)[ROUNDS][2]) {
  NormOperands operands[2 * ROUNDS];
  float scale = input.prologue.load_scale();
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    operands[i] = load_operands<PROLOGUE>(input.prologue, blockIdx.x, column_of(i));
  }
  auto for_each = [&](auto visit) {
    UNROLL for (int i = 0; i < 8 * ROUNDS; i++) {
      visit((&operands[i / 4].input.x)[i % 4], column_of(i / 4) < input.columns);
    }
  };
  auto total = [](float sum) { return block_reduce(sum, Sum()); };
  float factor = input.prologue.centre_and_measure<PROLOGUE>(for_each, total);
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    x[i / 2][i % 2] = operands[i].result(factor, scale);
    store_result(input, blockIdx.x, column_of(i), x[i / 2][i % 2]);
  }
}

KERNEL(THREADS, 1) {
  const Input& input = args.input;
  bool wanted = blockIdx.x < args.launch.rows() * max(args.top_k, 1);
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  int sorted_rows[COPIES];
  UNROLL for (int copy = 0; copy < COPIES; copy++) {
    sorted_rows[copy] =
        args.sorted_rows ? args.sorted_rows[blockIdx.x * COPIES + copy] : blockIdx.x;
  }
  float row_weight = input.row_weights ? input.row_weights[blockIdx.x] : 1;
  const float* row = input.row(args.top_k ? sorted_rows[0] : blockIdx.x);

  // The row stays in registers between finding its absolute maximum and scaling it.
  float4 x[ROUNDS][2];
  float squares = 0;
  float absmax = 0;
  if constexpr (PROLOGUE != NO_NORM) {
    prologue(input, x);
  } else {
    UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
      x[i / 2][i % 2] = load4<ALIGNED>(row, column_of(i), input.columns);
    }
  }
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    float4& four = x[i / 2][i % 2];
    if (NORMED) {
      squares += squares_of(four);
      four = four * load4<ALIGNED>(input.norm_weight, column_of(i), input.columns);
    }
    absmax = fmaxf(absmax, absmax_of(four));
  }
  RangeScale range(block_reduce(absmax, Max()));
  float scale = NORMED ? range.down * input.norm_factor(block_reduce(squares, Sum())) : range.down;

  UNROLL for (int copy = 0; copy < COPIES; copy++) {
    int panel = sorted_rows[copy] / TOKENS;
    int token = sorted_rows[copy] % TOKENS;
    if (threadIdx.x == 0) args.row_scales[sorted_rows[copy]] = scale * row_weight;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      int octet = round * THREADS + threadIdx.x;
      int tile = octet / 8;
      uint2 low = range.halves(x[round][0]);
      uint2 high = range.halves(x[round][1]);
      u64 line = (u64(panel) * args.tiles + tile) * TOKENS + token;
      if (tile < args.tiles) {
        reinterpret_cast<uint4*>(args.panels)[line * 8 + (octet ^ token) % 8] = {low.x, low.y,
                                                                                 high.x, high.y};
      }
    }
  }
}
