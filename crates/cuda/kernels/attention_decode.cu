// Decode attention (flash decoding): head norms, RoPE, the KV cache write and softmax(q Kᵀ) V, for
// sequences with up to ROWS new tokens: one, and its drafts.
//
// The queries of a KV head are its GROUP heads of the first row, then of the second, and so on.
// Grid: (sequence, KV head × tile of 16 queries × part of the values, KV split). A block's warps
// take turns at key tiles of 16 positions. Their loads start before `await_inputs`, unless the
// previous kernel may still be writing them (LATE_LOADS). The new keys and values wait in shared
// memory until a warp reaches their tile. Without WRITES_CACHE, an earlier layer has cached them.
//
// Warps merge their partial softmaxes through shared memory. When the context is split over several
// blocks, the last of each FAN_IN to arrive merges theirs, in a fixed order. With TWO_LEVELS, the
// last of those blocks then merges what they made.
#include "flash_attention.cuh"

constexpr int KEY_TILE = 16;
constexpr int THREADS = 32 * WARPS;
constexpr int VALUES_AT = KEY_TILE * KEY_BYTES;
constexpr int STAGE_BYTES = VALUES_AT + KEY_TILE * VALUE_BYTES;
constexpr int QUERY_TILES = divide_up(ROWS * GROUP, 16);
constexpr int BLOCK_QUERIES = QUERY_TILES > 1 ? 16 : ROWS * GROUP;
// Shared memory holds the queries, each new row's key and value, and then each warp's stages.
constexpr int NEW_ROWS_AT = 16 * QUERY_BYTES;
constexpr int STAGES_AT = NEW_ROWS_AT + ROWS * 2 * KEY_BYTES;
// With a small fan-in, a thread has registers for the loads of two rounds of merging.
constexpr int MERGE_ROUNDS = FAN_IN <= 8 && BLOCK_QUERIES * VALUE_DIM > 4 * THREADS ? 2 : 1;

// One query's online softmax state over some of the keys.
struct __align__(16) Partial {
  float accumulator[VALUE_DIM], row_max, denominator;
};
static_assert(16 * sizeof(Partial) <= STAGES * STAGE_BYTES,
              "partials take the place of a warp's stages");

// The sum of several partials, for four elements of a head.
struct Merged {
  float4 accumulator;
  float row_max, denominator;

  // Merges `count` partials, up to MAX_COUNT. `at(i)` points to one, and `load` reads from it.
  template <int MAX_COUNT, class At, class Loader>
  static INLINE Merged of(int count, int element, At at, Loader load) {
    float4 accumulators[MAX_COUNT], stats[MAX_COUNT];
    UNROLL for (int i = 0; i < MAX_COUNT; i++) {
      const Partial* partial = at(min(i, count - 1));
      accumulators[i] = load(partial->accumulator + element);
      stats[i] = load(&partial->row_max);
    }
    float row_max = NO_SCORE;
    float denominator = 0;
    float4 sum = {};
    UNROLL for (int i = 0; i < MAX_COUNT; i++) { row_max = fmaxf(row_max, stats[i].x); }
    UNROLL for (int i = 0; i < MAX_COUNT; i++) {
      float weight = i < count ? fast_exp2(stats[i].x - row_max) : 0;
      sum = {sum.x + weight * accumulators[i].x, sum.y + weight * accumulators[i].y,
             sum.z + weight * accumulators[i].z, sum.w + weight * accumulators[i].w};
      denominator += weight * stats[i].y;
    }
    return {sum, row_max, denominator};
  }

  INLINE void store(Partial* partial, int element) const {
    *reinterpret_cast<float4*>(partial->accumulator + element) = accumulator;
    if (element == 0) *reinterpret_cast<float4*>(&partial->row_max) = {row_max, denominator, 0, 0};
  }
};

// Where four elements of a head's result go, and what finishing them takes. It is made before the
// merge, so that its loads overlap with that.
struct Destination {
  u32 row;
  int head, element;
  float sink;
  Vec<4> gate;

  Destination() = default;
  INLINE Destination(const Args& args, u64 row, int head, int element)
      : row(row),
        head(head),
        element(element),
        sink(SINKS ? args.sinks[head] : 0),
        gate(OUTPUT_GATE ? Vec<4>::in(args.gate(row, head) + element) : Vec<4>{}) {}

