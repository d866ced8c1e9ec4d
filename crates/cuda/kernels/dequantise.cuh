// Dequantises weights, in the layout of src/layout.rs, into tensor-core fragments.
//
// An integer code masked into an f16's mantissa is the subnormal `code * 2^-24`. Scales are stored
// multiplied by a large power of two, so that one f16 FMA turns two such subnormals into two
// weights. A per-row f32 factor, applied to the accumulator, removes the remaining power of two.
//
// In a tile, a lane holds two `row`s, and for each of them eight `pair`s of adjacent columns.
#pragma once
#include "common.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int TILE_COLUMNS = 64;
constexpr float SUBNORMAL = 0x1p-24f;
constexpr u32 ONES = 0x3c003c00;

// `__byte_perm` would mask its selector once more, and so could not replicate a byte's sign.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// The N words that belong to one of READERS readers. Readers interleave in units of 16 bytes, so
// that their loads coalesce.
template <int N, int READERS>
struct Words {
  static constexpr int BYTES = 4 * N * READERS;
  u32 at[N ? N : 1];

  INLINE Words(const u8* plane, int reader) {
    if constexpr (N == 1) {
      at[0] = reinterpret_cast<const u32*>(plane)[reader];
    }
    if constexpr (N == 2) {
      uint2 words = reinterpret_cast<const uint2*>(plane)[reader];
      at[0] = words.x;
      at[1] = words.y;
    }
    if constexpr (N >= 4) {
      UNROLL for (int i = 0; i < N; i += 4) {
        uint4 words = reinterpret_cast<const uint4*>(plane)[i / 4 * READERS + reader];
        at[i] = words.x;
        at[i + 1] = words.y;
        at[i + 2] = words.z;
        at[i + 3] = words.w;
      }
    }
  }
};

// ---- Codes. `of(pair, row)` gives two as 16-bit integers, multiplied by LIFT in row 1. ----

INLINE u32 spread_bytes(u32 bytes, int row) {
  return row ? __byte_perm(bytes, 0, 0x4341) : bytes & 0x00ff00ff;
}

// Row 1's bit field lies a nibble above row 0's. Leaving it there saves a shift, and makes its
// codes 16 times too large, which the scale corrects.
template <int BITS, int TO>
INLINE u32 field(const u32* words, int pair, int row) {
  int byte = pair / (4 / BITS);
  int from = byte % 2 * 8 + pair % (4 / BITS) * BITS;
  u32 word = words[byte / 2];
  return (from >= TO ? word >> (from - TO) : word << (TO - from)) & ((1u << BITS) - 1) * 0x10001
                                                                        << (TO + 4 * row);
}

template <int LOW_BITS, int HIGH_BITS, int ZERO_CODE>
struct Integers {
  static constexpr int BYTES = 128 * (LOW_BITS + HIGH_BITS);
  static constexpr int ZERO = ZERO_CODE;
  static constexpr int LIFT = LOW_BITS < 8 ? 16 : 1;
  Words<LOW_BITS, 32> low;
  Words<HIGH_BITS, 32> high;

  INLINE Integers(const u8* tile, int lane) : low(tile, lane), high(tile + low.BYTES, lane) {}

  INLINE u32 of(int pair, int row) const {
    if constexpr (LOW_BITS == 8) {
      return spread_bytes(low.at[pair], row);
    } else if constexpr (HIGH_BITS == 0) {
      return field<LOW_BITS, 0>(low.at, pair, row);
    } else {
      return field<LOW_BITS, 0>(low.at, pair, row) | field<HIGH_BITS, LOW_BITS>(high.at, pair, row);
    }
  }
};

// One bit for -1 or 1, which is read as 0 or 2.
struct Signs {
  static constexpr int BYTES = 128;
  static constexpr int ZERO = 1;
  static constexpr int LIFT = 16;
  Words<1, 32> bits;

  INLINE Signs(const u8* tile, int lane) : bits(tile, lane) {}
  INLINE u32 of(int pair, int row) const { return field<1, 1>(bits.at, pair, row); }
};

