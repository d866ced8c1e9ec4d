// An RMS norm that may end a residual branch: scale * (base + norm(branch)). rms_norm.cu computes
// it, or a GEMM's first kernel as its prologue.
#pragma once
#include "common.cuh"

struct PostNorm {
  const float *branch, *base, *weight, *scale;
  float epsilon;
  int columns;  // In a run that is normalised.

  INLINE float load_scale() const { return scale ? *scale : 1; }
  INLINE float factor(float squares) const { return rsqrtf(squares / columns + epsilon); }
};
