// Shared by the attention kernels: their arguments, head norms and RoPE.
#pragma once
#include "batch.cuh"
#include "kv_cache.cuh"
#include "prepack.cuh"

struct HeadNorm {
  const float* weight;
  float epsilon;
  int padding;
};

struct Args {
  LaunchHeader launch;  // Its row count is the number of query tiles.
  const QueryTile* query_tiles;
  const Token* tokens;
  const u32* pages;
  const float *queries, *keys, *values, *frequencies, *axes, *sinks;
  const float *latent_queries, *latent_weight;
  u8 *cached_keys, *cached_values;
  float* output;
  float* partials;
  u32* arrivals;
  HeadNorm query_norm, key_norm;
  float magnitude, scale;
  int window;  // The sliding window, or 0 for none.
  int state_group;
  float value_epsilon;
  int split_stride;  // Floats between the partial results that decode attention adds up.
  Prepack prepack;

  INLINE int first_visible(int position) const {
    return window ? max(0, position + 1 - window) : 0;
  }
  INLINE const u32* table(const QueryTile& query_tile) const {
    return pages + query_tile.tables.first + state_group * query_tile.tables.length;
  }
  INLINE const float* query(u64 row, int head) const {
    return queries + (row * QUERY_HEADS + head) * (OUTPUT_GATE ? 2 : 1) * HEAD_DIM;
  }
  // Writes COUNT pieces of a head's result, which start 16 elements apart.
  template <int COUNT>
  INLINE void store(u32 row, u32 head, u32 element, const Vec<4> (&pieces)[COUNT]) const {
    u32 column = head * HEAD_DIM + element;
    float* to = output + u64(row) * QUERY_HEADS * HEAD_DIM + column;
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (prepack.needs_f32(pieces[i])) Vec<4>::in(to + 16 * i) = pieces[i];
    }
    if (!prepack.panels) return;
    float absmax = 0;
    UNROLL for (int i = 0; i < COUNT; i++) {
      absmax = fmaxf(absmax, prepack.store(row, column + 16 * i, pieces[i]));
    }
    prepack.note(row, column, absmax);
  }
  // With OUTPUT_GATE, the logits of the sigmoids that multiply a head's result.
  INLINE const float* gate(u64 row, int head) const { return query(row, head) + HEAD_DIM; }
};

constexpr int GROUP = QUERY_HEADS / KV_HEADS;
// A warp has registers for the results of 256 elements. Each half of a wider head gets blocks of
// its own, which compute the same scores and read only their VALUE_DIM elements of each value.
// A value's full width is RESULT_DIM, which only in LATENT attention differs from HEAD_DIM.
constexpr int VALUE_PARTS = RESULT_DIM / VALUE_DIM;

// A pair of elements, turned by RoPE.
INLINE float2 turned(float2 pair, float place, float frequency) {
  float sin;
  float cos;
  // The fast sine is accurate only near 0, so reduce the angle first, with 2π split in two.
  float angle = __fmul_rn(place, frequency);
  float turns = rintf(angle * 0.159154943f);
  __sincosf(fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle)), &sin, &cos);
  return {pair.x * cos - pair.y * sin, pair.y * cos + pair.x * sin};
}

// One head vector, spread over a warp. A lane holds pairs of elements that RoPE rotates together.
template <int DIM>
struct HeadOf {
  static constexpr int PAIRS = divide_up(DIM / 2, 32);
  float2 pairs[PAIRS];

  template <class Visit>
  static INLINE void for_each_pair(Visit visit) {
    UNROLL for (int p = 0; p < PAIRS; p++) {
      if (DIM % 64 == 0 || p * 32 + lane_id() < DIM / 2) visit(p, p * 32 + lane_id());
    }
  }

  static INLINE HeadOf load(const float* from) {
    HeadOf head = {};
    for_each_pair([&](int p, int i) { head.pairs[p] = {from[i], from[i + DIM / 2]}; });
    return head;
  }

