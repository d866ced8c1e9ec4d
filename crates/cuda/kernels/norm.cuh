// A norm of rows, which norm.cu computes, or a GEMM's first kernel as its prologue.
#pragma once
#include "common.cuh"

// RMS_NORM is weight * x / rms(x), POST_NORM is scale * (base + that), and LAYER_NORM is
// weight * (x - mean) / deviation + bias. GATED_NORM is the RMS norm of x * silu(base), with a
// weight as wide as the row. GATE_ONLY, a matvec's prologue, is activation(x), times any base.
enum NormKind { NO_NORM, RMS_NORM, POST_NORM, LAYER_NORM, GATED_NORM, GATE_ONLY };

struct RowNorm {
  const float *input, *base, *weight, *bias, *scale;  // All but the input may be null.
  float epsilon;
  int columns;  // In a run that is normalised.
  u64 kind;     // For the host. Kernels are compiled for one kind.

  INLINE float load_scale() const { return scale ? *scale : 1; }
  INLINE float factor(float squares) const { return rsqrtf(squares / columns + epsilon); }

  // Returns the factor that normalises a run, which a LayerNorm first centres. `for_each` visits
  // this thread's elements, with whether they exist, and `total` adds over the run's threads.
  template <NormKind KIND, class ForEach, class Total>
  INLINE float centre_and_measure(ForEach for_each, Total total) const {
    if (KIND == LAYER_NORM) {
      float sum = 0;
      for_each([&](float element, bool) { sum += element; });
      float mean = total(sum) / columns;
      for_each([&](float& element, bool exists) { element = exists ? element - mean : 0; });
    }
    float squares = 0;
    for_each([&](float element, bool) { squares += element * element; });
    return factor(total(squares));
  }
};
