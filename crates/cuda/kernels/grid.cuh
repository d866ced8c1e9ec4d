// Dequantises weights whose codes index a grid. A strip is the host's panel (quant/src/panels.rs),
// but for its prescaled scales, and a chunk is a superblock.
//
// An entry has four or eight columns, and a lane needs two of every eight. So lanes work in twos:
// each looks up the four columns that both need, for one of their two rows, and they swap halves.
// A matvec orders its own operand B, so there a lane takes whole octets of columns instead.
#pragma once
#include "dequantise.cuh"

// `Grid` comes from src/grids.rs. Its `words` have a byte for each magnitude if it is SIGNED, and
// are otherwise the host's entries.
template <class Grid, int GROUP>
struct GridCodec {
  // The vectors of 16 words in a chunk's header, and then for each 32 columns.
  static constexpr int HIGH_AT = 1 + 32 / GROUP;
  static constexpr int HEADER = HIGH_AT + Grid::HIGH_BITS * Grid::LOOKUPS;
  static constexpr int BODY = Grid::LOOKUPS + Grid::SIGNED;
  static constexpr bool BY_OCTETS = true;
  static constexpr int TILES = 4;
  static constexpr int CHUNK_BYTES = 64 * (HEADER + 2 * TILES * BODY);
  static constexpr int FACTOR_BYTES = 0;

  const u32* chunk;
  int tile, lane;
  // For each half of the tile, and the row and the columns that this lane looks up: the low and the
  // high bytes of four indices, and their signs.
  u32 low[2], high[2], signs[2];
  // For both rows: the chunk's scale as f16, and the factors of this tile's groups.
  u32 scale, factors;

  static INLINE u32* shared_words() {
    __shared__ __align__(16) u32 words[Grid::IN_SHARED ? Grid::WORDS : 1];
    return words;
  }

  // Every thread of a block must call this before any of them asks for a `fragment`.
  static INLINE void prepare() {
    if constexpr (Grid::IN_SHARED) {
      const uint4* from = reinterpret_cast<const uint4*>(Grid::words());
      for (int i = threadIdx.x; i < Grid::WORDS / 4; i += blockDim.x) {
        reinterpret_cast<uint4*>(shared_words())[i] = __ldg(from + i);
      }
      __syncthreads();
    }
  }

  INLINE GridCodec(const u8* start, const u8*, int tile, int lane)
      : chunk(reinterpret_cast<const u32*>(start)), tile(tile), lane(lane) {
    int row = lane / 4 * 2 + lane % 2;
    UNROLL for (int half = 0; half < 2; half++) {
      low[half] = low_bytes(row, half);
      high[half] = high_bytes(row, half);
      signs[half] = sign_bits(row, half) << (4 - 4 * quad());
    }
    Words<2, 8> scales(start, lane / 4);
    scale = pack(__uint_as_float(scales.at[0]), __uint_as_float(scales.at[1]));
    int group = tile * (TILE_COLUMNS / GROUP);
    Words<2, 8> both(start + 64 * (1 + group / 8), lane / 4);
    factors = __byte_perm(both.at[0] >> group % 8 * 4, both.at[1] >> group % 8 * 4, 0x5410);
  }

  // Whether this lane's columns are among the first four of every eight, or the last.
  INLINE int quad() const { return lane >> 1 & 1; }
  INLINE int lookup() const { return Grid::LOOKUPS == 2 ? quad() : 0; }

  INLINE u32 low_bytes(int row, int half) const {
    return chunk[16 * (HEADER + (2 * tile + half) * BODY + lookup()) + row];
  }

  INLINE u32 high_bytes(int row, int half) const {
    u32 bytes = 0;
    UNROLL for (int bit = 0; bit < Grid::HIGH_BITS; bit++) {
      u32 plane = chunk[16 * (HIGH_AT + bit * Grid::LOOKUPS + lookup()) + row];
      bytes |= (plane >> (2 * tile + half) & 0x01010101) << bit;
    }
    return bytes;
  }

  INLINE u32 sign_bits(int row, int half) const {
    return Grid::SIGNED ? chunk[16 * (HEADER + (2 * tile + half + 1) * BODY - 1) + row] : 0;
  }

  // The word of the grid for one of four indices.
  INLINE u32 word_of(u32 low, u32 high, int octet) const {
    // Its upper bytes are copies of a sign bit that is clear.
    u32 index = permute(low, high, 0xcc40 + 0x11 * octet);
    return Grid::SIGNED && Grid::LOOKUPS == 1 ? 2 * index + quad() : index;
  }

  // This lane's four columns of a pair, in its own row: a byte each, of a magnitude under its sign,
  // or of twice a code among other bits.
  INLINE u32 look_up(int pair) const {
    u32 at = word_of(low[pair / 4], high[pair / 4], pair % 4);
    u32 word = Grid::IN_SHARED ? shared_words()[at] : __ldg(Grid::words() + at);
    if (Grid::SIGNED) return word | signs[pair / 4] << (3 - pair % 4) & 0x80808080;
    return __funnelshift_r(word, word, quad() ? 3 : 31);
  }

