// Rewrites a streamed weight from the host's layout (quant/src/panels.rs) to this back end's
// (src/layout.rs). It does on the card what src/repack.rs does for a resident weight.
//
// A block turns one panel into one strip. It first finds each row's prescale. Each thread then
// gathers whole words of the strip.
#include "dequantise.cuh"

struct Args {
  const u8* panels;
  u8* matrices;
  u64 matrix_bytes, row_factors_at;
  u32 panel_bytes, strip_bytes;
  u32 first_strip;  // That of the first panel, counted through the whole stack.
  u32 strips;       // In one matrix.
  int columns;
  int superblock_tiles;  // Tiles of 32 columns that share a float scale.
};

// What KIND may be: floats, FP8, codes with these scales, or indices into a grid.
enum Kind { F32, F16, BF16, FP8, HALF, SINGLE, MINIFLOAT, NESTED, GROUPED, GRID };

constexpr bool IS_FLOATS = KIND <= BF16;
constexpr int ROW_SCALE_BYTES = KIND == GROUPED ? 64 : 0;
constexpr int BITS = LOW_WIDTH + HIGH_WIDTH;
constexpr int FIELDS = HAS_OFFSET ? 2 : 1;
constexpr int GROUP_COLUMNS = 32 / GROUPS;
constexpr int CHUNK_WORDS = HEADER_WORDS + TILES_IN_CHUNK * TILE_WORDS;
constexpr int FACTOR_BYTES = KIND == NESTED || KIND == MINIFLOAT ? 16 * GROUPS * FIELDS : 0;

INLINE float from_half(u16 bits) { return unpack(bits, 0); }

// Reads a panel. Anything past its last column is 0.
struct Panel {
  const u8* start;
  int columns, superblock_tiles;

  // Groups of 16 with float scales each have a header of their own.
  static constexpr int HEADERS = KIND == SINGLE || KIND == GROUPED ? GROUPS : 1;
  static constexpr int HEADER_BYTES = HEADERS * 16 * (SCALE_BYTES * FIELDS + HAS_ZERO_POINTS);
  static constexpr int PANEL_TILE_BYTES = FACTOR_BYTES + 64 * BITS;

  INLINE int tiles() const { return KIND == NESTED ? 8 : superblock_tiles; }

  INLINE const u8* superblock(int column) const {
    int bytes = HEADER_BYTES + (KIND == FP8 ? 0 : tiles() * PANEL_TILE_BYTES);
    return start + ROW_SCALE_BYTES + column / 32 / tiles() * bytes;
  }

  INLINE const u8* header_at(int column) const {
    return superblock(column) + column / GROUP_COLUMNS % HEADERS * (HEADER_BYTES / HEADERS);
  }

  INLINE const u8* tile(int column) const {
    return superblock(column) + HEADER_BYTES + column / 32 % tiles() * PANEL_TILE_BYTES;
  }

  INLINE float weight(int row, int column) const {
    if (column >= columns) return 0;
    if (KIND == F32) return reinterpret_cast<const float*>(start)[16 * column + row];
    u16 bits = reinterpret_cast<const u16*>(start)[16 * column + row];
    return KIND == F16 ? from_half(bits) : __uint_as_float(u32(bits) << 16);
  }

  // The float scale (field 0) or offset (field 1) of a column.
  INLINE float header(int field, int row, int column) const {
    if (column >= columns) return 0;
    const u8* at = header_at(column) + SCALE_BYTES * (16 * field + row);
    if (SCALE_BYTES == 4) return *reinterpret_cast<const float*>(at);
    if (SCALE_BYTES == 2) return from_half(*reinterpret_cast<const u16*>(at));
    // 2^(byte - 128), of which the two lowest are subnormal.
    return __uint_as_float(*at < 2 ? 0x200000u << *at : u32(*at - 1) << 23);
  }

  INLINE u32 zero_point(int row, int column) const {
    return column < columns ? header_at(column)[16 * SCALE_BYTES + row] : 0;
  }

