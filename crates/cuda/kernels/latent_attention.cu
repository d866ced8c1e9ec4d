// Flash attention over cached latents, softmax(q Kᵀ + latent_query Cᵀ) C, on `mma`, for prefill and
// decode.
//
// A latent is too wide for one warp's registers, so two warps share 16 queries. Each holds half of
// their elements and half of their results, and they add their parts of the scores through shared
// memory. A page of latents is loaded once, and serves as keys and as values.
//
// Grid: (BLOCK_QUERIES of the tile's queries, query tile, KV split). With WRITES_CACHE, the blocks
// that read the tile's own positions first write them, also into any stage that is already loaded.
#include "latent.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int BLOCK_QUERIES = 16 * WARPS / VALUE_PARTS;
constexpr int LATENTS_AT = PAGE_TOKENS * KEY_BYTES;
constexpr int STAGE_BYTES = LATENTS_AT + PAGE_TOKENS * VALUE_BYTES;
static_assert(VALUE_PARTS == 2 && HEAD_DIM == 64,
              "a warp of a pair has two steps of the rotary part");

using Flash = FlashAttention<1, PAGE_TOKENS>;

// STEPS fragments of operand A, with the shifts that a lane's two queries were rounded with.
template <int STEPS>
struct QueryFragments {
  u32 at[STEPS][4];
  int shifts[2];

  // `pair(step, column)` gives two adjacent elements of one of the lane's queries.
  template <class Pair>
  INLINE void load(int half, float factor, Pair pair) {
    float2 pairs[2 * STEPS];
    float absmax = 0;
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      pairs[i] = pair(i / 2, i % 2 * 8 + lane_id() % 4 * 2);
      absmax = fmaxf(absmax, fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
    }
    shifts[half] =
        Rounding<u16>::shift(__float_as_uint(warp_reduce<4>(absmax, Max()) * fabsf(factor)));
    factor *= shift_factor(-shifts[half]);
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      at[i / 2][i % 2 * 2 + half] = pack(pairs[i].x * factor, pairs[i].y * factor);
    }
  }

  // Sets the scores to the products with heads of BYTES each, at every STRIDE-th step from `first`.
  template <int BYTES, int STRIDE>
  INLINE void score(Flash& flash, const u8* heads, int first) const {
    flash.for_each_score([](int, int, float& score) { score = 0; });
    UNROLL for (int i = 0; i < STEPS * PAGE_TOKENS / 16; i++) {
      int step = i / (PAGE_TOKENS / 16);
      int n = i % (PAGE_TOKENS / 16) * 2;
      u32 b[4];
      load_keys<BYTES>(b, heads + 8 * n * BYTES, first + step * STRIDE);
      mma(flash.scores[0][n], at[step], b[0], b[1]);
      mma(flash.scores[0][n + 1], at[step], b[2], b[3]);
    }
    auto key_shifts = shifts_of<PAGE_TOKENS, BYTES>(heads);
    if (!key_shifts.any && !shifts[0] && !shifts[1]) return;
    flash.for_each_score([&](int half, int key, float& score) {
      score = score * shift_factor(key_shifts[key]) * shift_factor(shifts[half]);
    });
  }
};

// A warp's part of the scores in shared memory, in the layout of its registers.
struct SharedScores {
  Vec<4>* mine;

  INLINE SharedScores(int warp)
      : mine(reinterpret_cast<Vec<4>*>(shared_memory + STAGES * STAGE_BYTES) +
             warp * 4 * PAGE_TOKENS + lane_id()) {}

  INLINE void store(const Flash& flash) const {
    UNROLL for (int n = 0; n < PAGE_TOKENS / 8; n++) {
      const float* four = flash.scores[0][n];
      mine[32 * n] = {four[0], four[1], four[2], four[3]};
    }
  }
  INLINE void add_to(Flash& flash) const {
    UNROLL for (int n = 0; n < PAGE_TOKENS / 8; n++) {
      Vec<4> four = mine[32 * n];
      UNROLL for (int i = 0; i < 4; i++) {
        flash.scores[0][n][i] = __fadd_rn(flash.scores[0][n][i], four.at[i]);
      }
    }
  }
};

