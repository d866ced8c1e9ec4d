// output = convolution(silu(norm(input))) + bias + residual, on `wgmma` (Hopper).
//
// The kernel is persistent: one block per SM loops over work tiles. One producer warpgroup loads
// patches. Two consumer warpgroups multiply, 64 output channels each, with weights loaded from
// global memory straight to registers.
#include "convolution_tile.cuh"
#include "wgmma.cuh"

constexpr int STAGE_BYTES = divide_up(PATCH_BYTES, 128) * 128;
using Patches = Ring<STAGES, STAGE_BYTES, STAGES * STAGE_BYTES>;

// `wgmma`s are issued two steps at a time. The weights are prefetched into a ring of AHEAD register
// sets, whose size divides PAIRS so that its indices are compile-time constants.
constexpr int PAIRS = 2 * SIZE * SIZE;
constexpr int AHEAD = PAIRS % 6 == 0 ? 6 : PAIRS % 4 == 0 ? 4 : 2;

// The producer. It starts loading each patch before it activates the previous one.
INLINE void load_patches(const Args& args, const TileScheduler& scheduler) {
  Patches patches;
  Patch<128> last;
  u32 stage = 0;
  auto hand_over = [&] {
    last.activate();
    fence_async_proxy();
    patches.full(stage - 1).arrive();
  };
  for (u32 index = blockIdx.x; index < scheduler.count; index += gridDim.x) {
    WorkTile work(args, scheduler, index);
    for (int channel = 0; channel < args.from.channels; channel += TILE_COLUMNS) {
      UNROLL_BY(1) for (int phase = 0; phase < PHASES * PHASES; phase++, stage++) {
        if (stage >= STAGES) patches.await_empty(stage - STAGES);
        Patch<128> next(work, shared_memory + stage % STAGES * STAGE_BYTES, channel, phase);
        await_copies<1>();
        if (stage > 0) hand_over();
        last = next;
      }
    }
  }
  await_copies<0>();
  hand_over();
}

INLINE void multiply_patches(const Args& args, const TileScheduler& scheduler, int warp) {
  Patches patches;
  u32 stage = 0;
  int steps = divide_up(args.from.channels, TILE_COLUMNS) * 2 * PAIRS;
  auto release = [&] {
    if (lane_id() == 0) patches.empty(stage).arrive();
    stage++;
  };

  for (u32 index = blockIdx.x; index < scheduler.count; index += gridDim.x) {
    WorkTile work(args, scheduler, index);
    if (work.first_strip + warp / 4 * 4 >= args.filter.strips()) {
      for (int i = 0; i < steps / (2 * PAIRS) * PHASES * PHASES; i++) {
        patches.await_full(stage);
        __syncwarp();
        release();
      }
      continue;
    }
    Strip strip = work.strip(warp);
    u32 a[AHEAD][2][4];
    auto request = [&](int slot, int step) {
      UNROLL for (int i = 0; i < 2; i++) {
        load_weights(a[slot][i], strip, min(step, steps - 2) + i);
      }
    };
    UNROLL for (int slot = 0; slot < AHEAD - 1; slot++) { request(slot, 2 * slot); }
    float accumulators[4 * TILE_ROWS] = {};
    fence_registers(accumulators);

    for (int step = 0; step < steps; step += 2 * PAIRS) {
      int pair = 0;
      for_each_phase([&](int phase_y, int phase_x) {
        patches.await_full(stage);
        u64 patch = descriptor(patches.address(stage), PLANE_BYTES, 16 * PATCH_WIDTH, false);
        for_each_tap(phase_y, phase_x, [&](int y, int x) {
          UNROLL for (int half = 0; half < 2; half++, pair++) {
            fence_registers(a[pair % AHEAD][0]);
            fence_registers(a[pair % AHEAD][1]);
            wgmma_fence();
            UNROLL for (int i = 0; i < 2; i++) {
              wgmma(accumulators, a[pair % AHEAD][i],
                    patch + (2 * half + i) * 2 * PLANE_BYTES / 16 + y * PATCH_WIDTH + x);
            }
            wgmma_commit();
            wgmma_wait<1>();
            request((pair + AHEAD - 1) % AHEAD, step + 2 * (pair + AHEAD - 1));
          }
        });
        wgmma_wait<0>();
        release();
      });
    }
    fence_registers(accumulators);
    work.store(accumulators, warp);
  }
}

KERNEL(32 * WARPS, 1) {
  static_assert(WARPS == 4 + TILE_STRIPS, "three warpgroups");
  if (threadIdx.x == 0) Patches().init(128, TILE_STRIPS);
  __syncthreads();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  TileScheduler scheduler(args);
  int warp = warp_id();
  if (warp >= TILE_STRIPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    load_patches(args, scheduler);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    multiply_patches(args, scheduler, warp);
  }
}
