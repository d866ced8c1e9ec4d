// Converts a matvec's input to f16 in shared memory. It has a power-of-two scale per K block of 256
// columns, so that no warp waits for a row-wide maximum.
#pragma once
#include "matvec_block.cuh"

constexpr int K_BLOCKS = divide_up(COLUMNS, K_BLOCK);
// The warps that share a token.
constexpr int CONVERTERS = WARPS / TOKENS;

// The block's part of the input, with a width that the compiler knows.
INLINE Input with_constant_width(Input input) {
  input.columns = input.prologue.columns = SPLITS * COLUMNS;
  input.rows += my_split() * COLUMNS;
  if (NORMED) input.norm_weight += my_split() * COLUMNS;
  return input;
}

// The token whose activations this warp helps to convert.
INLINE int my_token() { return TOKENS == 1 ? 0 : threadIdx.x / 32 / CONVERTERS; }

INLINE float sum_of_converters(const float* of_warps, int token) {
  float sum = 0;
  UNROLL for (int part = 0; part < SPLITS * CONVERTERS; part++) {
    sum += of_warps[first_slot(token) * CONVERTERS + part];
  }
  return sum;
}

// The RMS norm's factor, which the epilogue applies.
INLINE float norm_factor(const Input& input, int token) {
  return NORMED ? input.norm_factor(sum_of_converters(partial_squares(), token)) : 1;
}

// Computes that token's post-norm, of which the warp has BATCH K blocks. One block stores it.
INLINE void post_norm(const Input& input, int row, float4 (&x)[BATCH][2]) {
  auto column_of = [&](int i) {
    return (u32(warp_id()) % CONVERTERS + i / 2 * CONVERTERS) * K_BLOCK + i % 2 * 128 +
           lane_id() * 4;
  };
  NormOperands operands[2 * BATCH];
  float scale = input.prologue.load_scale();
  float squared = 0;
  UNROLL for (int i = 0; i < 2 * BATCH; i++) {
    operands[i] = load_operands<POST_NORM>(input.prologue, row, column_of(i));
    squared += squares_of(operands[i].input);
  }
  // The partial sums are not in use yet.
  squared = warp_reduce(squared, Sum());
  if (lane_id() == 0) partial_products(0)[threadIdx.x / 32] = squared;
  __syncthreads();
  float factor = input.prologue.factor(sum_of_converters(partial_products(0), my_token()));
  UNROLL for (int i = 0; i < 2 * BATCH; i++) {
    x[i / 2][i % 2] = operands[i].result(factor, scale);
    if (blockIdx.x == 0) store_result(input, row, column_of(i), x[i / 2][i % 2]);
  }
}

// Converts `segments` consecutive rows of `input`, from `first_row`, into that token's operand B.
// Each is multiplied by its routing weight, if there are any. BATCH K blocks are loaded together.
// With a POST_NORM, that is all of the warp's. `meanwhile` runs once, while the first are in
// flight.
template <class Format, bool BEFORE_AWAIT = false, class Meanwhile>
INLINE void convert(const Input& input, int first_row, int segments, const float* routing_weights,
                    Meanwhile meanwhile) {
  int lane = lane_id();
  u32 converter = u32(warp_id()) % CONVERTERS;
  int token = my_token();
  float squared = 0;
  int end = PROLOGUE == POST_NORM ? CONVERTERS : segments * K_BLOCKS;
  UNROLL_BY(1) for (int round = 0; round < end; round += BATCH * CONVERTERS) {
    int base = round + converter;
    float4 x[BATCH][2], norm_weight[BATCH][2];
    float routing_weight[BATCH];
    if constexpr (PROLOGUE == POST_NORM) post_norm(input, first_row, x);
    UNROLL for (int i = 0; i < BATCH; i++) {
      int k_block = base + i * CONVERTERS;
      int segment = segments == 1 ? 0 : min(k_block / K_BLOCKS, segments - 1);
      routing_weight[i] = routing_weights ? routing_weights[segment] : 1;
      UNROLL for (int half = 0; half < 2; half++) {
        int column = (k_block - segment * K_BLOCKS) * K_BLOCK + half * 128 + lane * 4;
        if (PROLOGUE == GATE_ONLY) {
          x[i][half] = load_gated(input, first_row, column);
        } else if (PROLOGUE == NO_NORM) {
          x[i][half] = load4<ALIGNED, BEFORE_AWAIT ? FROM_L2 : ORDINARY>(
              input.row(first_row + segment), column, COLUMNS);
        }
        if (NORMED) {
          norm_weight[i][half] = load4<ALIGNED>(input.norm_weight, column, COLUMNS);
        }
      }
    }
    if (round == 0) meanwhile();
    UNROLL for (int i = 0; i < BATCH; i++) {
      int k_block = base + i * CONVERTERS;
      if (k_block >= segments * K_BLOCKS) break;
      if (NORMED) {
        squared += squares_of(x[i][0]) + squares_of(x[i][1]);
        x[i][0] = x[i][0] * norm_weight[i][0];
        x[i][1] = x[i][1] * norm_weight[i][1];
      }
      float absmax = fmaxf(absmax_of(x[i][0]), absmax_of(x[i][1]));
      RangeScale range(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(absmax))));
      if (lane == 0) {
        in_shared<float>(BLOCK_SCALES_AT)[k_block * TOKENS + token] =
            range.down * routing_weight[i];
      }
      UNROLL for (int half = 0; half < 2; half++) {
        // Operand B is ordered like a tile's column factors: word `pair` of reader `lane % 4`.
        int tile = k_block * 4 + half * 2 + lane / 16;
        int pair = lane % 16 / 2;
        int reader = lane % 2 * 2;
        u32* words = in_shared<u32>(OPERANDS_AT + token * OPERAND_STRIDE) + tile * 32;
        float4 four = x[i][half];
        if constexpr (Format::BY_OCTETS) {
          reinterpret_cast<uint2*>(words)[lane % 16] =
              range.halves({four.x, four.z, four.y, four.w});
        } else {
          uint2 halves = range.halves(four);
          words[pair / 4 * 16 + reader * 4 + pair % 4] = halves.x;
          words[pair / 4 * 16 + reader * 4 + pair % 4 + 4] = halves.y;
        }
      }
    }
  }
  if (NORMED) {
    squared = warp_reduce(squared, Sum());
    if (lane == 0) deliver<CONVERTERS>(partial_squares() + converter, token, squared);
  }
}
