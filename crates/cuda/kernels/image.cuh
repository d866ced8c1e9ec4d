// Images in memory, channels last: f32, or f16 holding HALF_SCALE of their values.
#pragma once
#include "common.cuh"

template <class T> constexpr float STORED = sizeof(T) == 2 ? HALF_SCALE : 1;

INLINE float read(const float* at) { return *at; }
INLINE float read(const u16* at) { return unpack(*at, 0) / HALF_SCALE; }
INLINE void write(float* at, float value) { *at = value; }
INLINE void write(u16* at, float value) { *at = pack(value * HALF_SCALE, 0); }

struct Grid {
  int height, width, channels, images;

  INLINE int pixels() const { return height * width; }
  INLINE u64 at(int image, int y, int x) const { return (u64(image) * pixels() + y * width + x) * channels; }
};

// What a group norm does to one channel: (x - mean) * factor + bias.
struct Affine {
  float mean, factor, bias;
};

struct GroupNorm {
  const float2* statistics;
  const float *gain, *bias;
  float epsilon;
  int groups;

  INLINE Affine of(const Grid& grid, int image, int channel) const {
    float2 moments = statistics[image * groups + channel / (grid.channels / groups)];
    return {moments.x, gain[channel] * rsqrtf(moments.y + epsilon), bias[channel]};
  }
};

// Part of one channel: how many values, their mean, and their squared distances from it.
struct __align__(16) Moments {
  float count, mean, squares;
};

// Sums distances from one of the values, so that a large mean does not drown a small spread.
struct MomentSums {
  float pivot, sum = 0, squares = 0;

  INLINE void add(float value) { sum += value - pivot, squares += (value - pivot) * (value - pivot); }
  INLINE Moments of(float count) const { return {count, pivot + sum / count, squares - sum * sum / count}; }
};
