// Shared by both prefill attention kernels. A block reads the KV cache KEYS positions at a time.
// kv_cache_write.cu has already added the tile's own keys.
//
// Grid: (query tile × query head × part of the values, BLOCK_ROWS rows of the tile). The host lists
// each sequence's longest-running tiles first.
#pragma once
#include "flash_attention.cuh"

struct Prefill {
  static constexpr int PAGES = KEYS / PAGE_TOKENS;
  const Args& args;
  QueryTile query_tile;
  int head, value_part;
  int low, high;  // The positions that any row sees.

  static INLINE int tile_index() { return blockIdx.x / (QUERY_HEADS * VALUE_PARTS); }
  static INLINE int first_row() {
    return BLOCK_ROWS < QUERY_TILE_ROWS ? blockIdx.y * BLOCK_ROWS : 0;
  }

  static INLINE bool wanted(const Args& args) {
    return tile_index() < args.launch.rows() &&
           (!first_row() || first_row() < args.query_tiles[tile_index()].rows);
  }

  INLINE Prefill(const Args& args)
      : args(args),
        query_tile(args.query_tiles[tile_index()]),
        head(blockIdx.x / VALUE_PARTS % QUERY_HEADS),
        value_part(blockIdx.x % VALUE_PARTS) {
    query_tile.row += first_row();
    query_tile.position += first_row();
    query_tile.rows = min(query_tile.rows - first_row(), BLOCK_ROWS);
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

  INLINE u64 batch_row(int row) const {
    return block.query_tile.row + min(first_row + row, block.query_tile.rows - 1);
  }

  // Calls `store(row, query)` for each of the warp's rows.
  template <class Store>
  INLINE void load(const NormRope& rotate, Store store) const {
    constexpr int BATCH = HEAD_DIM > 256 ? 8 : 16;
    for (int base = 0; base < ROWS; base += BATCH) {
      Head loaded[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        loaded[i] = Head::load_rotary(block.args.query(batch_row(base + i), block.head));
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        store(base + i, rotate(loaded[i], earliest + base + i));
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
    const Args& args = block.args;
    int element = block.value_part * VALUE_DIM + lane_id() % 4 * 2;
    float sink = SINKS ? args.sinks[block.head] : 0;
    UNROLL for (int i = 0; i < ROWS / 8; i++) {
      int t = i / 2;
      int half = i % 2;
      int row = 8 * i + lane_id() / 4;
      float factor = normaliser(flash.row_denominator(t, half), flash.row_max[t][half], sink);
      if (first_row + row >= block.query_tile.rows) continue;
      float* to = args.output + (batch_row(row) * QUERY_HEADS + block.head) * HEAD_DIM + element;
      // All gates are loaded before any store, so that they are in flight together.
      Vec<2> gates[VALUE_DIM / 8];
      UNROLL for (int n = 0; OUTPUT_GATE && n < VALUE_DIM / 8; n++) {
        gates[n] = Vec<2>::in(args.gate(batch_row(row), block.head) + element + 8 * n);
      }
      UNROLL for (int n = 0; n < VALUE_DIM / 8; n++) {
        auto result = [&](int j) {
          return flash.accumulator[t][n][2 * half + j] * factor *
                 (OUTPUT_GATE ? sigmoid(gates[n].at[j]) : 1);
        };
        Vec<2>::in(to + 8 * n) = {result(0), result(1)};
      }
    }
  }
};
