// What is left to do of a product whose kernel wrote bare sums: SPLITS of them to add up, a bias, and
// the EPILOGUE. blockIdx.y is one of up to three outputs.
#pragma once
#include "common.cuh"

struct Operand {
  const float* partials;
  const float* bias;
  float* output;
  u64 width;
};

struct Unfinished {
  Operand operands[3];
  const float* base;
  u64 split_stride;
  float branch_scale;  // Or the softcap.
  int picks;  // Rows for each token.

  template <int N> INLINE Run<N> total(int index, u64 at, u64 column, Run<N> sum) const {
    const Operand& operand = operands[index];
    if (operand.bias) sum += Run<N>::in(operand.bias + column);
    UNROLL for (int split = 0; split < SPLITS; split++) sum += Run<N>::in(operand.partials + split * split_stride + at);
    return sum;
  }

  // The terms are added to the first operand and to a gate's second.
  template <int N> INLINE Run<N> result(u64 at, u64 column, Run<N> first_term = {}, Run<N> second_term = {}) const {
    Run<N> y = total(blockIdx.y, at, column, first_term), second;
    if (EPILOGUE == GATE) second = total(1, at, column, second_term);
    if (EPILOGUE == ADD) second = Run<N>::in(base + at);
    UNROLL for (int i = 0; i < N; i++) {
      if (EPILOGUE == GATE) y.at[i] = gated(y.at[i], second.at[i]);
      if (EPILOGUE == SOFTCAP && isfinite(y.at[i])) y.at[i] = softcapped(y.at[i], branch_scale);
      if (EPILOGUE == ADD) y.at[i] = second.at[i] + branch_scale * y.at[i];
    }
    return y;
  }
};
