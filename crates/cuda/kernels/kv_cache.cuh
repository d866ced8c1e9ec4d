// The layout of the paged KV cache, whose elements are CACHED: float, u16 for f16, or u8 for int8.
//
// An f32 page is [KV head][position][HEAD_DIM]. The others are [KV head][slice][position][SLICE].
// f16 slices of 64 elements are stored in the 128-byte swizzle that `wgmma` reads, so a plain copy
// to shared memory leaves them ready to use.
//
// Before a head is rounded, it is divided by 2^shift. For f16 the shift is an int, and 0 for
// ordinary values. For int8 it is the float that makes the largest element ±127. In a page, each KV
// head's slices are followed by one shift per position.
#pragma once
#include "common.cuh"

constexpr bool INT8_CACHE = sizeof(CACHED) == 1;
constexpr int SLICE = INT8_CACHE || HEAD_DIM % 64 ? HEAD_DIM : 64;

// The offset of one head vector in an f32 KV cache, in elements.
template <int DIM = HEAD_DIM>
INLINE u64 f32_offset(u32 page, int kv_head, int position) {
  return ((u64(page) * KV_HEADS + kv_head) * PAGE_TOKENS + u32(position) % PAGE_TOKENS) * DIM;
}

// Byte offsets in any other KV cache: of one KV head's slices in a page, and of its shifts.
template <int DIM = HEAD_DIM>
INLINE u64 slices_offset(u32 page, int kv_head) {
  return (u64(page) * KV_HEADS + kv_head) * (PAGE_TOKENS * (sizeof(CACHED) * DIM + 4));
}
template <int DIM = HEAD_DIM>
INLINE u64 shifts_offset(u32 page, int kv_head) {
  return slices_offset<DIM>(page, kv_head) + PAGE_TOKENS * sizeof(CACHED) * DIM;
}

// What the index of an element in its slice is XORed with.
INLINE u32 swizzle_of(u32 position) { return SLICE == 64 && !INT8_CACHE ? position % 8 * 8 : 0; }

// The index of one element, from the start of its KV head's slices.
INLINE u32 index_in_page(u32 position, u32 element) {
  u32 line = position % PAGE_TOKENS;
  return (element / SLICE * PAGE_TOKENS + line) * SLICE + (element % SLICE ^ swizzle_of(line));
}

INLINE float shift_factor(int shift) { return __int_as_float((127 + shift) << 23); }
INLINE float shift_factor(float shift) { return fast_exp2(shift); }

// How a head is rounded to one type of element. `absmax` has the bits of its largest magnitude.
template <class Element>
struct Rounding {
  using Shift = int;

  // The shift nearest to 0 that brings the largest element's exponent within the allowed range.
  static INLINE Shift shift(u32 absmax) {
    int exponent = absmax >> 23 ? int(absmax >> 23) - 127 : 0;
    return max(exponent - min(max(exponent, MIN_EXPONENT), MAX_EXPONENT), -MAX_SCALE_EXPONENT);
  }
  static INLINE uint2 round(float first, float second) {
    u32 halves = pack(first, second);
    return {halves, halves >> 16};
  }
  static INLINE u32 place(u32 element) { return element; }
};

// An int8 is stored plus 128. In each run of 16, the first 8 elements take the even bytes and the
// others the odd ones, so that `ldmatrix` and `widen` together give a tensor core's operand B.
template <>
struct Rounding<u8> {
  using Shift = float;

  // Comparing the bits keeps a NaN.
  static INLINE Shift shift(u32 absmax) {
    u32 least = __float_as_uint(127 * shift_factor(-MAX_SCALE_EXPONENT));
    return __log2f(__uint_as_float(max(absmax, least)) * (1.f / 127));
  }
  static INLINE uint2 round(float first, float second) {
    return {u32(__float2int_rn(first) + 128), u32(__float2int_rn(second) + 128)};
  }
  static INLINE u32 place(u32 element) { return element & ~15 | element % 8 * 2 | element / 8 % 2; }

  // A word's even or odd bytes as two f16. With 0x64 above it, a byte is the f16 1024 + byte.
  static INLINE u32 widen(u32 bytes, int odd) {
    constexpr u32 ONE = 0x3c003c00;
    constexpr u32 MINUS_1152 = 0xe480e480;
    return fma2(__byte_perm(bytes, 0x64646464, odd ? 0x4341 : 0x4240), ONE, MINUS_1152);
  }
};
