// Finds strips of resident weights, and streams them through shared memory.
#pragma once
#include "decode.cuh"

// Sixteen rows of one matrix. Lane l has rows 2 * (l / 4) and the next.
struct Strip {
  const u8* chunks;
  const float2* row_factors;
  const u8* column_factors;

  INLINE float2 factors() const { return __ldg(row_factors + lane_id() / 4); }

  // A lane's share of a tile, straight from global memory.
  template <class Format> INLINE Format tile(int index, int lane) const {
    int chunk = index / Format::TILES;
    return {chunks + chunk * Format::CHUNK_BYTES, column_factors + chunk * Format::FACTOR_BYTES, index % Format::TILES, lane};
  }
};

// A stack of matrices. The offsets are from the start of one.
struct Matrix {
  const u8* start;
  u64 matrix_bytes, row_factors_at, column_factors_at;
  int strip_bytes, rows;

  INLINE int strips() const { return divide_up(rows, STRIP_ROWS); }

  INLINE Strip strip(int index, int expert = 0) const {
    const u8* matrix = start + expert * matrix_bytes;
    return {matrix + u64(index) * strip_bytes,
            reinterpret_cast<const float2*>(matrix + row_factors_at) + index * (STRIP_ROWS / 2),
            matrix + column_factors_at};
  }
};

// The last chunk of a strip may run on into the next strip. Activations there are zero.
template <class Format> INLINE int chunks_in(int columns) { return divide_up(columns, Format::TILES * TILE_COLUMNS); }

// Room for one chunk in shared memory. A warp fills its own slots, so no other has to wait.
template <class Format> struct Slot {
  static constexpr int BYTES = Format::CHUNK_BYTES + Format::FACTOR_BYTES;
  u8* start;

  template <int LENGTH, int AT = 0> static INLINE void copy(u8* to, const u8* from) {
    if constexpr (AT < LENGTH) {
      int mine = lane_id() * 16;
      if (AT + mine < LENGTH) copy16<AT>(to + mine, from + mine);
      copy<LENGTH, AT + 512>(to, from);
    }
  }

  INLINE void request(const Strip& strip, int chunk) const {
    copy<Format::CHUNK_BYTES>(start, strip.chunks + chunk * Format::CHUNK_BYTES);
    copy<Format::FACTOR_BYTES>(start + Format::CHUNK_BYTES, strip.column_factors + chunk * Format::FACTOR_BYTES);
  }

  INLINE Format tile(int index) const { return {start, start + Format::CHUNK_BYTES, index, lane_id()}; }
};
