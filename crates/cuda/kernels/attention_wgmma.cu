// Prefill flash attention, softmax(Q Kᵀ) V, on `wgmma` (Hopper), with warp specialisation.
//
// A block takes BLOCK_QUERIES queries, and one part of the values. Two producer warps copy blocks
// of K and of V into a ring of stages. Two consumer warpgroups take 64 queries each. A consumer
// issues Q Kᵀ for one block of keys together with P V for the block before, and computes the
// softmax of the former while the other consumer has the tensor cores.
#include "attention_prefill.cuh"
#include "wgmma.cuh"

// Keys, values and queries all have the KV cache's layout: for each slice, one line per head.
constexpr int LINE_BYTES = 2 * SLICE;
constexpr int SLICE_BYTES = KEYS * LINE_BYTES;
constexpr int KEYS_BYTES = HEAD_DIM / SLICE * SLICE_BYTES;
constexpr int VALUES_BYTES = VALUE_DIM / SLICE * SLICE_BYTES;
constexpr int QUERY_SLICE_BYTES = BLOCK_QUERIES * LINE_BYTES;
constexpr int CONSUMERS = BLOCK_QUERIES / 16;
constexpr int STAGES = 4;
constexpr int QUERIES_AT = STAGES / 2 * (KEYS_BYTES + VALUES_BYTES);
constexpr int QUERY_SHIFTS_AT = QUERIES_AT + HEAD_DIM / SLICE * QUERY_SLICE_BYTES;
constexpr int SHIFTS_AT = QUERY_SHIFTS_AT + 4 * BLOCK_QUERIES;
constexpr int SHIFT_BYTES = 4 * KEYS;

// Even stages hold keys, and odd ones values.
struct Stages : Ring<STAGES, 0, SHIFTS_AT + 2 * STAGES * SHIFT_BYTES> {
  static INLINE u32 offset(u32 stage) {
    return stage % STAGES / 2 * (KEYS_BYTES + VALUES_BYTES) + stage % 2 * KEYS_BYTES;
  }
  INLINE u32 address(u32 stage) const { return start + offset(stage); }
};

// The shifts of a block's keys and values arrive with its keys, but are read after that stage is
// released. They therefore have a ring of their own, twice as long.
INLINE u8* stage_shifts(u32 stage) {
  return shared_memory + SHIFTS_AT + stage % (2 * STAGES) * SHIFT_BYTES;
}

struct BlockShifts {
  Shifts<KEYS, 4> keys, values;

  INLINE BlockShifts(u32 stage) : keys(stage_shifts(stage)), values(stage_shifts(stage + 1)) {}
};

// Starts copying the shifts of a block's keys and values. The first lanes have its pages.
INLINE void request_shifts(const Prefill& block, u32 stage, u32 page, int low, int high) {
  UNROLL for (int i = 0; i < Prefill::PAGES; i++) {
    int key = i * PAGE_TOKENS + lane_id();
    u64 at = shifts_offset(__shfl_sync(ALL_LANES, page, i), block.kv_head()) + 4 * lane_id();
    bool wanted = key >= low && key < high;
    copy4_or_zero(stage_shifts(stage) + 4 * key, block.args.cached_keys + at, wanted);
    copy4_or_zero(stage_shifts(stage + 1) + 4 * key, block.args.cached_values + at, wanted);
  }
  commit_copies();
}

// Zeroes the values outside the visible range. Their probabilities are 0, but 0 × NaN is NaN.
INLINE void clear_hidden_values(u32 stage, int low, int high) {
  uint4* parts = reinterpret_cast<uint4*>(shared_memory + Stages::offset(stage));
  for (int part = lane_id(); part < VALUES_BYTES / 16; part += 32) {
    if (int key = part / (LINE_BYTES / 16) % KEYS; key < low || key >= high) parts[part] = {};
  }
  fence_async_proxy();
}

// The producer of the keys, or of the values. Each has its own warp, so that neither waits for the
// other's stage. A lane copies one slice of one page, and only the positions that some query sees.
template <bool VALUES>
INLINE void copy_cache(const Prefill& block) {
  constexpr int DIM = VALUES ? VALUE_DIM : HEAD_DIM;
  const u8* cache = VALUES ? block.args.cached_values + block.value_part * PAGE_TOKENS * 2 * DIM
                           : block.args.cached_keys;
  Stages stages;
  int page_start = lane_id() % Prefill::PAGES * PAGE_TOKENS;
  int slice = lane_id() / Prefill::PAGES;
  u32 stage = VALUES;
  for (int first = block.first_key(); first < block.high; first += KEYS, stage += 2) {
    int low = max(block.low - first, 0);
    int high = min(block.high - first, KEYS);
    int from = max(low, page_start);
    int lines = min(high, page_start + PAGE_TOKENS) - from;
    u32 page = lines > 0 ? block.args.table(block.query_tile)[(first + from) / PAGE_TOKENS] : 0;
    // The consumers have released the keys of three blocks back, so the shift buffers of four
    // blocks back are free to reuse.
    if (!VALUES) request_shifts(block, stage, page, low, high);
    u64 source = slices_offset(page, block.kv_head()) +
                 (slice * PAGE_TOKENS + from - page_start) * LINE_BYTES;
    if (stage >= STAGES) stages.await_empty(stage - STAGES);
    if (VALUES && high - low < KEYS) clear_hidden_values(stage, low, high);
    if (!VALUES) await_copies<0>();
    __syncwarp();
    if (lane_id() == 0) stages.full(stage).expect((high - low) * 2 * DIM);
    __syncwarp();
    if (lines > 0 && slice < DIM / SLICE) {
      stages.full(stage).copy(stages.address(stage) + slice * SLICE_BYTES + from * LINE_BYTES,
                              cache + source, lines * LINE_BYTES);
    }
  }
}

