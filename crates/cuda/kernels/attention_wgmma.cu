// Prefill attention for Hopper. One warp copies keys and values, by turns, into a ring. Two
// warpgroups take 64 rows each. Each starts the scores of one block of keys together with the mix of
// the block before, and takes the softmax of the first while the second is still running.
#include "prefill.cuh"
#include "wgmma.cuh"

// A stage has the cache's own order: for each slice, a line for each key.
constexpr int LINE_BYTES = 2 * SLICE, SLICE_BYTES = KEYS * LINE_BYTES, STAGE_BYTES = DIM / SLICE * SLICE_BYTES;
constexpr int READERS = SPAN_ROWS / 16, QUERIES_AT = STAGES * STAGE_BYTES;
constexpr int SHIFTS_AT = QUERIES_AT + SPAN_ROWS * HEAD_BYTES, SHIFT_BYTES = 4 * KEYS;
using Stages = Ring<STAGES, STAGE_BYTES, SHIFTS_AT + 2 * STAGES * SHIFT_BYTES>;

// The shifts of a block's keys and values both arrive with its keys, and are read after that stage
// has been left. So they have a ring of their own, twice as long.
INLINE u8* stage_shifts(u32 stage) { return shared_memory + SHIFTS_AT + stage % (2 * STAGES) * SHIFT_BYTES; }

struct BlockShifts {
  Shifts<KEYS, 4> keys, values;

  INLINE BlockShifts(u32 stage) : keys(stage_shifts(stage)), values(stage_shifts(stage + 1)) {}
};

// A lane copies one slice of one page, and of that only what some row sees.
INLINE void copy_cache(const Prefill& block) {
  Stages stages;
  int lane = lane_id(), page_start = lane % Prefill::PAGES * PAGE_TOKENS, slice = lane / Prefill::PAGES;
  u32 stage = 0;
  for (int first = block.first_key(); first < block.high; first += KEYS) {
    int low = max(block.low - first, 0), high = min(block.high - first, KEYS);
    int from = max(low, page_start), lines = slice < DIM / SLICE ? min(high, page_start + PAGE_TOKENS) - from : 0;
    u32 page = lines > 0 ? block.args.table(block.span)[(first + from) / PAGE_TOKENS] : 0;
    // By now the readers have left the keys of three blocks back, so the shifts of four are free.
    UNROLL for (int i = 0; i < Prefill::PAGES; i++) {
      int key = i * PAGE_TOKENS + lane;
      u64 shift_at = shifts_offset(__shfl_sync(ALL_LANES, page, i), block.head / GROUP) + 4 * lane;
      copy4_or_zero(stage_shifts(stage) + 4 * key, block.args.cached_keys + shift_at, key >= low && key < high);
      copy4_or_zero(stage_shifts(stage + 1) + 4 * key, block.args.cached_values + shift_at, key >= low && key < high);
    }
    commit_copies();
    u64 source = halves_offset(page, block.head / GROUP) + (slice * PAGE_TOKENS + from - page_start) * LINE_BYTES;
    _Pragma("unroll 1") for (int values = 0; values < 2; values++, stage++) {
      if (stage >= STAGES) stages.await_empty(stage - STAGES);
      // The scores of the other keys are masked, but a zero share would not cancel a NaN value.
      if (values && high - low < KEYS) {
        uint4* parts = reinterpret_cast<uint4*>(shared_memory + stage % STAGES * STAGE_BYTES);
        for (int part = lane; part < STAGE_BYTES / 16; part += 32)
          if (int key = part / (LINE_BYTES / 16) % KEYS; key < low || key >= high) parts[part] = {};
        publish_shared();
      }
      await_copies<0>();
      __syncwarp();
      if (lane == 0) stages.full(stage).expect((high - low) * 2 * DIM);
      __syncwarp();
      const u8* cache = values ? block.args.cached_values : block.args.cached_keys;
      if (lines > 0) stages.full(stage).copy(stages.address(stage) + slice * SLICE_BYTES + from * LINE_BYTES, cache + source, lines * LINE_BYTES);
    }
  }
}

INLINE void attend(const Prefill& block, int warp) {
  const Args& args = block.args;
  Queries<16> queries(block, warp);
  u8* heads = shared_memory + QUERIES_AT + queries.first_row * HEAD_BYTES;
  queries.load(heads, Rotation(args, args.query_norm, args.scale * LOG2_E));
  __syncwarp();
  auto query_shifts = shifts_of<16>(heads);
  u32 fragments[DIM / 16][4], shares[KEYS / 16][4];
  UNROLL for (int step = 0; step < DIM / 16; step++) load_queries(fragments[step], heads, step), pin(fragments[step]);
  auto& scores = reinterpret_cast<float(&)[KEYS / 2]>(queries.flash.scores);
  auto& mix = reinterpret_cast<float(&)[DIM / 2]>(queries.flash.mix);
  Stages stages;

  auto score = [&](u32 stage) {
    u64 keys = descriptor(stages.address(stage), 16, 1024, true);
    pin(scores);
    begin_products();
    wgmma<false>(scores, fragments[0], keys);
    UNROLL for (int step = 1; step < DIM / 16; step++) wgmma(scores, fragments[step], keys + (step / 4 * SLICE_BYTES + step % 4 * 32) / 16);
    commit_products();
  };
  auto gather = [&](u32 stage) {
    u64 values = descriptor(stages.address(stage), SLICE_BYTES, 1024, true);
    pin(mix);
    begin_products();
    UNROLL for (int step = 0; step < KEYS / 16; step++) wgmma_transposed(mix, shares[step], values + step * LINE_BYTES);
    commit_products();
  };
  auto leave = [&](u32 stage, auto& sums) {
    pin(sums);
    if (lane_id() == 0) stages.empty(stage).arrive();
  };
  auto share = [&] {
    UNROLL for (int step = 0; step < KEYS / 16; step++) queries.flash.shares(shares[step], 0, step), pin(shares[step]);
  };
  // Waiting for the values here also keeps the compiler from moving the softmax behind the next wait
  // for products, which it should overlap.
  auto weigh = [&](u32 stage, int first, const BlockShifts& shifts) {
    leave(stage, scores);
    queries.flash.unshift(query_shifts, shifts.keys);
    queries.weigh(first, shifts.values);
    pin(scores);
    stages.await_full(stage + 1);
  };

  stages.await_full(0);
  score(0);
  await_products<0>();
  weigh(0, block.first_key(), BlockShifts(0));
  share();
  u32 stage = 2;
  for (int first = block.first_key() + KEYS; first < block.high; first += KEYS, stage += 2) {
    stages.await_full(stage);
    score(stage);
    gather(stage - 1);
    BlockShifts shifts(stage);
    await_products<1>();
    weigh(stage, first, shifts);
    await_products<0>();
    leave(stage - 1, mix);
    queries.flash.fade();
    share();
  }
  gather(stage - 1);
  await_products<0>();
  pin(mix);
  queries.store();
}

KERNEL(32 * WARPS, 1) {
  static_assert(WARPS == 4 + READERS && SLICE == 64, "three warpgroups, and a swizzled cache");
  static_assert(STAGES == 4 && PAGE_TOKENS == 32, "the ring of shifts, which a lane fills for each position of a page");
  if (!Prefill::wanted(args)) return;
  Prefill block(args);
  if (threadIdx.x == 0) Stages().init(1, READERS);
  __syncthreads();
  Running running = await_inputs(args.launch);
  release_next();
  int warp = warp_id();
  if (warp >= READERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == READERS) copy_cache(block);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    attend(block, warp);
  }
}