  // The byte that multiplies that scale or offset in the column's group.
  INLINE u32 factor(int field, int row, int column) const {
    if (column >= columns) return 0;
    return tile(column)[16 * (column % 32 / GROUP_COLUMNS * FIELDS + field) + row];
  }

  // What the strip stores as a float for the column's group, before the prescale.
  INLINE float stored(int field, int row, int column) const {
    return KIND == MINIFLOAT ? from_half(factor(0, row, column) << 7) : header(field, row, column);
  }

  // The codes of an even column and the next, one in each half of the result.
  INLINE u32 codes(int row, int column) const {
    if (column >= columns) return 0;
    if (KIND == FP8) {
      const u8* quad = superblock(columns - 1) + HEADER_BYTES + column / 4 * 64 + 4 * row;
      return quad[column % 4] | quad[column % 4 + 1] << 16;
    }
    const u8* mine = tile(column) + FACTOR_BYTES + 4 * row + column % 4;
    int quad = column % 32 / 4;
    u32 bytes = 0;
    UNROLL for (int width = 8; width > 0; width /= 2) {
      if (BITS & width) {
        int below = BITS & ~(2 * width - 1);
        u32 plane = *reinterpret_cast<const u16*>(mine + 64 * (below + quad % width));
        bytes |= (plane >> quad / width * width & ((1 << width) - 1) * 0x101) << below;
      }
    }
    return bytes & 0xff | bytes >> 8 << 16;
  }

  // The largest magnitude that must fit in an f16, among every `stride`-th group from `first` on.
  INLINE u32 absmax_bits(int row, int first, int stride) const {
    constexpr int STEP = IS_FLOATS ? 1 : GROUP_COLUMNS;
    u32 largest = 0;
    auto include = [&](float x) { largest = max(largest, __float_as_uint(x) & 0x7fffffff); };
    if (KIND == GRID) {
      for (int chunk = first; 256 * chunk < columns; chunk += stride) {
        include(MAX_GRID_FACTOR * reinterpret_cast<const float*>(start)[chunk * CHUNK_WORDS + row]);
      }
      return largest;
    }
    for (int column = first * STEP; column < columns; column += stride * STEP) {
      float value = IS_FLOATS ? weight(row, column) : stored(0, row, column);
      include(KIND == FP8 ? 2 * value : value);
      if (KIND == NESTED) include(value * static_cast<signed char>(factor(0, row, column)));
      if (HAS_OFFSET) include(stored(1, row, column));
    }
    return largest;
  }
};

// The exponent of the largest power of two that keeps this magnitude within f16's range.
INLINE int prescale_exponent(u32 absmax_bits) {
  if (absmax_bits == 0 || absmax_bits >= 0x7f800000) return 0;
  int exponent = 15 - (int(absmax_bits >> 23) - 127) - ((absmax_bits & 0x7fffff) > 0x7fe000);
  return min(max(exponent, -100), 125);
}

INLINE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// Makes the words of a strip.
struct Repacker {
  Panel panel;
  const float* prescales;

  // Word `index` of a plane of WIDTH bits, which has the bits of each code from SKIPPED on. It is
  // the inverse of `Words`, `HalfTile` and `field` in dequantise.cuh.
  template <int WIDTH, int SKIPPED>
  INLINE u32 plane_word(int first_column, int index) const {
    int lane = WIDTH < 4 ? index / WIDTH : WIDTH == 16 ? index % 32 : index / 4 % 32;
    int word = WIDTH < 4 ? index % WIDTH : WIDTH == 16 ? index / 32 : index / 128 * 4 + index % 4;
    int row = lane / 4 * 2;
    int column = first_column + lane % 4 * 2;
    if constexpr (WIDTH == 32) {
      row += word / 2 % 2;
      return __float_as_uint(panel.weight(row, column + word / 4 * 8 + word % 2) * prescales[row]);
    } else if constexpr (WIDTH == 16) {
      row += word / 8;
      column += word % 8 * 8;
      float prescale = prescales[row];
      return pack(panel.weight(row, column) * prescale, panel.weight(row, column + 1) * prescale);
    } else if constexpr (KIND == FP8) {
      row += word % 2;
      column += word / 2 * 16;
      return panel.codes(row, column) | panel.codes(row, column + 8) << 8;
    } else if constexpr (WIDTH == 8) {
      return panel.codes(row, column + 8 * word) | panel.codes(row + 1, column + 8 * word) << 8;
    } else {
      constexpr int PER_BYTE = 4 / WIDTH;
      u32 bits = 0;
      UNROLL for (int i = 0; i < 4 * PER_BYTE; i++) {
        int second = i % 2;
        int pair = i / 2;
        u32 codes = panel.codes(row + second, column + 8 * (2 * PER_BYTE * word + pair));
        if (IS_E2M1) {
          u32 signs = codes >> 3 & 0x10001;
          u32 magnitudes = codes & 0x70007;
          codes = second ? signs | magnitudes << 4 : signs << 7 | magnitudes << 1;
        } else {
          codes = (codes >> SKIPPED & ((1 << WIDTH) - 1) * 0x10001) << 4 * second;
        }
        bits |= codes << (pair / PER_BYTE * 8 + pair % PER_BYTE * WIDTH);
      }
      return bits;
    }
  }