  // Loads a query, a key or a norm weight. With partial RoPE only the first ROTATED pairs rotate,
  // and the other elements are paired among themselves. That permutes the head, which leaves q·k
  // unchanged because queries and keys are permuted alike.
  static INLINE HeadOf load_rotary(const float* from) {
    HeadOf head = {};
    for_each_pair([&](int p, int i) {
      head.pairs[p] = rotates(i) ? float2{from[i], from[i + ROTATED]}
                                 : float2{from[i + ROTATED], from[i + DIM / 2]};
    });
    return head;
  }
  static INLINE bool rotates(int pair) { return ROTATED == DIM / 2 || pair < ROTATED; }

  INLINE void store(float* to) const {
    for_each_pair([&](int p, int i) { to[i] = pairs[p].x, to[i + DIM / 2] = pairs[p].y; });
  }

  // Rounds the head to f16 or int8, and stores its shift. `index_of(element)` is an index in `to`.
  template <class Element, class Place>
  INLINE void store_rounded(Element* to, void* shift_to, Place index_of) const {
    using Round = Rounding<Element>;
    u32 absmax = 0;
    UNROLL for (float2 pair : pairs) {
      absmax = max(absmax, max(__float_as_uint(fabsf(pair.x)), __float_as_uint(fabsf(pair.y))));
    }
    auto shift = Round::shift(__reduce_max_sync(ALL_LANES, absmax));
    float factor = shift_factor(-shift);
    for_each_pair([&](int p, int i) {
      uint2 rounded = Round::round(pairs[p].x * factor, pairs[p].y * factor);
      to[index_of(Round::place(i))] = rounded.x;
      to[index_of(Round::place(i + DIM / 2))] = rounded.y;
    });
    if (lane_id() == 0) *static_cast<decltype(shift)*>(shift_to) = shift;
  }

  // Stores the rounded head in shared memory, followed by its shift.
  template <class Element>
  INLINE void store_shared(u8* to) const {
    store_rounded(reinterpret_cast<Element*>(to), to + sizeof(Element) * DIM,
                  [](int i) { return i; });
  }

  INLINE void write_to_cache(u8* cache, u32 page, int kv_head, int position) const {
    if constexpr (sizeof(CACHED) == sizeof(float)) {
      store(reinterpret_cast<float*>(cache) + f32_offset<DIM>(page, kv_head, position));
    } else {
      store_rounded(reinterpret_cast<CACHED*>(cache + slices_offset<DIM>(page, kv_head)),
                    cache + shifts_offset<DIM>(page, kv_head) + 4 * (u32(position) % PAGE_TOKENS),
                    [&](int i) { return index_in_page(position, i); });
    }
  }

  INLINE float dot(const HeadOf& other) const {
    float sum = 0;
    UNROLL for (int p = 0; p < PAIRS; p++) {
      sum += pairs[p].x * other.pairs[p].x + pairs[p].y * other.pairs[p].y;
    }
    return warp_reduce(sum, Sum());
  }

  // A normalised Walsh-Hadamard transform, over the longest runs that a power of two allows. It
  // keeps q·k, and spreads a key's outlier channels, which would leave int8 no bits for the rest.
  INLINE HeadOf hadamard() const {
    constexpr int RUN = DIM / 2 & -(DIM / 2);  // In pairs.
    float factor = rsqrtf(2 * RUN);
    HeadOf head;
    UNROLL for (int p = 0; p < PAIRS; p++) {
      float2 pair = {__fmul_rn(pairs[p].x + pairs[p].y, factor),
                     __fmul_rn(pairs[p].x - pairs[p].y, factor)};
      UNROLL for (int distance = 1; distance < min(RUN, 32); distance *= 2) {
        float sign = lane_id() & distance ? -1 : 1;
        pair = {fmaf(sign, pair.x, __shfl_xor_sync(ALL_LANES, pair.x, distance)),
                fmaf(sign, pair.y, __shfl_xor_sync(ALL_LANES, pair.y, distance))};
      }
      head.pairs[p] = pair;
    }
    UNROLL for (int distance = 1; distance < RUN / 32; distance *= 2) {
      UNROLL for (int p = 0; p < PAIRS; p++) {
        if (p & distance) continue;
        float2 a = head.pairs[p];
        float2 b = head.pairs[p + distance];
        head.pairs[p] = {a.x + b.x, a.y + b.y};
        head.pairs[p + distance] = {a.x - b.x, a.y - b.y};
      }
    }
    return head;
  }