// Codes that index a codebook. The four words hold its 16 values as bytes, each biased by 128.
template <u32 T0, u32 T1, u32 T2, u32 T3>
struct Table {
  static constexpr int BYTES = 512;
  static constexpr int ZERO = 128;
  static constexpr int LIFT = 1;
  Words<4, 32> indices;

  INLINE Table(const u8* tile, int lane) : indices(tile, lane) {}

  // A pair's four indices are gathered into one half of a word. Their low three bits select a byte
  // from each half of the codebook, and their top bit chooses between the two.
  INLINE u32 of(int pair, int row) const {
    u32 word = __byte_perm(indices.at[pair / 2], 0, 0x3120);
    u32 entries = (word & 0x77777777) >> pair % 2 * 16;
    u32 halves = (word >> 1 & 0x44444444 | 0x32103210) >> pair % 2 * 16;
    return spread_bytes(permute(permute(T0, T1, entries), permute(T2, T3, entries), halves), row);
  }
};

// The 4-bit floats of MXFP4 and NVFP4. With its sign at bit 15 and its other bits at 11 to 9, an
// E2M1 code is an f16 of 2^-14 times its value. A byte has row 0's code in just that pattern, and
// in the gaps row 1's: its sign at bit 0, and its other bits at 6 to 4.
struct E2M1 {
  static constexpr int BYTES = 512;
  Words<4, 32> words;

  INLINE E2M1(const u8* tile, int lane) : words(tile, lane) {}

  // Two codes as f16.
  INLINE u32 halves(int pair, int row) const {
    u32 word = words.at[pair / 2];
    if (row) word = word << 7 & 0x80808080 | word >> 3 & 0x7f7f7f7f;
    return (pair % 2 ? word : word << 8) & 0x8e008e00;
  }
};

// The 8-bit floats of FP8. A word has two pairs of one row, interleaved, which makes it part of an
// FP8 operand A as it is. With its sign at bit 15 and its other bits at 13 to 7, an E4M3 code is an
// f16 of 2^-8 times its value.
struct E4M3 {
  static constexpr int BYTES = 1024;
  Words<8, 32> words;

  INLINE E4M3(const u8* tile, int lane) : words(tile, lane) {}

  // Two codes as f16.
  INLINE u32 halves(int pair, int row) const {
    u32 word = words.at[pair / 2 * 2 + row];
    return pair % 2 ? word & 0x80008000 | word >> 1 & 0x3f803f80
                    : word << 8 & 0x80008000 | word << 7 & 0x3f803f80;
  }
};

// ---- Scales. `scales` and `offsets` give both rows' as f16, ready for the FMA. ----

template <int LIFT>
constexpr u32 UNLIFT = LIFT == 16 ? 0x2c003c00 : ONES;

// An f16 scale, and perhaps an offset, for each group of columns.
template <int GROUP_COLUMNS, bool WITH_OFFSET>
struct Halves {
  static constexpr int GROUP = GROUP_COLUMNS;
  static constexpr int HEADER_BYTES = 0;
  static constexpr int WORDS = TILE_COLUMNS / GROUP;
  static constexpr bool OFFSET = WITH_OFFSET;
  Words<OFFSET ? 2 * WORDS : WORDS, 8> words;
  static constexpr int BYTES = decltype(words)::BYTES;

  INLINE Halves(const u8*, const u8* plane, int rows) : words(plane, rows) {}
  template <int LIFT>
  INLINE u32 scales(int group) const {
    return LIFT == 1 ? words.at[group] : multiply2(words.at[group], UNLIFT<LIFT>);
  }
  INLINE u32 offsets(int group) const { return multiply2(words.at[WORDS + group], 0x00010001); }
  INLINE float scale(int group, int row) const { return unpack(words.at[group], row); }
  INLINE float offset(int group, int row) const { return unpack(words.at[WORDS + group], row); }
};

// The scales of `Floats`, then a byte for each row's zero point in each group.
template <class Floats>
struct ZeroPoints : Floats {
  static constexpr int COUNT = TILE_COLUMNS / Floats::GROUP;
  static constexpr int BYTES = Floats::BYTES + STRIP_ROWS * COUNT;
  static constexpr bool OFFSET = true;
  Words<COUNT / 2, 8> zeros;