  INLINE void store(const Args& args, const Merged& merged) const {
    float factor = normaliser(merged.denominator, merged.row_max, sink);
    auto scaled = [&](float sum, int i) {
      return sum * factor * (OUTPUT_GATE ? sigmoid(gate.at[i]) : 1);
    };
    float4 sums = merged.accumulator;
    Vec<4> result = {scaled(sums.x, 0), scaled(sums.y, 1), scaled(sums.z, 2), scaled(sums.w, 3)};
    args.store<1>(row, head, element, {result});
  }
};

// A query, key or value may still be the INPUT_SPLITS partial results of a split-K matmul.
template <class Load>
INLINE Head sum_of_splits(const Args& args, Load load, const float* from) {
  Head sum = load(from);
  UNROLL for (int split = 1; split < INPUT_SPLITS; split++) {
    Head part = load(from + split * args.split_stride);
    UNROLL for (int p = 0; p < Head::PAIRS; p++) {
      sum.pairs[p] = {sum.pairs[p].x + part.pairs[p].x, sum.pairs[p].y + part.pairs[p].y};
    }
  }
  return sum;
}

// One warp's part of the new keys and values.
struct NewRows {
  static constexpr int COUNT = WRITES_CACHE ? divide_up(ROWS, WARPS) : 0;
  Head keys[COUNT + !COUNT], values[COUNT + !COUNT];

  static INLINE u8* shared_key(int row) {
    return shared_memory + NEW_ROWS_AT + row * 2 * KEY_BYTES;
  }
  static INLINE u8* shared_value(int row) { return shared_key(row) + KEY_BYTES; }

