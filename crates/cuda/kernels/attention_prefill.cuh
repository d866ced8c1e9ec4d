// Shared by both prefill attention kernels. A block takes one query head of one query tile, and
// reads the KV cache KEYS positions at a time. kv_cache_write.cu has already added the tile's own
// keys. The host lists each sequence's longest-running tiles first.
#pragma once
#include "flash_attention.cuh"

struct Prefill {
  static constexpr int PAGES = KEYS / PAGE_TOKENS;
  const Args& args;
  QueryTile query_tile;
  int head;
  int low, high;  // The positions that any row sees.

  static INLINE bool wanted(const Args& args) {
    return blockIdx.x / QUERY_HEADS < args.launch.rows();
  }

  INLINE Prefill(const Args& args)
      : args(args),
        query_tile(args.query_tiles[blockIdx.x / QUERY_HEADS]),
        head(blockIdx.x % QUERY_HEADS) {
    low = args.first_visible(query_tile.position);
    high = query_tile.position + query_tile.rows;
  }

  INLINE int first_key() const { return low / KEYS * KEYS; }
};

// One warp's rows of the query tile.
template <int ROWS>
struct Queries {
  const Prefill& block;
  int first_row, earliest, latest;
  FlashAttention<ROWS / 16, KEYS> flash;

  INLINE Queries(const Prefill& block, int warp)
      : block(block),
        first_row(warp * ROWS),
        earliest(block.query_tile.position + first_row),
        latest(earliest + ROWS - 1) {}

  INLINE u64 at(int row) const {
    return (u64(block.query_tile.row + min(first_row + row, block.query_tile.rows - 1)) *
                QUERY_HEADS +
            block.head) *
           HEAD_DIM;
  }

  INLINE void load(u8* heads, const NormRope& rotate) const {
    for (int base = 0; base < ROWS; base += 16) {
      Head loaded[16];
      UNROLL for (int i = 0; i < 16; i++) {
        loaded[i] = Head::load_rotary(block.args.queries + at(base + i));
      }
      UNROLL for (int i = 0; i < 16; i++) {
        rotate(loaded[i], earliest + base + i).store(shared_head(heads, base + i));
      }
    }
  }

  // Applies the softcap, the causal and window mask where it matters, and the online softmax to the
  // scores of the keys from `first`.
  template <class ValueShifts>
  INLINE void softmax(int first, const ValueShifts& values) {
    const Args& args = block.args;
    flash.softcap();
    if (first + KEYS - 1 > earliest || first < args.first_visible(latest)) {
      flash.mask([&](int row) {
        return int2{args.first_visible(earliest + row) - first, earliest + row - first};
      });
    }
    flash.online_softmax(values);
  }

  INLINE void store() const {
    UNROLL for (int i = 0; i < ROWS / 8; i++) {
      int t = i / 2;
      int half = i % 2;
      int row = 8 * i + lane_id() / 4;
      float factor = 1 / flash.row_denominator(t, half);
      if (first_row + row >= block.query_tile.rows) continue;
      float2* to = reinterpret_cast<float2*>(block.args.output + at(row)) + lane_id() % 4;
      UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
        to[4 * n] = {flash.accumulator[t][n][2 * half] * factor,
                     flash.accumulator[t][n][2 * half + 1] * factor};
      }
    }
  }
};