  // Both rows' scales in one of the tile's groups.
  INLINE u32 scales_of(int group) const {
    // With 0x64 as its high byte, a factor is the f16 1024 + factor. The FMA gives 2 * factor + 1.
    u32 biased = factors >> 4 * group & 0x000f000f | 0x64006400;
    return multiply2(fma2(biased, 0x40004000, 0xe7ffe7ff), scale);
  }

  // Like `fragment`, with the columns in another order. Of each 32, reader `lane % 4` has one
  // octet. An even step takes its columns 0, 2, 1 and 3, and an odd step 4, 6, 5 and 7.
  INLINE void octet_fragment(int step, u32 (&a)[4]) const {
    int half = step / 2;
    int quad = step % 2;
    int octet = lane % 4;
    int lookup = quad % Grid::LOOKUPS;
    u32 scales = scales_of((32 * half + 8 * octet) / GROUP);
    auto word_at = [&](int vector, int row) {
      return Words<2, 8>(reinterpret_cast<const u8*>(chunk + 16 * vector), lane / 4).at[row];
    };
    int body = HEADER + (2 * tile + half) * BODY;
    UNROLL for (int row = 0; row < 2; row++) {
      u32 index = permute(word_at(body + lookup, row), 0, 0x4440 + octet);
      UNROLL for (int bit = 0; bit < Grid::HIGH_BITS; bit++) {
        u32 plane = word_at(HIGH_AT + bit * Grid::LOOKUPS + lookup, row) >> 8 * octet;
        index |= plane << (8 + bit - 2 * tile - half) & 256 << bit;
      }
      const u32* words = Grid::IN_SHARED ? shared_words() : Grid::words();
      constexpr int ENTRY_WORDS = Grid::SIGNED && Grid::LOOKUPS == 1 ? 2 : 1;
      u32 word =
          Words<ENTRY_WORDS, 1>(reinterpret_cast<const u8*>(words), index).at[quad % ENTRY_WORDS];
      UNROLL for (int odd = 0; odd < 2; odd++) {
        if constexpr (Grid::SIGNED) {
          u32 signs = word_at(body + BODY - 1, row) << (3 - octet) << (12 - 8 * odd - 4 * quad);
          a[2 * odd + row] =
              multiply2(spread_bytes(word, odd) | signs & 0x80008000, broadcast(scales, row));
        } else {
          u32 offsets = multiply2(scales, 0x80008000 | Grid::ZERO * 0x10001);
          u32 codes = __funnelshift_r(word, word, 8 * odd + 4 * quad + 31) & 0x001e001e;
          a[2 * odd + row] = fma2(codes, broadcast(scales, row), broadcast(offsets, row));
        }
      }
    }
  }

  // The fragment of operand A for the 16 columns from 16 * step. All lanes must call it.
  INLINE void fragment(int step, u32 (&a)[4]) const {
    u32 mine[2] = {look_up(2 * step), look_up(2 * step + 1)};
    bool odd = lane & 1;
    u32 theirs = __shfl_xor_sync(ALL_LANES, permute(mine[0], mine[1], odd ? 0x5410 : 0x7632), 1);
    u32 scales = scales_of(16 * step / GROUP);
    UNROLL for (int i = 0; i < 4; i++) {
      int row = i % 2;
      // Each byte goes to both bytes of an f16, and the mask keeps one copy's sign.
      u32 from_mine = row ? 0x3322 : 0x1100;
      u32 from_theirs = i / 2 ? 0x7766 : 0x5544;
      u32 bytes = permute(mine[i / 2], theirs, odd == row ? from_mine : from_theirs);
      if constexpr (Grid::SIGNED) {
        a[i] = multiply2(bytes & 0x807f807f, broadcast(scales, row));
      } else {
        u32 offsets = multiply2(scales, 0x80008000 | Grid::ZERO * 0x10001);
        a[i] = fma2(bytes & 0x001e001e, broadcast(scales, row), broadcast(offsets, row));
      }
    }
  }

  INLINE float exact(int pair, int second, int column) const {
    int row = lane / 4 * 2 + second;
    int half = pair / 4;
    u32 word = Grid::words()[word_of(low_bytes(row, half), high_bytes(row, half), pair % 4)];
    int byte_at = 8 * (lane % 2 * 2 + column);
    int value = Grid::SIGNED ? int(word >> byte_at & 0xff)
                             : 2 * int(word >> (byte_at + 4 * quad()) & 15) - Grid::ZERO;
    if (sign_bits(row, half) >> (byte_at + 4 * quad() + pair % 4) & 1) value = -value;
    int factor = factors >> (16 * second + pair * 8 / GROUP * 4) & 15;
    return __uint_as_float(chunk[row]) * ((2 * factor + 1) * value) * SUBNORMAL;
  }
};
