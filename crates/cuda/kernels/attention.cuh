// Shared by the attention kernels: their arguments, the paged KV cache, head norms and RoPE.
//
// An f32 page is [KV head][position][HEAD_DIM]. An f16 page is [KV head][slice][position][SLICE].
// Slices of 64 elements are stored in the 128-byte swizzle that `wgmma` reads, so a plain copy to
// shared memory leaves them ready to use.
//
// Before a head is rounded to f16, it is divided by 2^shift to bring it within f16's range. The
// shift is 0 for ordinary values. In an f16 page, each KV head's slices are followed by one int
// shift per position.
#pragma once
#include "batch.cuh"

struct HeadNorm {
  const float* weight;
  float epsilon;
  int padding;
};

struct Args {
  LaunchHeader launch;  // Its row count is the number of query tiles.
  const QueryTile* query_tiles;
  const u32* pages;
  const float *queries, *keys, *values, *frequencies, *sinks;
  u8 *cached_keys, *cached_values;
  float* output;
  float* partials;
  u32* arrivals;
  HeadNorm query_norm, key_norm;
  float magnitude, scale;
  int window;  // The sliding window, or 0 for none.
  int state_group;
  float value_epsilon;
  int padding;

  INLINE int first_visible(int position) const {
    return window ? max(0, position + 1 - window) : 0;
  }
  INLINE const u32* table(const QueryTile& query_tile) const {
    return pages + query_tile.tables.first + state_group * query_tile.tables.length;
  }
  INLINE const float* query(u64 row, int head) const {
    return queries + (row * QUERY_HEADS + head) * (OUTPUT_GATE ? 2 : 1) * HEAD_DIM;
  }
  // With OUTPUT_GATE, the logits of the sigmoids that multiply a head's result.
  INLINE const float* gate(u64 row, int head) const { return query(row, head) + HEAD_DIM; }
};

constexpr int GROUP = QUERY_HEADS / KV_HEADS;
// A warp has registers for the results of 256 elements. Each half of a wider head gets blocks of
// its own, which compute the same scores and read only their VALUE_DIM elements of each value.
constexpr int VALUE_PARTS = HEAD_DIM / VALUE_DIM;
constexpr float LOG2_E = 1.442695041f;

// The offset of one head vector in an f32 KV cache, in elements.
INLINE u64 cache_offset(u32 page, int kv_head, int position) {
  return ((u64(page) * KV_HEADS + kv_head) * PAGE_TOKENS + u32(position) % PAGE_TOKENS) * HEAD_DIM;
}

// Byte offsets in an f16 KV cache: of one KV head's part of a page, and of its shifts.
INLINE u64 halves_offset(u32 page, int kv_head) {
  return (u64(page) * KV_HEADS + kv_head) * (PAGE_TOKENS * (2 * HEAD_DIM + 4));
}
INLINE u64 shifts_offset(u32 page, int kv_head) {
  return halves_offset(page, kv_head) + PAGE_TOKENS * 2 * HEAD_DIM;
}

INLINE float shift_factor(int shift) { return __int_as_float((127 + shift) << 23); }

constexpr int SLICE = HEAD_DIM % 64 ? HEAD_DIM : 64;

// The index of one f16 element, from the start of its KV head's part of the page.
INLINE u32 half_offset(u32 position, u32 element) {
  u32 line = position % PAGE_TOKENS;
  u32 swizzle = SLICE == 64 ? line % 8 * 8 : 0;
  return (element / SLICE * PAGE_TOKENS + line) * SLICE + (element % SLICE ^ swizzle);
}

// One head vector, spread over a warp. A lane holds pairs of elements that RoPE rotates together.
struct Head {
  static constexpr int PAIRS = divide_up(HEAD_DIM / 2, 32);
  float2 pairs[PAIRS];

  template <class Visit>
  static INLINE void for_each_pair(Visit visit) {
    UNROLL for (int p = 0; p < PAIRS; p++) {
      if (HEAD_DIM % 64 == 0 || p * 32 + lane_id() < HEAD_DIM / 2) visit(p, p * 32 + lane_id());
    }
  }

  static INLINE Head load(const float* from) {
    Head head = {};
    for_each_pair([&](int p, int i) { head.pairs[p] = {from[i], from[i + HEAD_DIM / 2]}; });
    return head;
  }

  // Loads a query, a key or a norm weight. With partial RoPE only the first ROTATED pairs rotate,
  // and the other elements are paired among themselves. That permutes the head, which leaves q·k
  // unchanged because queries and keys are permuted alike.
  static INLINE Head load_rotary(const float* from) {
    Head head = {};
    for_each_pair([&](int p, int i) {
      head.pairs[p] = rotates(i) ? float2{from[i], from[i + ROTATED]}
                                 : float2{from[i + ROTATED], from[i + HEAD_DIM / 2]};
    });
    return head;
  }
  static INLINE bool rotates(int pair) { return ROTATED == HEAD_DIM / 2 || pair < ROTATED; }

  INLINE void store(float* to) const {
    for_each_pair([&](int p, int i) { to[i] = pairs[p].x, to[i + HEAD_DIM / 2] = pairs[p].y; });
  }

