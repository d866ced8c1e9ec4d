// Images in memory are NHWC: either f32, or f16 multiplied by HALF_SCALE.
#pragma once
#include "common.cuh"

template <class T>
constexpr float STORED = sizeof(T) == 2 ? HALF_SCALE : 1;

INLINE float read(const float* at) { return *at; }
INLINE float read(const u16* at) { return unpack(*at, 0) / HALF_SCALE; }
INLINE void write(float* at, float value) { *at = value; }
INLINE void write(u16* at, float value) { *at = pack(value * HALF_SCALE, 0); }

struct ImageShape {
  int height, width, channels, images;

  INLINE int pixels() const { return height * width; }
  INLINE u64 at(int image, int y, int x) const {
    return (u64(image) * pixels() + y * width + x) * channels;
  }
};

// What a group norm does to one channel: (x - mean) * factor + bias.
struct Affine {
  float mean, factor, bias;
};

struct GroupNorm {
  const float2* statistics;
  const float *weight, *bias;
  float epsilon;
  int groups;

  INLINE Affine of(const ImageShape& grid, int image, int channel) const {
    float2 moments = statistics[image * groups + channel / (grid.channels / groups)];
    return {moments.x, weight[channel] * rsqrtf(moments.y + epsilon), bias[channel]};
  }
};

// The statistics of part of one channel: the count, the mean, and the sum of squared deviations.
struct __align__(16) Moments {
  float count, mean, squares;
};

// Sums deviations from a pivot, one of the values, to avoid cancellation when the mean is large.
struct MomentSums {
  float pivot;
  float sum = 0;
  float squares = 0;

  INLINE void add(float value) {
    sum += value - pivot;
    squares += (value - pivot) * (value - pivot);
  }
  INLINE Moments of(float count) const {
    return {count, pivot + sum / count, squares - sum * sum / count};
  }
};