// Brings the queries of the block one wave later into L2, since nothing hides its wait for them.
INLINE void prefetch_later_queries(const Args& args) {
  u32 later = blockIdx.x + MULTIPROCESSORS;
  if (later >= gridDim.x || Prefill::tile_index(later) >= args.launch.rows()) return;
  QueryTile tile = args.query_tiles[Prefill::tile_index(later)];
  for (int row = lane_id(); row < tile.rows; row += 32) {
    const float* query = args.query(tile.row + row, Prefill::head_set(later));
    UNROLL for (int at = 0; at < HEAD_DIM; at += 32) { prefetch_line(query + at); }
  }
}

// The index of an element of the queries in shared memory.
INLINE u32 query_index(u32 query, u32 element) {
  return (element / SLICE * BLOCK_QUERIES + query) * SLICE + (element % SLICE ^ query % 8 * 8);
}

// A warp's operand A for each step of 16 elements. `first` is its first query. Reading it from
// shared memory for every block of keys is slower, but wide heads have no registers for it.
struct QueryOperands {
#if SHARED_QUERIES
  u64 start;

  INLINE QueryOperands(int first)
      : start(descriptor(shared_address(shared_memory) + QUERIES_AT + first / 64 * 64 * LINE_BYTES,
                         16, 1024, true)) {}
  INLINE u64 operator[](int step) const {
    return start + (step / 4 * QUERY_SLICE_BYTES + step % 4 * 32) / 16;
  }
#else
  u32 fragments[HEAD_DIM / 16][4];

  INLINE QueryOperands(int first) {
    UNROLL for (int step = 0; step < HEAD_DIM / 16; step++) {
      u32 index = query_index(first + lane_id() % 16, step * 16 + lane_id() / 16 * 8);
      load_matrices(fragments[step], shared_memory + QUERIES_AT + 2 * index);
    }
  }
  INLINE auto& operator[](int step) const { return fragments[step]; }
#endif
};

// A warpgroup's named barriers: one for its own warps, and one at which the other warpgroup hands
// over the tensor cores. Taking turns keeps one's softmax beside the other's GEMMs.
struct Warpgroup {
  int index;

  INLINE void sync() const { asm volatile("bar.sync %0, 128;" ::"r"(1 + index) : "memory"); }
  INLINE void take_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(3 + index) : "memory"); }
  INLINE void pass_turn() const { asm volatile("bar.arrive %0, 256;" ::"r"(4 - index) : "memory"); }
};

// The most that a lane's probabilities in one row and block may add up to. Each then fits an f16.
constexpr float MAX_PROBABILITY_SUM = 0x1p14f;

// Online softmax with lazy rescaling. `row_max` need not be the true maximum, so scores are first
// exponentiated against the one they have. Only a row whose probabilities then grow too large looks
// for its new maximum, and rescales its accumulator. Values' shifts work as in `online_softmax`.
template <class ValueShifts>
INLINE void lazy_softmax(FlashAttention<1, KEYS>& flash, const ValueShifts& values, bool is_first,
                         u32 (&probabilities)[KEYS / 16][4]) {
  if (values.any) flash.for_each_score([&](int, int key, float& score) { score += values[key]; });
  float sums[2] = {is_first ? INFINITE : 0, is_first ? INFINITE : 0};
  bool overflows = is_first;
  do {
    if (overflows) {
      UNROLL for (int row = 0; row < 2; row++) {
        float old_max = flash.row_max[0][row];
        float new_max = flash.new_max(row);
        if (warp_reduce<4>(sums[row], Max()) > MAX_PROBABILITY_SUM) flash.row_max[0][row] = new_max;
        flash.rescale_factors[0][row] = fast_exp2(old_max - flash.row_max[0][row]);
        flash.denominator[0][row] *= flash.rescale_factors[0][row];
      }
      flash.rescale();
    }
    sums[0] = sums[1] = 0;
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      int row = i % 2;
      float first = fast_exp2(flash.scores[0][i / 2][2 * row] - flash.row_max[0][row]);
      float second = fast_exp2(flash.scores[0][i / 2][2 * row + 1] - flash.row_max[0][row]);
      sums[row] = sums[row] + first + second;
      probabilities[i / 4][i % 4] = pack(first, second);
    }
    overflows = __any_sync(ALL_LANES, fmaxf(sums[0], sums[1]) > MAX_PROBABILITY_SUM);
  } while (overflows);
  if (values.any) {
    // Without this, the compiler would keep every exponential above in a register.
    fence_registers(flash.row_max[0]);
    sums[0] = sums[1] = 0;
    flash.for_each_score([&](int row, int key, float& score) {
      float probability = fast_exp2(score - flash.row_max[0][row]);
      sums[row] = fmaf(probability, shift_factor(-values[key]), sums[row]);
    });
  }
  UNROLL for (int row = 0; row < 2; row++) {
    flash.denominator[0][row] = __fadd_rn(flash.denominator[0][row], sums[row]);
  }
}