  // The shift nearest to 0 that brings the largest element's exponent within the allowed range.
  INLINE int shift() const {
    float absmax = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) {
      absmax = fmaxf(absmax, fmaxf(fabsf(pairs[p].x), fabsf(pairs[p].y)));
    }
    int biased = __reduce_max_sync(ALL_LANES, __float_as_uint(absmax)) >> 23;
    int exponent = biased ? biased - 127 : 0;
    return max(exponent - min(max(exponent, MIN_EXPONENT), MAX_EXPONENT), -MAX_SCALE_EXPONENT);
  }

  // Rounds the head to f16. `index_of(element)` is its index in `to`.
  template <class Place>
  INLINE void store_halves(u16* to, int* shift_to, Place index_of) const {
    int shift = this->shift();
    float factor = shift_factor(-shift);
    for_each_pair([&](int p, int i) {
      u32 halves = pack(pairs[p].x * factor, pairs[p].y * factor);
      to[index_of(i)] = halves;
      to[index_of(i + HEAD_DIM / 2)] = halves >> 16;
    });
    if (lane_id() == 0) *shift_to = shift;
  }

  // Stores one part of VALUE_DIM elements as f16 in shared memory, followed by the head's shift.
  INLINE void store_part(u16* to, int part) const {
    if (VALUE_DIM == HEAD_DIM) return store(to);
    int shift = this->shift();
    for_each_pair([&](int p, int i) {
      to[i] = pack((part ? pairs[p].y : pairs[p].x) * shift_factor(-shift), 0);
    });
    if (lane_id() == 0) *reinterpret_cast<int*>(to + VALUE_DIM) = shift;
  }

  // Stores the head as f16 in shared memory, followed by its shift.
  INLINE void store(u16* to) const {
    store_halves(to, reinterpret_cast<int*>(to + HEAD_DIM), [](int i) { return i; });
  }

  INLINE void write_to_cache(float* cached, u32 page, int kv_head, int position) const {
    store(cached + cache_offset(page, kv_head, position));
  }

  INLINE void write_to_cache(u16* cached, u32 page, int kv_head, int position) const {
    int* shifts = reinterpret_cast<int*>(cached + shifts_offset(page, kv_head) / 2);
    store_halves(cached + halves_offset(page, kv_head) / 2, shifts + u32(position) % PAGE_TOKENS,
                 [&](int i) { return half_offset(position, i); });
  }

  INLINE float dot(const Head& other) const {
    float sum = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) {
      sum += pairs[p].x * other.pairs[p].x + pairs[p].y * other.pairs[p].y;
    }
    return warp_reduce(sum, Sum());
  }

  // With VALUE_NORM, the head under an RMS norm without a weight.
  INLINE Head as_value(const Args& args) const {
    Head head = *this;
    if (!VALUE_NORM) return head;
    float scale = rsqrtf(dot(head) / HEAD_DIM + args.value_epsilon);
    UNROLL for (float2& pair : head.pairs) { pair = {pair.x * scale, pair.y * scale}; }
    return head;
  }
};

// Applies a head's RMS norm, a constant factor and RoPE. The constructor reads only model
// constants, so it may run before `await_inputs`.
struct NormRope {
  float frequencies[Head::PAIRS] = {};
  Head weight = {};
  bool normed;
  float epsilon, magnitude, factor;

  INLINE NormRope(const Args& args, const HeadNorm& norm, float factor)
      : normed(norm.weight), epsilon(norm.epsilon), magnitude(args.magnitude), factor(factor) {
    Head::for_each_pair(
        [&](int p, int i) { frequencies[p] = Head::rotates(i) ? args.frequencies[i] : 0; });
    if (normed) weight = Head::load_rotary(norm.weight);
  }

  INLINE Head operator()(Head head, int position) const {
    return NORM_AFTER_ROPE ? scaled(rotated(head, position)) : rotated(scaled(head), position);
  }

  INLINE Head scaled(Head head) const {
    float scale = normed ? factor * rsqrtf(head.dot(head) / HEAD_DIM + epsilon) : factor;
    UNROLL for (int p = 0; p < Head::PAIRS; p++) {
      head.pairs[p].x *= scale;
      head.pairs[p].y *= scale;
      if (normed) {
        head.pairs[p].x *= weight.pairs[p].x;
        head.pairs[p].y *= weight.pairs[p].y;
      }
    }
    return head;
  }

  INLINE Head rotated(Head head, int position) const {
    UNROLL for (int p = 0; p < Head::PAIRS; p++) {
      if (!Head::rotates(p * 32 + lane_id())) continue;
      float x = head.pairs[p].x * magnitude;
      float y = head.pairs[p].y * magnitude;
      float sin;
      float cos;
      // The fast sine is accurate only near 0, so reduce the angle first, with 2π split in two.
      float angle = __fmul_rn(position, frequencies[p]);
      float turns = rintf(angle * 0.159154943f);
      __sincosf(fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle)), &sin, &cos);
      head.pairs[p] = {x * cos - y * sin, y * cos + x * sin};
    }
    return head;
  }
};
