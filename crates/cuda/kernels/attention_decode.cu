// Decode attention (flash decoding): head norms, RoPE, the KV cache write and softmax(q Kᵀ) V, for
// sequences with one new token.
//
// Grid: (sequence, KV head × tile of 16 query heads × part of the values, KV split). A block's
// warps take turns at key tiles of 16 positions. Their loads start before `await_inputs`, unless
// the previous kernel may still be writing them (LATE_LOADS). The warp with the last key tile
// inserts the new key and value. Without WRITES_CACHE, an earlier layer has cached those already.
//
// Warps merge their partial softmaxes through shared memory. When the context is split over several
// blocks, the last of each FAN_IN to arrive merges theirs, in a fixed order. With TWO_LEVELS, the
// last of those blocks then merges what they made.
#include "flash_attention.cuh"

constexpr int KEY_TILE = 16;
constexpr int THREADS = 32 * WARPS;
constexpr int VALUES_AT = KEY_TILE * HEAD_BYTES;
constexpr int STAGE_BYTES = VALUES_AT + KEY_TILE * VALUE_BYTES;
constexpr int HEAD_TILES = divide_up(GROUP, 16);
constexpr int BLOCK_HEADS = GROUP < 16 ? GROUP : 16;
// With a small fan-in, a thread has registers for the loads of two rounds of merging.
constexpr int MERGE_ROUNDS = FAN_IN <= 8 && BLOCK_HEADS * VALUE_DIM > 4 * THREADS ? 2 : 1;

// One head's online softmax state over some of the keys.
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
  float* to;
  float sink;
  Vec<4> gate;

  Destination() = default;
  INLINE Destination(const Args& args, u64 row, int head, int element)
      : to(args.output + (row * QUERY_HEADS + head) * HEAD_DIM + element),
        sink(SINKS ? args.sinks[head] : 0),
        gate(OUTPUT_GATE ? Vec<4>::in(args.gate(row, head) + element) : Vec<4>{}) {}

  INLINE void store(const Merged& merged) const {
    float factor = normaliser(merged.denominator, merged.row_max, sink);
    auto scaled = [&](float sum, int i) {
      return sum * factor * (OUTPUT_GATE ? sigmoid(gate.at[i]) : 1);
    };
    float4 sums = merged.accumulator;
    Vec<4>::in(to) = {scaled(sums.x, 0), scaled(sums.y, 1), scaled(sums.z, 2), scaled(sums.w, 3)};
  }
};