// A consumer warp, with 16 queries.
INLINE void attend(const Prefill& block, int warp) {
  const Args& args = block.args;
  Queries<16> queries(block, warp);
  u8* shifts = shared_memory + QUERY_SHIFTS_AT + 4 * queries.first;
  queries.load(NormRope::of_queries(args, args.scale * LOG2_E), [&](int row, const Head& query) {
    query.store_rounded(reinterpret_cast<u16*>(shared_memory + QUERIES_AT), shifts + 4 * row,
                        [&](int i) { return query_index(queries.first + row, i); });
  });
  // With SHARED_QUERIES, the tensor cores read those of the whole warpgroup.
  Warpgroup warpgroup = {warp / 4};
  fence_async_proxy();
  warpgroup.sync();
  QueryOperands operands(queries.first);
  Shifts<16, 4> query_shifts(shifts);
  u32 probabilities[KEYS / 16][4];
  auto& scores = reinterpret_cast<float (&)[KEYS / 2]>(queries.flash.scores);
  auto& accumulator = reinterpret_cast<float (&)[VALUE_DIM / 2]>(queries.flash.accumulator);
  Stages stages;

  auto score = [&](u32 stage) {
    u64 keys = descriptor(stages.address(stage), 16, 1024, true);
    fence_registers(scores);
    wgmma_fence();
    wgmma<false>(scores, operands[0], keys);
    UNROLL for (int step = 1; step < HEAD_DIM / 16; step++) {
      wgmma(scores, operands[step], keys + (step / 4 * SLICE_BYTES + step % 4 * 32) / 16);
    }
    wgmma_commit();
  };
  auto accumulate = [&](u32 stage) {
    u64 values = descriptor(stages.address(stage), SLICE_BYTES, 1024, true);
    fence_registers(accumulator);
    wgmma_fence();
    UNROLL for (int step = 0; step < KEYS / 16; step++) {
      wgmma_transposed(accumulator, probabilities[step], values + step * LINE_BYTES);
    }
    wgmma_commit();
  };
  auto release = [&](u32 stage, auto& sums) {
    fence_registers(sums);
    if (lane_id() == 0) stages.empty(stage).arrive();
  };
  auto prepare_scores = [&](u32 stage, int first, const BlockShifts& shifts) {
    release(stage, scores);
    queries.flash.unshift(query_shifts, shifts.keys);
    queries.cap_and_mask(first);
  };
  auto softmax = [&](u32 stage, const BlockShifts& shifts, bool is_first) {
    lazy_softmax(queries.flash, shifts.values, is_first, probabilities);
    UNROLL for (auto& fragment : probabilities) { fence_registers(fragment); }
    stages.await_full(stage + 1);
  };

  if (warpgroup.index == 1) warpgroup.pass_turn();
  stages.await_full(0);
  score(0);
  BlockShifts first_shifts(0);
  wgmma_wait<0>();
  prepare_scores(0, block.first_key(), first_shifts);
  softmax(0, first_shifts, true);
  u32 stage = 2;
  for (int first = block.first_key() + KEYS; first < block.high; first += KEYS, stage += 2) {
    stages.await_full(stage);
    warpgroup.take_turn();
    score(stage);
    BlockShifts shifts(stage);
    accumulate(stage - 1);
    warpgroup.pass_turn();
    wgmma_wait<1>();
    prepare_scores(stage, first, shifts);
    wgmma_wait<0>();
    release(stage - 1, accumulator);
    softmax(stage, shifts, false);
  }
  if (warpgroup.index == 0) warpgroup.take_turn();
  accumulate(stage - 1);
  wgmma_wait<0>();
  fence_registers(accumulator);
  queries.store();
}

KERNEL(32 * WARPS, 1) {
  static_assert(WARPS == 4 + CONSUMERS && SLICE == 64 && !INT8_CACHE,
                "three warpgroups, and swizzled f16");
  static_assert(PAGE_TOKENS == 32, "a lane copies the shift of one position of a page");
  if (!Prefill::wanted(args)) return;
  Prefill block(args);
  if (threadIdx.x == 0) Stages().init(1, CONSUMERS);
  __syncthreads();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  int warp = warp_id();
  if (warp >= CONSUMERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == CONSUMERS) copy_cache<false>(block);
    if (warp == CONSUMERS + 1) copy_cache<true>(block);
    if (warp == CONSUMERS + 2 && WHOLE_TILES) prefetch_later_queries(args);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    attend(block, warp);
  }
}
