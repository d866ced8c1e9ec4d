// The split-K reduction and epilogue of a GEMM whose kernel wrote raw sums: adds SPLITS partial
// results and the bias, then applies EPILOGUE. blockIdx.y selects the output.
#pragma once
#include "common.cuh"

struct Operand {
  const float* partials;
  const float* bias;
  float* output;
  u64 width;
};

struct Reduction {
  Operand operands[MAX_PROJECTIONS];
  const float* residual;
  const float* column_scales;  // If not null, they take the place of `branch_scale`.
  u64 split_stride;
  float branch_scale;  // For SOFTCAP, the cap.
  int top_k;           // GEMM rows per token: 1 unless the op is experts.

  template <int N>
  INLINE Vec<N> reduce(int index, u64 at, u64 column, Vec<N> delta) const {
    const Operand& operand = operands[index];
    Vec<N> bias = operand.bias ? Vec<N>::in(operand.bias + column) : Vec<N>{};
    // This order gives the bits of a matmul that applies its own epilogue.
    Vec<N> sum = Vec<N>::in(operand.partials + at);
    UNROLL for (int split = 1; split < SPLITS; split++) {
      sum += Vec<N>::in(operand.partials + split * split_stride + at);
    }
    sum += bias;
    sum += delta;
    return sum;
  }

  // The LoRA deltas are added to this block's operand and, for GATE, to the up projection.
  template <int N>
  INLINE Vec<N> result(u64 at, u64 up_at, u64 column, Vec<N> first_delta = {},
                       Vec<N> second_delta = {}) const {
    Vec<N> y = reduce(blockIdx.y, at, column, first_delta);
    Vec<N> second;
    if (EPILOGUE == GATE) second = reduce(1, up_at, column, second_delta);
    if (EPILOGUE == ADD) second = Vec<N>::in(residual + at);
    UNROLL for (int i = 0; i < N; i++) {
      if (EPILOGUE == GATE) y.at[i] = gated(y.at[i], second.at[i]);
      if (EPILOGUE == SOFTCAP && isfinite(y.at[i])) y.at[i] = softcapped(y.at[i], branch_scale);
      if (EPILOGUE == ACTIVATE) y.at[i] = gated(y.at[i], 1);
      if (EPILOGUE != ADD) continue;
      y.at[i] = second.at[i] + (column_scales ? column_scales[column + i] : branch_scale) * y.at[i];
    }
    return y;
  }
};
