// All of attention for sequences with one new row: norm, RoPE, cache write and softmax(q kᵀ) v.
//
// A block takes up to 16 query heads of one key head, and a share of the context; its warps take
// turns at units of 16 keys. Earlier steps wrote those, so they are requested before the wait. The
// warp that has the last unit adds the new key to it. Warps merge through shared memory. Where
// several blocks share a context, the last to finish merges them all, in a fixed order.
#include "flash.cuh"

constexpr int UNIT = 16, THREADS = 32 * WARPS, STAGE_BYTES = 2 * UNIT * HEAD_BYTES;
constexpr int HEAD_TILES = divide_up(GROUP, 16), MOST_HEADS = GROUP < 16 ? GROUP : 16;

// The softmax of one head over some of the keys.
struct __align__(16) Partial {
  float mix[DIM], highest, total;
};
static_assert(16 * sizeof(Partial) <= STAGES * STAGE_BYTES, "partials take the place of a warp's stages");

// Four elements of the merger of up to MOST partials. `at(i)` finds one; `load` reads from it.
struct Merged {
  float4 mix = {};
  float highest = NO_SCORE, total = 0;

  template <int MOST, class At, class Load> INLINE void add(int count, int element, At at, Load load) {
    float4 mixes[MOST], stats[MOST];
    UNROLL for (int i = 0; i < MOST; i++) {
      const Partial* partial = at(min(i, count - 1));
      mixes[i] = load(partial->mix + element), stats[i] = load(&partial->highest);
    }
    UNROLL for (int i = 0; i < MOST; i++) highest = fmaxf(highest, stats[i].x);
    UNROLL for (int i = 0; i < MOST; i++) {
      float weight = i < count ? power_of_two(stats[i].x - highest) : 0;
      mix = {mix.x + weight * mixes[i].x, mix.y + weight * mixes[i].y, mix.z + weight * mixes[i].z, mix.w + weight * mixes[i].w};
      total += weight * stats[i].y;
    }
  }

  INLINE void store(float* to) const {
    float factor = 1 / total;
    *reinterpret_cast<float4*>(to) = {mix.x * factor, mix.y * factor, mix.z * factor, mix.w * factor};
  }
};