  // A scale or an offset of a row and the next, as two f16.
  INLINE u32 halves(int field, int row, int column) const {
    return pack(panel.stored(field, row, column) * prescales[row],
                panel.stored(field, row + 1, column) * prescales[row + 1]);
  }

  // A scale or an offset of one row, as an f32.
  INLINE u32 single(int field, int row, int column) const {
    return __float_as_uint(panel.header(field, row, column) * prescales[row]);
  }

  // Word `index` of the zero points of a tile's groups, or of one wider group.
  INLINE u32 zero_point_word(int first_column, int index) const {
    constexpr int COUNT = SCALE_WORDS ? SCALE_WORDS / (KIND == SINGLE ? 2 : 1) : 1;
    u32 bytes = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      int slot = 2 * index + i / 2;
      int column = first_column + slot % COUNT * (TILE_COLUMNS / COUNT);
      bytes |= panel.zero_point(slot / COUNT * 2 + i % 2, column) << 8 * i;
    }
    return bytes;
  }

  // Word `index` of a tile's scales.
  INLINE u32 scale_word(int first_column, int index) const {
    constexpr int WORDS = SCALE_WORDS ? SCALE_WORDS : 1;
    constexpr int RUN = WORDS * FIELDS;
    if (HAS_ZERO_POINTS && index >= 8 * RUN) return zero_point_word(first_column, index - 8 * RUN);
    // `Words` interleaves in units of four.
    int row = RUN < 4 ? index / RUN * 2 : index / 4 % 8 * 2;
    int own = RUN < 4 ? index % RUN : index / 32 * 4 + index % 4;
    int field = own / WORDS;
    int word = own % WORDS;
    if constexpr (KIND == SINGLE || KIND == FP8) {
      return single(field, row + word % 2, first_column + word / 2 * (2 * TILE_COLUMNS / WORDS));
    } else if constexpr (KIND == NESTED) {
      u32 bytes = 0;
      UNROLL for (int i = 0; i < 4; i++) {
        int column = first_column + (2 * word + i % 2) * GROUP_COLUMNS;
        bytes |= panel.factor(field, row + i / 2, column) << 8 * i;
      }
      return field ? bytes : bytes ^ 0x80808080;
    } else if constexpr (KIND == MINIFLOAT) {
      int column = first_column + 32 * word;
      return halves(0, row, column) >> 7 | halves(0, row, column + 16) << 1;
    } else {
      return halves(field, row, first_column + word * (TILE_COLUMNS / WORDS));
    }
  }

  // Word `index` of a chunk's header. With groups of 128, the second one's fields follow the
  // first's.
  INLINE u32 header_word(int first_column, int index) const {
    constexpr bool HAS_SINGLES = KIND == SINGLE || KIND == FP8;
    constexpr int FLOAT_WORDS = (HAS_SINGLES ? 16 : 8) * FIELDS;
    constexpr int GROUP_WORDS = FLOAT_WORDS + 4 * HAS_ZERO_POINTS;
    int column = first_column + index / GROUP_WORDS * 128;
    index %= GROUP_WORDS;
    if (index >= FLOAT_WORDS) return zero_point_word(column, index - FLOAT_WORDS);
    if (!HAS_SINGLES) return halves(index % FIELDS, index / FIELDS * 2, column);
    return single(index / 2 % FIELDS, index / (2 * FIELDS) * 2 + index % 2, column);
  }

  // A grid's panel is copied as it is, but for the scales that start each chunk.
  INLINE u32 grid_word(int index) const {
    u32 word = reinterpret_cast<const u32*>(panel.start)[index];
    int row = index % CHUNK_WORDS;
    return row < STRIP_ROWS ? __float_as_uint(__uint_as_float(word) * prescales[row]) : word;
  }

  INLINE u32 word(int index) const {
    int column = index / CHUNK_WORDS * TILES_IN_CHUNK * TILE_COLUMNS;
    index %= CHUNK_WORDS;
    if (index < HEADER_WORDS) return header_word(column, index);
    column += (index - HEADER_WORDS) / TILE_WORDS * TILE_COLUMNS;
    index = (index - HEADER_WORDS) % TILE_WORDS;
    if (index < 32 * LOW_WIDTH) return plane_word<LOW_WIDTH, 0>(column, index);
    if (index < 32 * BITS) {
      return plane_word<HIGH_WIDTH ? HIGH_WIDTH : 1, LOW_WIDTH % 32>(column,
                                                                     index - 32 * LOW_WIDTH);
    }
    return scale_word(column, index - 32 * BITS);
  }
};

