// A norm of rows, which norm.cu computes, or a GEMM's first kernel as its prologue.
#pragma once
#include "common.cuh"

// RMS_NORM is weight * x / rms(x), POST_NORM is scale * (base + that), and LAYER_NORM is
// weight * (x - mean) / deviation + bias.
enum NormKind { NO_NORM, RMS_NORM, POST_NORM, LAYER_NORM };

struct RowNorm {
  const float *input, *base, *weight, *bias, *scale;  // All but the input may be null.
  float epsilon;
  int columns;  // In a run that is normalised.

  INLINE float load_scale() const { return scale ? *scale : 1; }
  INLINE float factor(float squares) const { return rsqrtf(squares / columns + epsilon); }
};