KERNEL(THREADS, 1) {
  int index = blockIdx.x, key_head = blockIdx.y / HEAD_TILES, head_tile = blockIdx.y % HEAD_TILES, split = blockIdx.z;
  if (index >= args.launch.rows()) return;
  Span span = args.spans[index];
  int lane = lane_id(), warp = warp_id(), position = span.position, low = args.first_visible(position);
  int first_head = key_head * GROUP + 16 * head_tile, heads = min(16, GROUP - 16 * head_tile);

  // A context that one block can have in flight at once is not worth a second merge.
  int units = position / UNIT - low / UNIT + 1;
  int share = divide_up(units, min(divide_up(units, WARPS * STAGES), gridDim.z)), splits = divide_up(units, share);
  if (split >= splits) return;
  int first_unit = low / UNIT + split * share + warp, end_unit = min(low / UNIT + (split + 1) * share, position / UNIT + 1);

  u8* queries = shared_memory;
  auto stages_of = [&](int owner) { return queries + 16 * HEAD_BYTES + owner * STAGES * STAGE_BYTES; };
  auto page_of = [&](int unit) { return args.table(span)[min(unit * UNIT, position) / PAGE_TOKENS]; };
  auto request = [&](int unit, u32 page, int stage) {
    u8* keys = stages_of(warp) + stage * STAGE_BYTES;
    if (unit < end_unit) {
      request_heads<UNIT, 32>(keys, args.cached_keys, page, key_head, unit * UNIT, low, position);
      request_heads<UNIT, 32>(keys + STAGE_BYTES / 2, args.cached_values, page, key_head, unit * UNIT, low, position);
    }
    commit_copies();
  };
  u32 first_pages[STAGES], last_page = page_of(position / UNIT);
  UNROLL for (int i = 0; i < STAGES; i++) first_pages[i] = page_of(first_unit + i * WARPS);
  Rotation rotate_query(args, args.query_norm, args.scale * LOG2_E), rotate_key(args, args.key_norm, 1);
  UNROLL for (int i = 0; i < STAGES; i++) request(first_unit + i * WARPS, first_pages[i], i);
  for (int head = heads + warp; head < 16; head += WARPS) Head{}.store(shared_head(queries, head));

  Running running = await_inputs(args.launch);
  release_next();
  u64 query_at = (u64(span.row) * QUERY_HEADS + first_head) * DIM, key_at = (u64(span.row) * KEY_HEADS + key_head) * DIM;
  Head key = Head::load_rotary(args.keys + key_at), value = Head::load(args.values + key_at), mine[divide_up(MOST_HEADS, WARPS)];
  UNROLL for (int i = 0; i * WARPS < MOST_HEADS; i++) mine[i] = Head::load_rotary(args.queries + query_at + min(i * WARPS + warp, heads - 1) * DIM);
  UNROLL for (int i = 0; i * WARPS < MOST_HEADS; i++)
    if (i * WARPS + warp < heads) rotate_query(mine[i], position).store(shared_head(queries, i * WARPS + warp));
  key = rotate_key(key, position);
  __syncthreads();

  Flash<1, UNIT> flash;
  auto query_shifts = shifts_of<16>(queries);
  for (int unit = first_unit, stage = 0; unit < end_unit; unit += WARPS, stage = stage + 1 == STAGES ? 0 : stage + 1) {
    u8 *keys = stages_of(warp) + stage * STAGE_BYTES, *values = keys + STAGE_BYTES / 2;
    u32 page_ahead = page_of(unit + STAGES * WARPS);
    await_copies<STAGES - 1>();
    __syncwarp();
    if (unit == position / UNIT) {
      key.store(shared_head(keys, position % UNIT)), value.store(shared_head(values, position % UNIT));
      if (head_tile == 0) {
        key.cache(reinterpret_cast<u16*>(args.cached_keys), last_page, key_head, position);
        value.cache(reinterpret_cast<u16*>(args.cached_values), last_page, key_head, position);
      }
      __syncwarp();
    }
    auto key_shifts = shifts_of<UNIT>(keys), value_shifts = shifts_of<UNIT>(values);
    flash.score(queries, keys);
    flash.unshift(query_shifts, key_shifts);
    flash.softcap();
    flash.mask([&](int) { return int2{low - unit * UNIT, position - unit * UNIT}; });
    flash.soften(value_shifts);
    flash.gather(values);
    __syncwarp();
    request(unit + STAGES * WARPS, page_ahead, stage);
  }

  auto of_warp = [&](int owner, int head) { return reinterpret_cast<Partial*>(stages_of(owner)) + head; };
  UNROLL for (int half = 0; half * 8 < MOST_HEADS; half++) {
    Partial* partial = of_warp(warp, 8 * half + lane / 4);
    float total = flash.row_total(0, half);
    if (8 * half + lane / 4 >= heads) continue;
    if (lane % 4 == 0) partial->highest = flash.highest[0][half], partial->total = total;
    UNROLL for (int n = 0; n < DIM / 8; n++)
      reinterpret_cast<float2*>(partial->mix)[4 * n + lane % 4] = {flash.mix[0][n][2 * half], flash.mix[0][n][2 * half + 1]};
  }
  __syncthreads();

  auto of_block = [&](int block, int head) {
    return reinterpret_cast<Partial*>(args.partials) + (index * QUERY_HEADS + first_head + head) * gridDim.z + block;
  };
  for (int at = 4 * threadIdx.x; at < heads * DIM; at += 4 * THREADS) {
    Merged merged;
    merged.add<WARPS>(WARPS, at % DIM, [&](int i) { return of_warp(i, at / DIM); },
                      [](const float* from) { return *reinterpret_cast<const float4*>(from); });
    if (splits == 1) {
      merged.store(args.output + query_at + at);
    } else {
      Partial* partial = of_block(split, at / DIM);
      *reinterpret_cast<float4*>(partial->mix + at % DIM) = merged.mix;
      if (at % DIM == 0) *reinterpret_cast<float4*>(&partial->highest) = {merged.highest, merged.total, 0, 0};
    }
  }
  if (splits == 1) return;

  // The counter wraps to 0 with the last arrival, ready for the next launch.
  __threadfence();
  __syncthreads();
  bool last = threadIdx.x == 0 && atomicInc(args.arrivals + index * gridDim.y + blockIdx.y, splits - 1) == splits - 1;
  if (!__syncthreads_or(last)) return;
  __threadfence();
  for (int at = 4 * threadIdx.x; at < heads * DIM; at += 4 * THREADS) {
    Merged merged;
    merged.add<MOST_SPLITS>(splits, at % DIM, [&](int i) { return of_block(i, at / DIM); },
                            [](const float* from) { return __ldcg(reinterpret_cast<const float4*>(from)); });
    merged.store(args.output + query_at + at);
  }
}