  INLINE ZeroPoints(const u8* chunk, const u8* plane, int rows)
      : Floats(chunk, plane, rows), zeros(plane + Floats::BYTES, rows) {
    if (COUNT == 1) zeros.at[0] = reinterpret_cast<const u16*>(plane + Floats::BYTES)[rows];
  }
  INLINE u32 offsets(int group) const {
    // With a sign as its high byte, a zero point is a subnormal like the codes, but negative.
    u32 negated = __byte_perm(zeros.at[group / 2], 0x80, group % 2 ? 0x4342 : 0x4140);
    return multiply2(negated, Floats::template scales<1>(group));
  }
  INLINE float offset(int group, int row) const {
    int zero = zeros.at[group / 2] >> (group % 2 * 16 + 8 * row) & 255;
    return -zero * Floats::scale(group, row);
  }
};

// Groups of two tiles. A chunk's header has the `Fields` of its two groups in turn.
template <class Fields>
struct WideGroups : Fields {
  static constexpr int HEADER_BYTES = 2 * Fields::BYTES;

  INLINE WideGroups(const u8* header, const u8*, int rows) : Fields(header, header, rows) {}
};

// A byte for every 16 columns, which is bits 14 to 7 of an f16 scale.
struct Minifloats {
  static constexpr int GROUP = 16;
  static constexpr int HEADER_BYTES = 0;
  Words<2, 8> bytes;

  INLINE Minifloats(const u8*, const u8* plane, int rows) : bytes(plane, rows) {}
  template <int LIFT>
  INLINE u32 scales(int group) const {
    u32 word = bytes.at[group / 2];
    return (group % 2 ? word >> 1 : word << 7) & 0x7f807f80;
  }
  INLINE float scale(int group, int row) const { return unpack(scales<1>(group), row); }
};

// An f32 scale for the whole chunk, in its header.
struct ChunkSingles {
  static constexpr int GROUP = TILE_COLUMNS;
  static constexpr int HEADER_BYTES = 64;
  Words<2, 8> words;

  INLINE ChunkSingles(const u8* chunk, const u8*, int rows) : words(chunk, rows) {}
  template <int LIFT>
  INLINE u32 scales(int) const {
    return pack(scale(0, 0), scale(0, 1) / LIFT);
  }
  INLINE float scale(int, int row) const { return __uint_as_float(words.at[row]); }
};

// An f32 scale, and perhaps an offset, for each group of columns.
template <int GROUP_COLUMNS, bool WITH_OFFSET>
struct Singles {
  static constexpr int GROUP = GROUP_COLUMNS;
  static constexpr int HEADER_BYTES = 0;
  static constexpr int WORDS = 2 * TILE_COLUMNS / GROUP;
  static constexpr bool OFFSET = WITH_OFFSET;
  Words<OFFSET ? 2 * WORDS : WORDS, 8> words;
  static constexpr int BYTES = decltype(words)::BYTES;

  INLINE Singles(const u8*, const u8* plane, int rows) : words(plane, rows) {}
  template <int LIFT>
  INLINE u32 scales(int group) const {
    return pack(scale(group, 0), scale(group, 1) / LIFT);
  }
  INLINE u32 offsets(int group) const {
    return pack(offset(group, 0) * SUBNORMAL, offset(group, 1) * SUBNORMAL);
  }
  INLINE float scale(int group, int row) const {
    return __uint_as_float(words.at[2 * group + row]);
  }
  INLINE float offset(int group, int row) const {
    return __uint_as_float(words.at[WORDS + 2 * group + row]);
  }
};

// Two-level scales, as in the K-quants: the chunk's header has an f16 per row, and the tile has a
// byte per group. Scale bytes are biased by 128.
template <int GROUP_COLUMNS, bool WITH_OFFSET>
struct Nested {
  static constexpr int GROUP = GROUP_COLUMNS;
  static constexpr int HEADER_BYTES = WITH_OFFSET ? 64 : 32;
  static constexpr int WORDS = 32 / GROUP;
  static constexpr bool OFFSET = WITH_OFFSET;
  Words<OFFSET ? 2 : 1, 8> header;
  Words<OFFSET ? 2 * WORDS : WORDS, 8> bytes;