KERNEL(32 * WARPS, 1) {
  constexpr int THREADS = 32 * WARPS;
  __shared__ u32 absmax_bits[THREADS];
  __shared__ float prescales[STRIP_ROWS];
  Panel panel = {args.panels + u64(blockIdx.x) * args.panel_bytes, args.columns,
                 args.superblock_tiles};
  u32 strip = (args.first_strip + blockIdx.x) % args.strips;
  u8* matrix = args.matrices + (args.first_strip + blockIdx.x) / args.strips * args.matrix_bytes;

  int row = threadIdx.x % STRIP_ROWS;
  absmax_bits[threadIdx.x] = panel.absmax_bits(row, threadIdx.x / STRIP_ROWS, THREADS / STRIP_ROWS);
  __syncthreads();
  if (threadIdx.x < STRIP_ROWS) {
    u32 largest = 0;
    for (int i = row; i < THREADS; i += STRIP_ROWS) largest = max(largest, absmax_bits[i]);
    int exponent = prescale_exponent(largest);
    prescales[row] = power_of_two(exponent);
    // Codes are dequantised as subnormals, or for E2M1 as small floats: see dequantise.cuh.
    float factor = power_of_two((IS_FLOATS || KIND == FP8 ? 0 : IS_E2M1 ? 15 : 24) - exponent);
    if (KIND == MINIFLOAT) factor *= panel.header(0, row, 0);
    if (KIND == FP8 && HEADER_WORDS + SCALE_WORDS == 0) factor = panel.header(0, row, 0);
    if (ROW_SCALE_BYTES) factor *= reinterpret_cast<const float*>(panel.start)[row];
    reinterpret_cast<float*>(matrix + args.row_factors_at)[strip * STRIP_ROWS + row] = factor;
  }
  __syncthreads();

  Repacker repacker = {panel, prescales};
  u32* words = reinterpret_cast<u32*>(matrix + u64(strip) * args.strip_bytes);
  int count = args.strip_bytes / 4;
  for (int i = threadIdx.x; i < count; i += THREADS) {
    words[i] = KIND == GRID ? repacker.grid_word(i) : repacker.word(i);
  }
  // The last strip is followed by zeros, which its last chunk may overrun into.
  if (strip + 1 == args.strips) {
    int end = (args.row_factors_at - u64(strip) * args.strip_bytes) / 4;
    for (int i = count + threadIdx.x; i < end; i += THREADS) words[i] = 0;
  }
}
