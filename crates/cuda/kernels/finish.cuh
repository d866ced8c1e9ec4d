// What is left to do of a product whose kernel wrote bare sums: SPLITS of them to add up, a bias, and
// the TAIL. blockIdx.y is one of up to three outputs.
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
  float branch_scale;
  int picks;  // Rows for each token.

  INLINE float total(int index, u64 at, u64 column) const {
    const Operand& operand = operands[index];
    float sum = operand.bias ? operand.bias[column] : 0;
    UNROLL for (int split = 0; split < SPLITS; split++) sum += operand.partials[split * split_stride + at];
    return sum;
  }

  // One element of the output. The terms are added to the first operand and to a gate's second.
  INLINE float result(u64 at, u64 column, float first_term = 0, float second_term = 0) const {
    float y = total(blockIdx.y, at, column) + first_term;
    if (TAIL == GATE) y = gated(y, total(1, at, column) + second_term);
    if (TAIL == ADD) y = base[at] + branch_scale * y;
    return y;
  }
};
