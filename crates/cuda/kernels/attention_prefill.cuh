// Shared by both prefill attention kernels. A block reads the KV cache KEYS positions at a time.
// kv_cache_write.cu has already added the tile's own keys.
//
// A tile's queries are PACKED_HEADS heads of its first row, then of its second, and so on. Prefill
// has one head. Decodes that must match it bit for bit pack all the heads that share a KV head.
//
// A row sees up to its own position or, with BY_ROW, up to the one that the batch names.
//
// Grid: (query tile × set of packed heads × part of the values, BLOCK_QUERIES of the tile's
// queries). The host lists each sequence's longest-running tiles first. With BY_ROW, tiles tend to
// be equally long and vary fastest, so that the blocks that run together share a few heads' keys in
// L2.
#pragma once
#include "flash_attention.cuh"

struct Prefill {
  static constexpr int PAGES = KEYS / PAGE_TOKENS;
  static constexpr int HEAD_SETS = QUERY_HEADS / PACKED_HEADS;
  const Args& args;
  QueryTile query_tile;
  int first_head, value_part;
  int count;      // Of the block's queries.
  int low, high;  // The positions that any of them sees.

  static INLINE u32 tiles() { return gridDim.x / (HEAD_SETS * VALUE_PARTS); }
  static INLINE int tile_index(u32 block = blockIdx.x) {
    return BY_ROW ? block / VALUE_PARTS % tiles() : block / (HEAD_SETS * VALUE_PARTS);
  }
  static INLINE int head_set(u32 block = blockIdx.x) {
    return BY_ROW ? block / VALUE_PARTS / tiles() : block / VALUE_PARTS % HEAD_SETS;
  }
  static INLINE u32 first_query() { return WHOLE_TILES ? 0 : blockIdx.y * BLOCK_QUERIES; }

  static INLINE bool wanted(const Args& args) {
    return tile_index() < args.launch.rows() &&
           (!first_query() || first_query() < args.query_tiles[tile_index()].rows * PACKED_HEADS);
  }

  INLINE Prefill(const Args& args)
      : args(args),
        query_tile(args.query_tiles[tile_index()]),
        first_head(head_set() * PACKED_HEADS),
        value_part(blockIdx.x % VALUE_PARTS),
        count(min(query_tile.rows * PACKED_HEADS - int(first_query()), BLOCK_QUERIES)),
        low(args.first_visible(position_of(0))),
        high((BY_ROW ? query_tile.max_last_visible : position_of(count - 1)) + 1) {}

  // Each takes a query of the block. Those past its last repeat that one's row.
  INLINE int position_of(int query) const {
    return query_tile.position + (first_query() + query) / PACKED_HEADS;
  }
  INLINE u64 row_of(int query) const {
    return query_tile.row + (first_query() + min(query, count - 1)) / PACKED_HEADS;
  }
  INLINE int head_of(int query) const {
    return first_head + (first_query() + query) % PACKED_HEADS;
  }

  INLINE int kv_head() const { return first_head / GROUP; }
  INLINE int first_key() const { return low / KEYS * KEYS; }
};

// One warp's COUNT queries.
template <int COUNT>
struct Queries {
  const Prefill& block;
  int first;
  int earliest, latest;  // Their positions.
  FlashAttention<COUNT / 16, KEYS> flash;

  INLINE Queries(const Prefill& block, int warp)
      : block(block),
        first(warp * COUNT),
        earliest(block.position_of(first)),
        latest(position_of(COUNT - 1)) {}

  INLINE int position_of(int index) const {
    return PACKED_HEADS == 1 ? earliest + index : block.position_of(first + index);
  }

  // Calls `store(index, query)` for each of them.
  template <class Store>
  INLINE void load(const NormRope& rotate, Store store) const {
    constexpr int BATCH = HEAD_DIM > 256 ? 8 : PACKED_HEADS > 1 ? 4 : 16;
    for (int base = 0; base < COUNT; base += BATCH) {
      // Most of a decode's queries are padding.
      if (PACKED_HEADS > 1 && first + base >= block.count) {
        UNROLL for (int i = 0; i < BATCH; i++) { store(base + i, Head{}); }
        continue;
      }
      Head loaded[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        int query = first + base + i;
        loaded[i] = Head::load_rotary(block.args.query(block.row_of(query), block.head_of(query)));
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        store(base + i, rotate(loaded[i], block.row_of(first + base + i), position_of(base + i)));
      }
    }
  }

  // Applies the softcap and, where it matters, the mask to the scores of the keys from `first_key`.
  INLINE void cap_and_mask(int first_key) {
    const Args& args = block.args;
    flash.softcap();
    int seen_by_all = BY_ROW ? block.query_tile.min_last_visible : earliest;
    if (first_key + KEYS - 1 > seen_by_all || first_key < args.first_visible(latest)) {
      flash.mask([&](int index) {
        int position = position_of(index);
        int last = BY_ROW ? args.tokens[block.row_of(first + index)].last_visible : position;
        return int2{args.first_visible(position) - first_key, last - first_key};
      });
    }
  }

  INLINE void store() const {
    const Args& args = block.args;
    int element = block.value_part * VALUE_DIM + lane_id() % 4 * 2;
    UNROLL for (int i = 0; i < COUNT / 8; i++) {
      int t = i / 2;
      int half = i % 2;
      int query = first + 8 * i + lane_id() / 4;
      int head = block.head_of(query);
      float sink = SINKS ? args.sinks[head] : 0;
      float factor = normaliser(flash.row_denominator(t, half), flash.row_max[t][half], sink);
      Vec<2> gates[VALUE_DIM / 8], results[VALUE_DIM / 8];
      UNROLL for (int n = 0; OUTPUT_GATE && n < VALUE_DIM / 8; n++) {
        gates[n] = Vec<2>::in(args.gate(block.row_of(query), head) + element + 8 * n);
      }
      UNROLL for (int n = 0; n < VALUE_DIM / 8; n++) {
        auto result = [&](int j) {
          return flash.accumulator[t][n][2 * half + j] * factor *
                 (OUTPUT_GATE ? sigmoid(gates[n].at[j]) : 1);
        };
        results[n] = {result(0), result(1)};
      }
      // A lane has two elements of every eight. Neighbouring lanes swap, so that of every sixteen
      // the even one has four from the first eight, and the odd one four from the second. Those
      // start 8 - 2 elements after its own. That halves the stores.
      bool is_odd = lane_id() % 2;
      Vec<4> fours[VALUE_DIM / 16];
      UNROLL for (int n = 0; n < VALUE_DIM / 16; n++) {
        UNROLL for (int j = 0; j < 2; j++) {
          float low = results[2 * n].at[j];
          float high = results[2 * n + 1].at[j];
          float other = shuffle_xor(is_odd ? low : high, 1);
          fours[n].at[j] = is_odd ? other : low;
          fours[n].at[2 + j] = is_odd ? high : other;
        }
      }
      if (query < block.count) args.store(block.row_of(query), head, element + 6 * is_odd, fours);
    }
  }
};