  INLINE Nested(const u8* chunk, const u8* plane, int rows)
      : header(chunk, rows), bytes(plane, rows) {}
  template <int LIFT>
  INLINE u32 scales(int group) const {
    // With 0x64 as its high byte, a byte is the f16 1024 + byte. One FMA subtracts 1152 and divides
    // row 1 by LIFT.
    u32 biased = __byte_perm(bytes.at[group / 2], 0x64646464, group % 2 ? 0x4341 : 0x4240);
    return multiply2(fma2(biased, UNLIFT<LIFT>, LIFT == 16 ? 0xd480e480 : 0xe480e480),
                     header.at[0]);
  }
  INLINE u32 offsets(int group) const {
    return multiply2(spread_bytes(bytes.at[WORDS + group / 2], group % 2), header.at[1]);
  }
  INLINE int byte(int first_word, int group, int row) const {
    return bytes.at[first_word + group / 2] >> (group % 2 * 8 + 16 * row) & 255;
  }
  INLINE float scale(int group, int row) const {
    return unpack(header.at[0], row) * (byte(0, group, row) - 128);
  }
  INLINE float offset(int group, int row) const {
    return unpack(header.at[1], row) * byte(WORDS, group, row);
  }
};

// No scales besides the row factor.
struct Unit {
  static constexpr int GROUP = TILE_COLUMNS;
  static constexpr int HEADER_BYTES = 0;
  static constexpr bool OFFSET = false;

  INLINE Unit(const u8*, const u8*, int) {}
  template <int LIFT>
  INLINE u32 scales(int) const {
    return UNLIFT<LIFT>;
  }
  INLINE float scale(int, int) const { return 1; }
};

// ---- A lane's weights in one tile. `fast` gives two as f16, `exact` one as f32. ----

template <class Codes, class Scales>
struct Quantised {
  static constexpr int HEADER_BYTES = Scales::HEADER_BYTES;
  Codes codes;
  Scales scales;

  INLINE Quantised(const u8* chunk, const u8* tile, int lane)
      : codes(tile, lane), scales(chunk, tile + Codes::BYTES, lane / 4) {}

  INLINE u32 fast(int pair, int row) const {
    constexpr u32 MINUS_ZERO = 0x80008000 | Codes::ZERO | Codes::ZERO * Codes::LIFT << 16;
    int group = pair * 8 / Scales::GROUP;
    u32 scale = scales.template scales<Codes::LIFT>(group);
    u32 offset;
    if constexpr (Scales::OFFSET) {
      offset = scales.offsets(group);
    } else {
      offset = multiply2(scale, MINUS_ZERO);
    }
    return fma2(codes.of(pair, row), broadcast(scale, row), broadcast(offset, row));
  }

  INLINE float exact(int pair, int row, int column) const {
    static_assert(!Scales::OFFSET || Codes::ZERO == 0,
                  "an offset takes the place of the zero code");
    int group = pair * 8 / Scales::GROUP;
    int code = codes.of(pair, row) >> 16 * column & 0xffff;
    float weight = scales.scale(group, row) * ((row ? code / Codes::LIFT : code) - Codes::ZERO);
    if constexpr (Scales::OFFSET) {
      weight += scales.offset(group, row);
    }
    return weight * SUBNORMAL;
  }
};

template <class Scales>
constexpr bool IS_UNIT = false;
template <>
constexpr bool IS_UNIT<Unit> = true;

// The same for codes that are floats themselves.
template <class Codes, class Scales>
struct SmallFloats {
  static constexpr int HEADER_BYTES = Scales::HEADER_BYTES;
  Codes codes;
  Scales scales;

  INLINE SmallFloats(const u8* chunk, const u8* tile, int lane)
      : codes(tile, lane), scales(chunk, tile + Codes::BYTES, lane / 4) {}