KERNEL(THREADS, 1) {
  int index = blockIdx.x;
  int kv_head = blockIdx.y / (HEAD_TILES * VALUE_PARTS);
  int head_tile = blockIdx.y / VALUE_PARTS % HEAD_TILES;
  int value_part = blockIdx.y % VALUE_PARTS;
  int split = blockIdx.z;
  if (index >= args.launch.rows()) return;
  QueryTile query_tile = args.query_tiles[index];
  int lane = lane_id();
  int warp = warp_id();
  int position = query_tile.position;
  int low = args.first_visible(position);
  int first_head = kv_head * GROUP + 16 * head_tile;
  int heads = min(16, GROUP - 16 * head_tile);

  // A short context is not split, since merging blocks takes longer than a second key tile.
  int key_tiles = position / KEY_TILE - low / KEY_TILE + 1;
  int wanted_splits = key_tiles <= 2 * WARPS ? 1 : divide_up(key_tiles, WARPS * STAGES);
  int split_tiles = divide_up(key_tiles, min(wanted_splits, gridDim.z));
  int splits = divide_up(key_tiles, split_tiles);
  if (split >= splits) return;
  int first_key_tile = low / KEY_TILE + split * split_tiles + warp;
  int end_key_tile = min(low / KEY_TILE + (split + 1) * split_tiles, position / KEY_TILE + 1);

  u8* queries = shared_memory;
  auto stages_of = [&](int owner) {
    return queries + 16 * HEAD_BYTES + owner * STAGES * STAGE_BYTES;
  };
  auto page_of = [&](int key_tile) {
    return args.table(query_tile)[min(key_tile * KEY_TILE, position) / PAGE_TOKENS];
  };
  auto request = [&](int key_tile, u32 page, int stage) {
    u8* keys = stages_of(warp) + stage * STAGE_BYTES;
    if (key_tile < end_key_tile) {
      int high = position + !WRITES_CACHE;
      request_heads<KEY_TILE, 32>(keys, args.cached_keys, page, kv_head, key_tile * KEY_TILE, low,
                                  high);
      request_heads<KEY_TILE, 32, VALUE_DIM>(keys + VALUES_AT, args.cached_values, page, kv_head,
                                             key_tile * KEY_TILE, low, high,
                                             value_part * VALUE_DIM);
    }
    commit_copies();
  };
  u32 first_pages[STAGES];
  u32 last_page = page_of(position / KEY_TILE);
  UNROLL for (int i = 0; i < STAGES; i++) {
    first_pages[i] = page_of(first_key_tile + i * WARPS);
  }
  NormRope rotate_query(args, args.query_norm, args.scale * LOG2_E);
  NormRope rotate_key(args, args.key_norm, 1);
  auto fill_stages = [&] {
    UNROLL for (int i = 0; i < STAGES; i++) {
      request(first_key_tile + i * WARPS, first_pages[i], i);
    }
  };
  if (!LATE_LOADS) fill_stages();
  for (int head = heads + warp; head < 16; head += WARPS) {
    Head{}.store(shared_head(queries, head));
  }

  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (LATE_LOADS) fill_stages();
  u64 key_at = (u64(query_tile.row) * KV_HEADS + kv_head) * HEAD_DIM;
  Head key = WRITES_CACHE ? Head::load_rotary(args.keys + key_at) : Head{};
  Head value = WRITES_CACHE ? Head::load(args.values + key_at) : Head{};
  Head my_queries[divide_up(BLOCK_HEADS, WARPS)];
  UNROLL for (int i = 0; i * WARPS < BLOCK_HEADS; i++) {
    my_queries[i] = Head::load_rotary(
        args.query(query_tile.row, first_head + min(i * WARPS + warp, heads - 1)));
  }
  UNROLL for (int i = 0; i * WARPS < BLOCK_HEADS; i++) {
    if (i * WARPS + warp < heads) {
      rotate_query(my_queries[i], position).store(shared_head(queries, i * WARPS + warp));
    }
  }
  if (WRITES_CACHE) {
    key = rotate_key(key, position);
    value = value.as_value(args);
  }
  __syncthreads();

  FlashAttention<1, KEY_TILE> flash;
  auto query_shifts = shifts_of<16>(queries);
  for (int key_tile = first_key_tile, stage = 0; key_tile < end_key_tile;
       key_tile += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    u8* keys = stages_of(warp) + stage * STAGE_BYTES;
    u8* values = keys + VALUES_AT;
    u32 page_ahead = page_of(key_tile + STAGES * WARPS);
    await_copies<STAGES - 1>();
    __syncwarp();
    if (WRITES_CACHE && key_tile == position / KEY_TILE) {
      key.store(shared_head(keys, position % KEY_TILE));
      value.store_part(reinterpret_cast<u16*>(values + position % KEY_TILE * VALUE_BYTES),
                       value_part);
      if (head_tile == 0 && value_part == 0) {
        key.write_to_cache(reinterpret_cast<u16*>(args.cached_keys), last_page, kv_head, position);
        value.write_to_cache(reinterpret_cast<u16*>(args.cached_values), last_page, kv_head,
                             position);
      }
      __syncwarp();
    }
    auto key_shifts = shifts_of<KEY_TILE>(keys);
    auto value_shifts = shifts_of<KEY_TILE, VALUE_DIM>(values);
    flash.score(queries, keys);
    flash.unshift(query_shifts, key_shifts);
    flash.softcap();
    flash.mask(
        [&](int) { return int2{low - key_tile * KEY_TILE, position - key_tile * KEY_TILE}; });
    flash.online_softmax(value_shifts);
    flash.accumulate(values);
    __syncwarp();
    request(key_tile + STAGES * WARPS, page_ahead, stage);
  }

  auto of_warp = [&](int owner, int head) {
    return reinterpret_cast<Partial*>(stages_of(owner)) + head;
  };
  UNROLL for (int half = 0; half * 8 < BLOCK_HEADS; half++) {
    Partial* partial = of_warp(warp, 8 * half + lane / 4);
    float denominator = flash.row_denominator(0, half);
    if (8 * half + lane / 4 >= heads) continue;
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
  auto in_slot = [&](int slot, int head) {
    int slots = gridDim.z + (TWO_LEVELS ? FAN_IN : 0);
    return reinterpret_cast<Partial*>(args.partials) +
           ((index * QUERY_HEADS + first_head + head) * VALUE_PARTS + value_part) * slots + slot;
  };
  // Stores `gather(head, element)` for all heads: as their result if `is_whole`, else in a slot.
  auto merge = [&](bool is_whole, int slot, auto gather) {
    int end = heads * VALUE_DIM;
    for (int first = 4 * threadIdx.x; first < end; first += MERGE_ROUNDS * 4 * THREADS) {
      Destination destinations[MERGE_ROUNDS];
      Merged merged[MERGE_ROUNDS];
      UNROLL for (int i = 0; i < MERGE_ROUNDS; i++) {
        int at = min(first + i * 4 * THREADS, end - 4);
        destinations[i] = Destination(args, query_tile.row, first_head + at / VALUE_DIM,
                                      value_part * VALUE_DIM + at % VALUE_DIM);
        merged[i] = gather(at / VALUE_DIM, at % VALUE_DIM);
      }
      UNROLL for (int i = 0; i < MERGE_ROUNDS; i++) {
        int at = first + i * 4 * THREADS;
        if (at >= end) break;
        if (is_whole) {
          destinations[i].store(merged[i]);
        } else {
          merged[i].store(in_slot(slot, at / VALUE_DIM), at % VALUE_DIM);
        }
      }
    }
  };
  merge(splits == 1, split, [&](int head, int element) {
    return Merged::of<WARPS>(
        WARPS, element, [&](int i) { return of_warp(i, head); },
        [](const float* from) { return *reinterpret_cast<const float4*>(from); });
  });

  u32* arrivals = args.arrivals + (index * gridDim.y + blockIdx.y) * (TWO_LEVELS ? FAN_IN + 1 : 1);
  UNROLL_BY(1) for (int level = 0, count = splits, mine = split; count > 1; level++) {
    int group = mine / FAN_IN;
    int members = min(FAN_IN, count - group * FAN_IN);
    // The counter wraps to 0 with the last arrival, ready for the next launch.
    __threadfence();
    __syncthreads();
    bool last = threadIdx.x == 0 &&
                atomicInc(arrivals + (level ? FAN_IN : group), members - 1) == members - 1;
    if (!__syncthreads_or(last)) return;
    __threadfence();
    int first_slot = level ? gridDim.z : group * FAN_IN;
    count = TWO_LEVELS ? divide_up(count, FAN_IN) : 1;
    mine = group;
    merge(count == 1, gridDim.z + group, [&](int head, int element) {
      return Merged::of<FAN_IN>(
          members, element, [&](int i) { return in_slot(first_slot + i, head); },
          [](const float* from) { return __ldcg(reinterpret_cast<const float4*>(from)); });
    });
  }
}