KERNEL(THREADS, 1) {
  if (blockIdx.y >= args.launch.rows()) return;
  QueryTile tile = args.query_tiles[blockIdx.y];
  int count = tile.rows * QUERY_HEADS;
  int block_first = blockIdx.x * BLOCK_QUERIES;
  if (block_first >= count) return;
  KvSplits splits(tile);
  if (blockIdx.z >= splits.count) return;
  int warp = warp_id();
  int part = warp % VALUE_PARTS;
  int first_query = block_first + warp / VALUE_PARTS * 16;
  // A query past the last repeats it, and stores nothing.
  auto query_of = [&](int index) { return min(first_query + index, count - 1); };
  auto position_of = [&](int index) { return tile.position + query_of(index) / QUERY_HEADS; };

  int first_page = blockIdx.z * splits.pages;
  int high = tile.position + (min(block_first + BLOCK_QUERIES, count) - 1) / QUERY_HEADS + 1;
  int end_page = min(first_page + splits.pages, divide_up(high, PAGE_TOKENS));
  auto stage = [](u32 page) { return shared_memory + page % STAGES * STAGE_BYTES; };
  auto request = [&](int index, int high) {
    if (index < end_page) {
      u32 page = args.table(tile)[index];
      request_heads<PAGE_TOKENS, THREADS>(stage(index), args.cached_keys, page, 0,
                                          index * PAGE_TOKENS, 0, high);
      request_heads<PAGE_TOKENS, THREADS, RESULT_DIM, RESULT_DIM>(
          stage(index) + LATENTS_AT, args.cached_values, page, 0, index * PAGE_TOKENS, 0, high);
    }
    commit_copies();
  };
  auto fill_stages = [&](int high) {
    UNROLL for (int i = 0; i < STAGES - 1; i++) { request(first_page + i, high); }
  };
  // Earlier steps wrote what lies before a decode. A warp takes one of its new rows.
  if (WRITES_CACHE) fill_stages(tile.position);
  int new_row = WARPS - 1 - warp;
  int new_position = tile.position + new_row;
  int new_page = new_position / PAGE_TOKENS;
  bool writes =
      WRITES_CACHE && new_row < tile.rows && new_page >= first_page && new_page < end_page;
  u32 written_page = writes ? args.table(tile)[new_page] : 0;
  auto rotate_key = NormRope::of_keys(args);

  if (WRITES_CACHE) {
    await_copies<0>();
    __syncthreads();
  }

  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!WRITES_CACHE) fill_stages(high);
  if (writes) {
    NewPosition fresh(args, rotate_key, tile.row + new_row, 0, new_position);
    if (new_page < first_page + STAGES - 1) {
      int line = new_position % PAGE_TOKENS;
      fresh.key.store_shared<u16>(stage(new_page) + line * KEY_BYTES);
      fresh.value.store_shared<u16>(stage(new_page) + LATENTS_AT + line * VALUE_BYTES);
    }
    fresh.write(args, written_page, 0, new_position);
  }
  bool is_active = first_query < count;
  QueryFragments<VALUE_DIM / 16> latent;
  QueryFragments<2> rotary;
  UNROLL for (int half = 0; is_active && half < 2; half++) {
    int index = lane_id() / 4 + 8 * half;
    u64 query = u64(tile.row) * QUERY_HEADS + query_of(index);
    float factor = args.scale * LOG2_E;
    latent.load(half, factor, [&](int step, int column) {
      return *reinterpret_cast<const float2*>(args.latent_queries + query * RESULT_DIM +
                                              part * VALUE_DIM + 16 * step + column);
    });
    rotary.load(half, factor * args.magnitude, [&](int step, int column) {
      auto element = [&](int pair) {
        const float* from = args.queries + query * HEAD_DIM + pair;
        float2 both =
            turned({from[0], from[HEAD_DIM / 2]}, position_of(index), args.frequencies[pair]);
        return step ? both.y : both.x;
      };
      return float2{element(16 * part + column), element(16 * part + column + 1)};
    });
  }

  Flash flash;
  for (int page = first_page; page < end_page; page++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    request(page + STAGES - 1, high);
    int first_key = page * PAGE_TOKENS;
    if (!is_active || first_key > position_of(15)) continue;
    const u8* latents = stage(page) + LATENTS_AT;
    SharedScores own(warp);
    rotary.score<KEY_BYTES, 2>(flash, stage(page), part);
    own.store(flash);
    latent.score<VALUE_BYTES, 1>(flash, latents, part * VALUE_DIM / 16);
    own.add_to(flash);
    own.store(flash);
    asm volatile("bar.sync %0, 64;" ::"r"(1 + warp / VALUE_PARTS) : "memory");
    SharedScores(warp ^ 1).add_to(flash);
    if (first_key + PAGE_TOKENS - 1 > position_of(0)) {
      flash.mask([&](int index) { return int2{0, position_of(index) - first_key}; });
    }
    flash.online_softmax(shifts_of<PAGE_TOKENS, VALUE_BYTES>(latents));
    flash.accumulate(latents + part * 2 * VALUE_DIM);
  }

  UNROLL for (int half = 0; half < 2; half++) {
    int query = first_query + lane_id() / 4 + 8 * half;
    float denominator = flash.row_denominator(0, half);
    if (query >= count) continue;
    float* to = args.output + (u64(tile.row) * QUERY_HEADS + query) * RESULT_DIM;
    float factor = 1 / denominator;
    if (SPLITS > 1 && splits.count > 1) {
      Partial* partial = partials_of(args, blockIdx.y, query) + blockIdx.z;
      partial->row_max = flash.row_max[0][half];
      partial->denominator = denominator;
      to = partial->accumulator;
      factor = 1;
    }
    UNROLL for (int n = 0; n < VALUE_DIM / 8; n++) {
      const float* pair = flash.accumulator[0][n] + 2 * half;
      Vec<2>::in(to + part * VALUE_DIM + 8 * n + lane_id() % 4 * 2) = {pair[0] * factor,
                                                                       pair[1] * factor};
    }
  }
}
