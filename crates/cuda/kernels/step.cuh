// The records that the host writes for each step (src/step.rs). They are older than every kernel.
#pragma once
#include "common.cuh"

// Consecutive rows of one sequence.
struct Span {
  int row, rows, position;
  int tables[2];  // Where its pages start, for full and for sliding layers.
};

struct Output {
  int row, target;
  float temperature;
  u32 top_k;
  float top_p, min_p;
  u32 seed;
  u32 biases_at, bias_count, mask_at;  // In words from the record's start. A mask at 0 is none.
  u32 ranked;
};

struct Bias {
  u32 token;
  float amount;
};