  // A warp copies one of the parts of BYTES that a head has, and its shift.
  template <int BYTES>
  static INLINE void copy(u8* to, const u8* head, int part) {
    for (int at = 16 * lane_id(); at < BYTES; at += 512) {
      int from = at < BYTES - PADDING ? part * (BYTES - PADDING) + at : KEY_BYTES - PADDING;
      *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(head + from);
    }
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS) {
  int index = blockIdx.x;
  int kv_head = blockIdx.y / (QUERY_TILES * VALUE_PARTS);
  u32 first_query = blockIdx.y / VALUE_PARTS % QUERY_TILES * 16;
  int value_part = blockIdx.y % VALUE_PARTS;
  int split = blockIdx.z;
  QueryTile query_tile = args.query_tiles[index];
  // Both loads are in flight together.
  if ((index >= args.launch.rows()) | (query_tile.position < 0)) return;
  int lane = lane_id();
  int warp = warp_id();
  int rows = ROWS == 1 ? 1 : query_tile.rows;
  int position = query_tile.position;
  int last = position + rows - 1;
  int low = args.first_visible(position);
  int count = min(16, rows * GROUP - int(first_query));
  if (count <= 0) return;
  auto row_of = [&](int query) -> int { return ROWS == 1 ? 0 : (first_query + query) / GROUP; };
  auto head_of = [&](int query) -> int {
    return kv_head * GROUP + first_query + query - row_of(query) * GROUP;
  };

  // A short context is not split, since merging blocks takes longer than a second key tile.
  int key_tiles = last / KEY_TILE - low / KEY_TILE + 1;
  int wanted_splits = key_tiles <= 2 * WARPS ? 1 : divide_up(key_tiles, WARPS * STAGES);
  int split_tiles = divide_up(key_tiles, min(wanted_splits, gridDim.z));
  int splits = divide_up(key_tiles, split_tiles);
  if (split >= splits) return;
  int first_key_tile = low / KEY_TILE + split * split_tiles + warp;
  int end_key_tile = min(low / KEY_TILE + (split + 1) * split_tiles, last / KEY_TILE + 1);

  u8* queries = shared_memory;
  auto stages_of = [&](int owner) {
    return shared_memory + STAGES_AT + owner * STAGES * STAGE_BYTES;
  };
  auto page_at = [&](int at) { return args.table(query_tile)[min(at, last) / PAGE_TOKENS]; };
  auto request = [&](int key_tile, u32 page, int stage) {
    u8* keys = stages_of(warp) + stage * STAGE_BYTES;
    if (key_tile < end_key_tile) {
      int high = WRITES_CACHE ? position : last + 1;
      request_heads<KEY_TILE, 32>(keys, args.cached_keys, page, kv_head, key_tile * KEY_TILE, low,
                                  high);
      request_heads<KEY_TILE, 32, VALUE_DIM>(keys + VALUES_AT, args.cached_values, page, kv_head,
                                             key_tile * KEY_TILE, low, high,
                                             value_part * VALUE_DIM);
    }
    commit_copies();
  };
  u32 first_pages[STAGES];
  u32 new_pages[2] = {page_at(position), page_at(last)};
  UNROLL for (int i = 0; i < STAGES; i++) {
    first_pages[i] = page_at((first_key_tile + i * WARPS) * KEY_TILE);
  }
  auto rotate_query = NormRope::of_queries(args, args.scale * LOG2_E);
  auto rotate_key = NormRope::of_keys(args);
  auto fill_stages = [&] {
    UNROLL for (int i = 0; i < STAGES; i++) {
      request(first_key_tile + i * WARPS, first_pages[i], i);
    }
  };
  if (!LATE_LOADS && OVERLAP) fill_stages();
  for (int at = count * QUERY_BYTES + 16 * threadIdx.x; at < 16 * QUERY_BYTES; at += 16 * THREADS) {
    *reinterpret_cast<uint4*>(queries + at) = {};
  }

  ProfileScope profile = await_inputs(args.launch);
  release_next();
  // Loads and arithmetic are unconditional, so that those of several heads overlap.
  NewRows fresh;
  Head my_queries[divide_up(BLOCK_QUERIES, WARPS)];
  UNROLL for (int i = 0; i < NewRows::COUNT; i++) {
    u64 row = query_tile.row + min(i * WARPS + warp, rows - 1);
    fresh.keys[i] =
        sum_of_splits(args, Head::load_rotary, args.keys + (row * KV_HEADS + kv_head) * HEAD_DIM);
    fresh.values[i] =
        sum_of_splits(args, Head::load, args.values + (row * KV_HEADS + kv_head) * HEAD_DIM);
  }
  UNROLL for (int i = 0; i * WARPS < BLOCK_QUERIES; i++) {
    int query = min(i * WARPS + warp, count - 1);
    my_queries[i] = sum_of_splits(args, Head::load_rotary,
                                  args.query(query_tile.row + row_of(query), head_of(query)));
  }
  if (LATE_LOADS || !OVERLAP) fill_stages();
  UNROLL for (int i = 0; i * WARPS < BLOCK_QUERIES; i++) {
    int query = min(i * WARPS + warp, count - 1);
    rotate_query(my_queries[i], query_tile.row + row_of(query), position + row_of(query))
        .store_shared<u16>(queries + query * QUERY_BYTES);
  }
  UNROLL for (int i = 0; i < NewRows::COUNT; i++) {
    int row = min(i * WARPS + warp, rows - 1);
    fresh.keys[i] = rotate_key(fresh.keys[i], query_tile.row + row, position + row);
    fresh.values[i] = fresh.values[i].as_value(args);
    fresh.keys[i].store_shared<CACHED>(NewRows::shared_key(row));
    fresh.values[i].store_shared<CACHED>(NewRows::shared_value(row));
  }
  __syncthreads();
  // The last warps are the likeliest to have no key tile.
  UNROLL for (int i = 0; i < NewRows::COUNT; i++) {
    bool writes = ROWS == 1 ? warp == WARPS - 1 : i * WARPS + warp < rows;
    if (!writes || first_query > 0 || value_part > 0 || split < splits - 1) continue;
    int at = position + min(i * WARPS + warp, rows - 1);
    u32 page = at / PAGE_TOKENS == position / PAGE_TOKENS ? new_pages[0] : new_pages[1];
    fresh.keys[i].write_to_cache(args.cached_keys, page, kv_head, at);
    fresh.values[i].write_to_cache(args.cached_values, page, kv_head, at);
  }

  FlashAttention<1, KEY_TILE> flash;
  auto query_shifts = shifts_of<16, QUERY_BYTES, u16>(queries);
  for (int key_tile = first_key_tile, stage = 0; key_tile < end_key_tile;
       key_tile += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    u8* keys = stages_of(warp) + stage * STAGE_BYTES;
    u8* values = keys + VALUES_AT;
    int first_key = key_tile * KEY_TILE;
    u32 page_ahead = page_at(first_key + STAGES * WARPS * KEY_TILE);
    await_copies<STAGES - 1>();
    __syncwarp();
    if (WRITES_CACHE && first_key + KEY_TILE > position) {
      UNROLL for (int row = 0; row < ROWS; row++) {
        u32 key = position + row - first_key;
        if (row >= rows || key >= KEY_TILE) continue;
        NewRows::copy<KEY_BYTES>(keys + key * KEY_BYTES, NewRows::shared_key(row), 0);
        NewRows::copy<VALUE_BYTES>(values + key * VALUE_BYTES, NewRows::shared_value(row),
                                   value_part);
      }
      __syncwarp();
    }
    auto key_shifts = shifts_of<KEY_TILE, KEY_BYTES>(keys);
    auto value_shifts = shifts_of<KEY_TILE, VALUE_BYTES>(values);
    flash.score(queries, keys);
    flash.unshift(query_shifts, key_shifts);
    flash.softcap();
    flash.mask([&](int query) {
      int own = position + row_of(query);
      return int2{args.first_visible(own) - first_key, own - first_key};
    });
    flash.online_softmax(value_shifts);
    flash.accumulate(values);
    __syncwarp();
    request(key_tile + STAGES * WARPS, page_ahead, stage);
  }

  auto of_warp = [&](int owner, int query) {
    return reinterpret_cast<Partial*>(stages_of(owner)) + query;
  };
  UNROLL for (int half = 0; half * 8 < BLOCK_QUERIES; half++) {
    Partial* partial = of_warp(warp, 8 * half + lane / 4);
    float denominator = flash.row_denominator(0, half);
    if (8 * half + lane / 4 >= count) continue;
    if (lane % 4 == 0) {
      partial->row_max = flash.row_max[0][half];
      partial->denominator = denominator;
    }
    UNROLL for (int n = 0; n < VALUE_DIM / 8; n++) {
      reinterpret_cast<float2*>(partial->accumulator)[4 * n + lane % 4] = {
          flash.accumulator[0][n][2 * half], flash.accumulator[0][n][2 * half + 1]};
    }
  }
  __syncthreads();

  // Partials in global memory: one slot for each split, then one for each FAN_IN of those.
  auto in_slot = [&](int slot, int query) {
    int slots = gridDim.z + (TWO_LEVELS ? FAN_IN : 0);
    return reinterpret_cast<Partial*>(args.partials) +
           ((index * gridDim.y + blockIdx.y) * BLOCK_QUERIES + query) * slots + slot;
  };
  // Stores `gather(query, element)` for all queries: as their result if `is_whole`, else in a slot.
  auto merge = [&](bool is_whole, int slot, auto gather) {
    int end = count * VALUE_DIM;
    for (int first = 4 * threadIdx.x; first < end; first += MERGE_ROUNDS * 4 * THREADS) {
      Destination destinations[MERGE_ROUNDS];
      Merged merged[MERGE_ROUNDS];
      UNROLL for (int i = 0; i < MERGE_ROUNDS; i++) {
        int at = min(first + i * 4 * THREADS, end - 4);
        destinations[i] =
            Destination(args, query_tile.row + row_of(at / VALUE_DIM), head_of(at / VALUE_DIM),
                        value_part * VALUE_DIM + at % VALUE_DIM);
        merged[i] = gather(at / VALUE_DIM, at % VALUE_DIM);
      }
      UNROLL for (int i = 0; i < MERGE_ROUNDS; i++) {
        int at = first + i * 4 * THREADS;
        if (at >= end) break;
        if (is_whole) {
          destinations[i].store(args, merged[i]);
        } else {
          merged[i].store(in_slot(slot, at / VALUE_DIM), at % VALUE_DIM);
        }
      }
    }
  };
  merge(splits == 1, split, [&](int query, int element) {
    return Merged::of<WARPS>(
        WARPS, element, [&](int i) { return of_warp(i, query); },
        [](const float* from) { return *reinterpret_cast<const float4*>(from); });
  });

  u32* arrivals = args.arrivals + (index * gridDim.y + blockIdx.y) * (TWO_LEVELS ? FAN_IN + 1 : 1);
  UNROLL_BY(1) for (int level = 0, left = splits, mine = split; left > 1; level++) {
    int group = mine / FAN_IN;
    int members = min(FAN_IN, left - group * FAN_IN);
    // The counter wraps to 0 with the last arrival, ready for the next launch.
    __threadfence();
    __syncthreads();
    bool last = threadIdx.x == 0 &&
                atomicInc(arrivals + (level ? FAN_IN : group), members - 1) == members - 1;
    if (!__syncthreads_or(last)) return;
    __threadfence();
    int first_slot = level ? gridDim.z : group * FAN_IN;
    left = TWO_LEVELS ? divide_up(left, FAN_IN) : 1;
    mine = group;
    merge(left == 1, gridDim.z + group, [&](int query, int element) {
      return Merged::of<FAN_IN>(
          members, element, [&](int i) { return in_slot(first_slot + i, query); },
          [](const float* from) { return __ldcg(reinterpret_cast<const float4*>(from)); });
    });
  }
}