  // With VALUE_NORM, the head under an RMS norm, which has a weight if it is a LATENT.
  INLINE HeadOf as_value(const Args& args) const {
    HeadOf head = *this;
    if (!VALUE_NORM) return head;
    float scale = rsqrtf(dot(head) / DIM + args.value_epsilon);
    UNROLL for (float2& pair : head.pairs) { pair = {pair.x * scale, pair.y * scale}; }
    if constexpr (LATENT) {
      HeadOf weight = load(args.latent_weight);
      UNROLL for (int p = 0; p < PAIRS; p++) {
        head.pairs[p].x *= weight.pairs[p].x;
        head.pairs[p].y *= weight.pairs[p].y;
      }
    }
    return head;
  }
};

using Head = HeadOf<HEAD_DIM>;
using ValueHead = HeadOf<RESULT_DIM>;

// Applies a head's RMS norm, a constant factor, RoPE and, for an int8 cache, the Hadamard
// transform. The constructor reads only model constants, so it may run before `await_inputs`.
struct NormRope {
  const Token* tokens;
  float frequencies[Head::PAIRS] = {};
  int axes[Head::PAIRS] = {};  // With ROPE_AXES, which of a token's coordinates turns each pair.
  Head weight = {};
  bool normed, grows;
  float epsilon, magnitude, factor;

  static INLINE NormRope of_queries(const Args& args, float factor) {
    return {args, QUERY_NORM, GROWTH_PERIOD > 0, args.query_norm, factor};
  }
  static INLINE NormRope of_keys(const Args& args) {
    return {args, KEY_NORM, false, args.key_norm, 1};
  }

  INLINE NormRope(const Args& args, bool normed, bool grows, const HeadNorm& norm, float factor)
      : tokens(args.tokens),
        normed(normed),
        grows(grows),
        epsilon(norm.epsilon),
        magnitude(args.magnitude),
        factor(factor) {
    Head::for_each_pair([&](int p, int i) {
      frequencies[p] = Head::rotates(i) ? args.frequencies[i] : 0;
      float axis = ROPE_AXES && Head::rotates(i) ? args.axes[i] : 0;
      axes[p] = axis == 1 || axis == 2 || axis == 3 ? axis : 0;
    });
    if (normed) weight = Head::load_rotary(norm.weight);
  }

  INLINE Head operator()(Head head, u64 row, int position) const {
    head = NORM_AFTER_ROPE ? scaled(rotated(head, row, position), position)
                           : rotated(scaled(head, position), row, position);
    return INT8_CACHE ? head.hadamard() : head;
  }

  INLINE Head scaled(Head head, u32 position) const {
    float scale = normed ? factor * rsqrtf(head.dot(head) / HEAD_DIM + epsilon) : factor;
    if (grows) scale *= 1 + GROWTH_RATE * log1pf(position / max(GROWTH_PERIOD, 1));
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

  INLINE Head rotated(Head head, u64 row, int position) const {
    UNROLL for (int p = 0; p < Head::PAIRS; p++) {
      if (!Head::rotates(p * 32 + lane_id())) continue;
      float place = ROPE_AXES ? __ldg(tokens[row].coordinates + axes[p]) : u32(position);
      float2 pair = {head.pairs[p].x * magnitude, head.pairs[p].y * magnitude};
      head.pairs[p] = turned(pair, place, frequencies[p]);
    }
    return head;
  }
};

// One KV head of one of the step's rows, as the KV cache gets it.
struct NewPosition {
  Head key;
  ValueHead value;

  NewPosition() = default;
  INLINE NewPosition(const Args& args, const NormRope& rotate, u64 row, int head, int position)
      : key(Head::load_rotary(args.keys + (row * KV_HEADS + head) * HEAD_DIM)),
        value(ValueHead::load(args.values + (row * KV_HEADS + head) * RESULT_DIM).as_value(args)) {
    key = rotate(key, row, position);
  }

  INLINE void write(const Args& args, u32 page, int head, int position) const {
    key.write_to_cache(args.cached_keys, page, head, position);
    value.write_to_cache(args.cached_values, page, head, position);
  }
};