  INLINE u32 fast(int pair, int row) const {
    if constexpr (IS_UNIT<Scales>) return codes.halves(pair, row);
    u32 scale = scales.template scales<1>(pair * 8 / Scales::GROUP);
    return multiply2(codes.halves(pair, row), broadcast(scale, row));
  }

  INLINE float exact(int pair, int row, int column) const {
    return unpack(codes.halves(pair, row), column) * scales.scale(pair * 8 / Scales::GROUP, row);
  }
};

// A tile of f16 is in the order in which `wgmma` reads shared memory: core matrices of 8 rows by 8
// columns, first those of the lanes' row 0 and then those of row 1. A lane has one word of each.
struct HalfTile {
  static constexpr int HEADER_BYTES = 0;
  static constexpr int CORE_BYTES = 128;
  static constexpr int BYTES = 16 * CORE_BYTES;
  u32 words[2][8];

  static INLINE int word_at(int pair, int row, int lane) { return (8 * row + pair) * 32 + lane; }

  INLINE HalfTile(const u8*, const u8* tile, int lane) {
    UNROLL for (int i = 0; i < 16; i++) {
      words[i % 2][i / 2] = reinterpret_cast<const u32*>(tile)[word_at(i / 2, i % 2, lane)];
    }
  }

  INLINE u32 fast(int pair, int row) const { return words[row][pair]; }
  INLINE float exact(int pair, int row, int column) const {
    return unpack(words[row][pair], column);
  }
};

struct SingleTile {
  static constexpr int HEADER_BYTES = 0;
  Words<32, 32> words;

  INLINE SingleTile(const u8*, const u8* tile, int lane) : words(tile, lane) {}

  INLINE u32 fast(int pair, int row) const {
    return pack(exact(pair, row, 0), exact(pair, row, 1));
  }
  INLINE float exact(int pair, int row, int column) const {
    return __uint_as_float(words.at[4 * pair + 2 * row + column]);
  }
};

// How much later the header of a chunk's last two tiles starts than that of its first two.
template <class Weights>
constexpr int HEADER_STEP = 0;
template <class Codes, class Fields>
constexpr int HEADER_STEP<Quantised<Codes, WideGroups<Fields>>> = Fields::BYTES;

// The type stands for a format. A value holds a lane's weights in one tile, with their column
// factors if the format has any.
template <class Weights, int CHUNK_TILES, int TILE_BYTES, bool WITH_COLUMN_FACTORS>
struct Codec {
  static constexpr bool BY_OCTETS = false;
  static constexpr int TILES = CHUNK_TILES;
  static constexpr int CHUNK_BYTES = Weights::HEADER_BYTES + TILES * TILE_BYTES;
  static constexpr int FACTOR_BYTES = WITH_COLUMN_FACTORS ? TILES * 2 * TILE_COLUMNS : 0;
  Weights weights;
  Words<WITH_COLUMN_FACTORS ? 8 : 0, 4> factors;

  INLINE Codec(const u8* chunk, const u8* chunk_factors, int tile, int lane)
      : weights(chunk + (tile < 2 ? 0 : HEADER_STEP<Weights>),
                chunk + Weights::HEADER_BYTES + tile * TILE_BYTES, lane),
        factors(chunk_factors + tile * 2 * TILE_COLUMNS, lane % 4) {}

  // Only a GridCodec has anything to prepare.
  static INLINE void prepare() {}

  // The fragment of operand A for the 16 columns from 16 * step.
  INLINE void fragment(int step, u32 (&a)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      int pair = 2 * step + i / 2;
      a[i] = weights.fast(pair, i % 2);
      if constexpr (WITH_COLUMN_FACTORS) {
        a[i] = multiply2(a[i], factors.at[pair]);
      }
    }
  }

  INLINE float exact(int pair, int row, int column) const {
    if constexpr (WITH_COLUMN_FACTORS) {
      return weights.exact(pair, row, column) * unpack(factors.at[pair], column);
    } else {
      return weights.exact(pair, row, column);
    }
  }
};
