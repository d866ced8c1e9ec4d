// What the attention kernels share: their arguments, the paged cache, and RoPE.
//
// A page of f32 is [key head][position][DIM]. One of f16 is [key head][slice][position][SLICE], and
// a slice of 64 is in the 128-byte swizzle that `wgmma` reads, so that a plain copy brings it there.
//
// Before a head is rounded to f16 it is divided by 2^shift, to bring it within f16's range. Ordinary
// heads have a shift of 0. In a page, each key head's slices are followed by an int for each position.
#pragma once
#include "batch.cuh"

struct HeadNorm {
  const float* gain;
  float epsilon;
  int padding;
};

struct Args {
  Launch launch;  // Its rows are the spans.
  const Span* spans;
  const u32* pages;
  const float *queries, *keys, *values, *frequencies;
  u8 *cached_keys, *cached_values;
  float* output;
  float* partials;
  u32* arrivals;
  HeadNorm query_norm, key_norm;
  float magnitude, scale;
  int window;  // 0 for none.
  int state_group;

  INLINE int first_visible(int position) const { return window ? max(0, position + 1 - window) : 0; }
  INLINE const u32* table(const Span& span) const { return pages + span.tables.first + state_group * span.tables.length; }
};

constexpr int GROUP = QUERY_HEADS / KEY_HEADS;
constexpr float LOG2_E = 1.442695041f;

// In elements, from the start of a cache of f32.
INLINE u64 cache_offset(u32 page, int key_head, int position) {
  return ((u64(page) * KEY_HEADS + key_head) * PAGE_TOKENS + u32(position) % PAGE_TOKENS) * DIM;
}

// In bytes, from the start of a cache of f16: one key head's part of a page, and its shifts.
INLINE u64 halves_offset(u32 page, int key_head) {
  return (u64(page) * KEY_HEADS + key_head) * (PAGE_TOKENS * (2 * DIM + 4));
}
INLINE u64 shifts_offset(u32 page, int key_head) { return halves_offset(page, key_head) + PAGE_TOKENS * 2 * DIM; }

INLINE float shift_factor(int shift) { return __int_as_float((127 + shift) << 23); }

constexpr int SLICE = DIM % 64 ? DIM : 64;

// Of one element in a cache of f16, from the start of its key head's part of the page.
INLINE u32 half_offset(u32 position, u32 element) {
  u32 line = position % PAGE_TOKENS, swizzle = SLICE == 64 ? line % 8 * 8 : 0;
  return (element / SLICE * PAGE_TOKENS + line) * SLICE + (element % SLICE ^ swizzle);
}

// One head across a warp. A lane holds elements i and i + DIM / 2, which rotate together.
struct Head {
  static constexpr int PAIRS = divide_up(DIM / 2, 32);
  float2 pairs[PAIRS];

  template <class Visit> static INLINE void for_each_pair(Visit visit) {
    UNROLL for (int p = 0; p < PAIRS; p++)
      if (DIM % 64 == 0 || p * 32 + lane_id() < DIM / 2) visit(p, p * 32 + lane_id());
  }

  static INLINE Head load(const float* from) {
    Head head = {};
    for_each_pair([&](int p, int i) { head.pairs[p] = {from[i], from[i + DIM / 2]}; });
    return head;
  }

  // A query, a key or their gain, of which only the first ROTATED pairs rotate. The other elements
  // are paired among themselves: scores do not depend on the order that queries and keys share.
  static INLINE Head load_rotary(const float* from) {
    Head head = {};
    for_each_pair([&](int p, int i) {
      head.pairs[p] = rotates(i) ? float2{from[i], from[i + ROTATED]} : float2{from[i + ROTATED], from[i + DIM / 2]};
    });
    return head;
  }
  static INLINE bool rotates(int pair) { return ROTATED == DIM / 2 || pair < ROTATED; }

  INLINE void store(float* to) const {
    for_each_pair([&](int p, int i) { to[i] = pairs[p].x, to[i + DIM / 2] = pairs[p].y; });
  }

