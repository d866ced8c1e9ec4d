// What the kernels of a linear op share: its arguments, its formats and its f16 operands.
#pragma once
#include "low_rank.cuh"
#include "weights.cuh"

struct Projection {
  Matrix matrix;
  const float* bias;
  float* output;
  LowRank low_rank;         // Only the matvec kernels add its term themselves.
  int first_block, blocks;  // Its share of the grid.

  INLINE float bias_of(int row) const { return bias ? __ldg(bias + min(row, matrix.rows - 1)) : 0; }
};

// The start of each strip of a weight that a later kernel reads. Between two kernels memory would
// idle for microseconds, so the first asks for these when it has asked for the last of its own.
struct Upcoming {
  const u8* strips;
  u32 strip_bytes, count;
  u64 bytes;  // Of each strip.
};

struct Projections {
  Projection each[3];
  const float* base;  // For ADD.
  float branch_scale;
  int columns;
  Upcoming upcoming[3];

  INLINE int index_of(int block) const { return (block >= each[1].first_block) + (block >= each[2].first_block); }
};

// A lane's share of the upcoming weights. It is found before the wait, off the critical path.
struct Prefetch {
  const u8* from = nullptr;
  u32 bytes = 0;

  INLINE Prefetch(const Projections& projections) {
    if (!HOPPER) return;
    u32 warps = gridDim.x * gridDim.y * gridDim.z * WARPS;
    u32 warp = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * WARPS + threadIdx.x / 32;
    u32 strip = lane_id() * warps + warp;
    UNROLL for (const Upcoming& next : projections.upcoming) {
      if (strip < next.count) from = next.strips + u64(strip) * next.strip_bytes, bytes = next.bytes;
      strip -= next.count;
    }
    asm volatile("" : "+l"(from), "+r"(bytes));
  }

  INLINE void issue() const {
    if constexpr (HOPPER) {
      if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(evict_first()));
      __syncwarp();
    }
  }
};

template <class T> struct Tag { using Type = T; };
template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// Calls `body` with the format of one projection. Projections of one format share their code.
template <class A, class B, class C, class Body> INLINE void with_format(int projection, Body body) {
  if constexpr (!SAME<B, A>) {
    if (projection == 1 || (SAME<C, B> && projection == 2)) return body(Tag<B>());
  }
  if constexpr (!SAME<C, A> && !SAME<C, B>) {
    if (projection == 2) return body(Tag<C>());
  }
  body(Tag<A>());
}

// Rows of activations, and the norm to apply to them if `gain` is set.
struct Input {
  const float* rows;
  const float* gain;
  float epsilon;
  int columns;

  INLINE const float* row(int index) const { return rows + u64(index) * columns; }
  INLINE float norm_factor(float squares) const { return gain ? rsqrtf(squares / columns + epsilon) : 1; }
};

// Four neighbouring activations; zeros past the row's end.
template <bool WHOLE_FOURS> INLINE float4 load4(const float* row, int column, int columns) {
  if (WHOLE_FOURS) return column < columns ? *reinterpret_cast<const float4*>(row + column) : float4{};
  auto at = [&](int i) { return column + i < columns ? row[column + i] : 0; };
  return {at(0), at(1), at(2), at(3)};
}

INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float squares_of(float4 a) { return a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w; }
INLINE float peak_of(float4 a) { return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w))); }

// The power of two that puts a peak just under 2^15. Real activations lie outside f16's range.
struct Fit {
  float up, down;

  INLINE Fit(float peak) {
    u32 exponent = max(__float_as_uint(peak) >> 23, 15u);
    up = __uint_as_float((268 - exponent) << 23), down = __uint_as_float((exponent - 14) << 23);
  }
  INLINE uint2 halves(float4 a) const { return {pack(a.x * up, a.y * up), pack(a.z * up, a.w * up)}; }
};
