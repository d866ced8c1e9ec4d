// Addresses the strips of a weight (src/layout.rs), and streams their chunks through shared memory.
#pragma once
#include "barrier.cuh"
#include "dequantise.cuh"
#include "grid.cuh"

// Sixteen rows of one matrix. Lane l has rows 2 * (l / 4) and the next.
struct Strip {
  const u8* chunks;
  const float2* row_factors;
  const u8* column_factors;

  INLINE float2 factors() const { return __ldg(row_factors + lane_id() / 4); }

  template <class Format>
  INLINE Strip from_chunk(int chunk) const {
    return {chunks + chunk * Format::CHUNK_BYTES, row_factors,
            column_factors + chunk * Format::FACTOR_BYTES};
  }

  // Loads a lane's weights in one tile straight from global memory.
  template <class Format>
  INLINE Format tile(int index, int lane) const {
    return tile<Format>(index / Format::TILES, index % Format::TILES, lane);
  }
  template <class Format>
  INLINE Format tile(int chunk, int within, int lane) const {
    return {chunks + chunk * Format::CHUNK_BYTES, column_factors + chunk * Format::FACTOR_BYTES,
            within, lane};
  }
};

// A stack of matrices, one per expert. Offsets are from the start of a matrix.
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

// A strip's last chunk may overrun into the next strip. That is harmless, since the activations are
// zero there.
template <class Format>
constexpr INLINE int chunks_in(int columns) {
  return divide_up(columns, Format::TILES * TILE_COLUMNS);
}

// A buffer for one chunk in shared memory. Each warp fills its own buffers, so no block-wide
// barrier is needed. Hopper uses a bulk copy, with an `mbarrier` at the end of the buffer; other
// cards use `cp.async`, 16 bytes per lane.
template <class Format>
struct ChunkBuffer {
  static constexpr int CONTENT_BYTES = Format::CHUNK_BYTES + Format::FACTOR_BYTES;
  static constexpr int BYTES = CONTENT_BYTES + 32;
  u8* start;

  INLINE Barrier arrival() const { return {shared_address(start) + CONTENT_BYTES}; }

  // Initialises this buffer and the `count - 1` after it.
  INLINE void init(int count) const {
    if constexpr (HOPPER) {
      if (lane_id() < count) ChunkBuffer{start + lane_id() * BYTES}.arrival().init(1);
      fence_async_proxy();
      __syncwarp();
    }
  }

  // ONCE says that no other block reads this chunk. A `commit` ends each round of requests.
  template <bool ONCE>
  INLINE void request(const Strip& strip, int chunk, bool wanted = true) const {
    const u8* weights = strip.chunks + chunk * Format::CHUNK_BYTES;
    const u8* factors = strip.column_factors + chunk * Format::FACTOR_BYTES;
    if constexpr (!HOPPER) {
      copy_bytes<Format::CHUNK_BYTES, 32>(start, weights, wanted);
      copy_bytes<Format::FACTOR_BYTES, 32>(start + Format::CHUNK_BYTES, factors, wanted);
    } else if (wanted & elected()) {
      arrival().expect(CONTENT_BYTES);
      arrival().template copy<ONCE>(shared_address(start), weights, Format::CHUNK_BYTES);
      if (Format::FACTOR_BYTES) {
        arrival().copy(shared_address(start) + Format::CHUNK_BYTES, factors, Format::FACTOR_BYTES);
      }
    }
  }

  static INLINE void commit() {
    if constexpr (!HOPPER) {
      commit_copies();
    }
  }

  // Waits for this buffer's `lap`-th chunk. LATER is how many commits have followed its request.
  template <int LATER>
  INLINE void await(u32 lap) const {
    if constexpr (HOPPER) {
      arrival().await(lap);
    } else {
      await_copies<LATER>();
    }
    __syncwarp();
  }

  INLINE Format tile(int index) const {
    return {start, start + Format::CHUNK_BYTES, index, lane_id()};
  }
};