  // The least shift that brings the largest element's exponent within the allowed range.
  INLINE int shift() const {
    float peak = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) peak = fmaxf(peak, fmaxf(fabsf(pairs[p].x), fabsf(pairs[p].y)));
    int biased = __reduce_max_sync(ALL_LANES, __float_as_uint(peak)) >> 23;
    int exponent = biased ? biased - 127 : 0;
    return max(exponent - min(max(exponent, MIN_EXPONENT), MAX_EXPONENT), -MAX_BOOST);
  }

  // Rounds the head to f16. `place(element)` is its index in `to`.
  template <class Place> INLINE void store_halves(u16* to, int* shift_to, Place place) const {
    int shift = this->shift();
    float factor = shift_factor(-shift);
    for_each_pair([&](int p, int i) {
      u32 halves = pack(pairs[p].x * factor, pairs[p].y * factor);
      to[place(i)] = halves;
      to[place(i + DIM / 2)] = halves >> 16;
    });
    if (lane_id() == 0) *shift_to = shift;
  }

  // To shared memory, where the shift follows the elements.
  INLINE void store(u16* to) const {
    store_halves(to, reinterpret_cast<int*>(to + DIM), [](int i) { return i; });
  }

  INLINE void cache(float* cached, u32 page, int key_head, int position) const {
    store(cached + cache_offset(page, key_head, position));
  }

  INLINE void cache(u16* cached, u32 page, int key_head, int position) const {
    int* shifts = reinterpret_cast<int*>(cached + shifts_offset(page, key_head) / 2);
    store_halves(cached + halves_offset(page, key_head) / 2, shifts + u32(position) % PAGE_TOKENS,
                 [&](int i) { return half_offset(position, i); });
  }

  INLINE float dot(const Head& other) const {
    float sum = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) sum += pairs[p].x * other.pairs[p].x + pairs[p].y * other.pairs[p].y;
    return across_lanes(sum, Sum());
  }
};

// A head norm and RoPE. Making one reads only constants, so it can come before the wait.
struct Rotation {
  float frequencies[Head::PAIRS] = {};
  Head gain = {};
  bool normed;
  float epsilon, magnitude, factor;

  INLINE Rotation(const Args& args, const HeadNorm& norm, float factor)
      : normed(norm.gain), epsilon(norm.epsilon), magnitude(args.magnitude), factor(factor) {
    Head::for_each_pair([&](int p, int i) { frequencies[p] = Head::rotates(i) ? args.frequencies[i] : 0; });
    if (normed) gain = Head::load_rotary(norm.gain);
  }

  INLINE Head operator()(Head head, int position) const {
    return NORMS_LAST ? scaled(rotated(head, position)) : rotated(scaled(head), position);
  }

  INLINE Head scaled(Head head) const {
    float whole = normed ? factor * rsqrtf(head.dot(head) / DIM + epsilon) : factor;
    UNROLL for (int p = 0; p < Head::PAIRS; p++) {
      head.pairs[p].x *= whole, head.pairs[p].y *= whole;
      if (normed) head.pairs[p].x *= gain.pairs[p].x, head.pairs[p].y *= gain.pairs[p].y;
    }
    return head;
  }

  INLINE Head rotated(Head head, int position) const {
    UNROLL for (int p = 0; p < Head::PAIRS; p++) {
      if (!Head::rotates(p * 32 + lane_id())) continue;
      float x = head.pairs[p].x * magnitude, y = head.pairs[p].y * magnitude, sin, cos;
      // The fast sine is only good near 0, so take whole turns off first, with 2π in two parts.
      float angle = __fmul_rn(position, frequencies[p]), turns = rintf(angle * 0.159154943f);
      __sincosf(fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle)), &sin, &cos);
      head.pairs[p] = {x * cos - y * sin, y * cos + x * sin};
    }
    return head;
  }
};
