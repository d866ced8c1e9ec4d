// Shared by the GEMM kernels (matvec and matmul): their arguments, the dispatch on weight format,
// and the conversion of activations to f16.
#pragma once
#include "lora.cuh"
#include "norm.cuh"
#include "weights.cuh"

constexpr int K_BLOCK = 256;

struct Projection {
  Matrix matrix;
  const float* bias;
  float* output;
  LoraFactors lora_factors;  // For kernels that add the LoRA delta themselves.
  int first_block, blocks;   // Its range of the grid.

  INLINE float bias_of(int row, int expert = 0) const {
    return bias ? __ldg(bias + expert * matrix.rows + min(row, matrix.rows - 1)) : 0;
  }
};

struct Projections {
  Projection each[MAX_PROJECTIONS];
  const float* residual;       // For ADD.
  const float* column_scales;  // If not null, they take the place of `branch_scale`.
  float branch_scale;
  int columns;

  INLINE float scale_of(int column) const {
    return column_scales ? column_scales[column] : branch_scale;
  }

  INLINE int index_of(int block) const {
    int index = 0;
    UNROLL for (int i = 1; i < MAX_PROJECTIONS; i++) { index += block >= each[i].first_block; }
    return index;
  }
};

template <class T>
struct Tag {
  using Type = T;
};
template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// Calls `body` with the format of one projection. Projections of one format share their code.
template <class A, class B, class C, class D, class Body>
INLINE void with_format(int projection, Body body) {
  if constexpr (!SAME<B, A>) {
    if (projection == 1 || (SAME<C, B> && projection == 2) || (SAME<D, B> && projection == 3)) {
      return body(Tag<B>());
    }
  }
  if constexpr (!SAME<C, A> && !SAME<C, B>) {
    if (projection == 2 || (SAME<D, C> && projection == 3)) return body(Tag<C>());
  }
  if constexpr (!SAME<D, A> && !SAME<D, B> && !SAME<D, C>) {
    if (projection == 3) return body(Tag<D>());
  }
  body(Tag<A>());
}

// Four elements of a prologue's operands. The addend is a post-norm's base, or a LayerNorm's bias.
struct NormOperands {
  float4 input, addend, weight;

  INLINE float4 result(float factor, float scale) const {
    return {scale * (addend.x + weight.x * input.x * factor),
            scale * (addend.y + weight.y * input.y * factor),
            scale * (addend.z + weight.z * input.z * factor),
            scale * (addend.w + weight.w * input.w * factor)};
  }
};

// Rows of activations, and the RMS norm to apply to them if `norm_weight` is not null. With a
// PROLOGUE, the rows are the result of that norm, and the kernel writes them unless `rows` is null.
struct Input {
  float* rows;
  const float* norm_weight;
  const float* row_weights;  // If not null, a factor for each row.
  RowNorm prologue;
  float epsilon;
  int columns;

  INLINE const float* row(int index) const { return rows + u64(index) * columns; }
  // A block brings the norms' weights into L2, which it may do before `await_inputs`.
  INLINE void prefetch_weights() const {
    UNROLL_BY(1) for (int at = 32 * threadIdx.x; at < columns; at += 32 * 32 * WARPS) {
      if (norm_weight) prefetch_line(norm_weight + at);
      if (prologue.weight) prefetch_line(prologue.weight + at);
    }
  }
  INLINE float norm_factor(float squares) const {
    return norm_weight ? rsqrtf(squares * (1.f / columns) + epsilon) : 1;
  }
};

// How a load of activations uses the caches.
enum Access {
  ORDINARY,
  FROM_L2,     // Before `await_inputs`, L1 may hold older values than an earlier kernel wrote.
  LAST_USE,    // It should not evict what is still to be read.
  SHORT_RUNS,  // DRAM is slow in runs of 64 bytes, so L2 fetches the 256 around them.
};

template <Access ACCESS, class T>
INLINE T load_with(const T* from) {
  if constexpr (ACCESS == SHORT_RUNS && SAME<T, float4>) {
    float4 x;
    asm volatile("ld.global.L2::256B.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                 : "l"(from));
    return x;
  }
  return ACCESS == FROM_L2 ? __ldcg(from) : ACCESS == LAST_USE ? __ldcs(from) : *from;
}

// Loads four consecutive activations, with zeros past the end of the row.
template <bool VECTORISED, Access ACCESS = ORDINARY>
INLINE float4 load4(const float* row, int column, int columns) {
  auto load = [](auto from) { return load_with<ACCESS>(from); };
  if (VECTORISED) {
    return column < columns ? load(reinterpret_cast<const float4*>(row + column)) : float4{};
  }
  auto at = [&](int i) { return column + i < columns ? load(row + column + i) : 0; };
  return {at(0), at(1), at(2), at(3)};
}

template <NormKind KIND>
INLINE NormOperands load_operands(const RowNorm& norm, u64 row, int column) {
  auto load = [&](const float* from) { return load4<true>(from, column, norm.columns); };
  float4 input = load(norm.input + row * norm.columns);
  if (KIND == POST_NORM) return {input, load(norm.base + row * norm.columns), load(norm.weight)};
  return {input, norm.bias ? load(norm.bias) : float4{},
          norm.weight ? load(norm.weight) : float4{1, 1, 1, 1}};
}

// Four elements of a GATE_ONLY prologue, with zeros past the end of the row.
INLINE float4 load_gated(const Input& input, u64 row, int column) {
  auto load = [&](const float* from) {
    return load4<true>(from + row * input.columns, column, input.columns);
  };
  float4 gate = load(input.prologue.input);
  float4 up = input.prologue.base ? load(input.prologue.base) : float4{1, 1, 1, 1};
  return column < input.columns ? float4{gated(gate.x, up.x), gated(gate.y, up.y),
                                         gated(gate.z, up.z), gated(gate.w, up.w)}
                                : float4{};
}

INLINE void store_result(const Input& input, u64 row, int column, float4 four) {
  if (input.rows && column < input.columns) {
    *reinterpret_cast<float4*>(input.rows + row * input.columns + column) = four;
  }
}

INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float squares_of(float4 a) { return a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w; }
INLINE float absmax_of(float4 a) {
  return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w)));
}

// Scales by the power of two that puts `absmax` just under 2^15, since real activations can exceed
// f16's range. `up` is that factor and `down` its inverse.
struct RangeScale {
  float up, down;

  INLINE RangeScale(float absmax) {
    u32 exponent = max(__float_as_uint(absmax) >> 23, 15u);
    up = __uint_as_float((268 - exponent) << 23);
    down = __uint_as_float((exponent - 14) << 23);
  }
  INLINE uint2 halves(float4 a) const {
    return {pack(a.x * up, a.y * up), pack(a.z * up, a.w * up)};
  }
};
