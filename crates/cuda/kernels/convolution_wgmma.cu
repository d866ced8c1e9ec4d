// The convolution for Hopper. One block on each multiprocessor works through its share of the jobs.
// One warpgroup loads patches; two multiply, 64 output channels each, with weights that come from
// global memory straight to registers.
#include "convolution_job.cuh"
#include "wgmma.cuh"

constexpr int STAGE_BYTES = divide_up(PATCH_BYTES, 128) * 128;
using Patches = Ring<STAGES, STAGE_BYTES, STAGES * STAGE_BYTES>;

// Products are issued two steps at a time, from a ring of registers that fits the filter evenly.
constexpr int PAIRS = 2 * SIZE * SIZE, AHEAD = PAIRS % 6 == 0 ? 6 : PAIRS % 4 == 0 ? 4 : 2;

// Each patch is requested before the one ahead of it is activated.
INLINE void load_patches(const Args& args, const Jobs& jobs) {
  Patches patches;
  Patch<128> last;
  u32 stage = 0;
  auto hand_over = [&] {
    last.activate();
    publish_shared();
    patches.full(stage - 1).arrive();
  };
  for (u32 index = blockIdx.x; index < jobs.count; index += gridDim.x) {
    Job job(args, jobs, index);
    for (int channel = 0; channel < args.from.channels; channel += TILE_COLUMNS) {
      _Pragma("unroll 1") for (int phase = 0; phase < PHASES * PHASES; phase++, stage++) {
        if (stage >= STAGES) patches.await_empty(stage - STAGES);
        Patch<128> next(job, shared_memory + stage % STAGES * STAGE_BYTES, channel, phase);
        await_copies<1>();
        if (stage > 0) hand_over();
        last = next;
      }
    }
  }
  await_copies<0>();
  hand_over();
}

INLINE void multiply_patches(const Args& args, const Jobs& jobs, int warp) {
  Patches patches;
  u32 stage = 0;
  int steps = divide_up(args.from.channels, TILE_COLUMNS) * 2 * PAIRS;
  auto leave = [&] {
    if (lane_id() == 0) patches.empty(stage).arrive();
    stage++;
  };

  for (u32 index = blockIdx.x; index < jobs.count; index += gridDim.x) {
    Job job(args, jobs, index);
    if (job.first_strip + warp / 4 * 4 >= args.filter.strips()) {
      for (int i = 0; i < steps / (2 * PAIRS) * PHASES * PHASES; i++) patches.await_full(stage), __syncwarp(), leave();
      continue;
    }
    Strip strip = job.strip(warp);
    u32 a[AHEAD][2][4];
    auto request = [&](int slot, int step) {
      UNROLL for (int i = 0; i < 2; i++) load_weights(a[slot][i], strip, min(step, steps - 2) + i);
    };
    UNROLL for (int slot = 0; slot < AHEAD - 1; slot++) request(slot, 2 * slot);
    float sums[4 * TILE_ROWS] = {};
    pin(sums);

    for (int step = 0; step < steps; step += 2 * PAIRS) {
      int pair = 0;
      for_each_phase([&](int phase_y, int phase_x) {
        patches.await_full(stage);
        u64 patch = descriptor(patches.address(stage), PLANE_BYTES, 16 * PATCH_WIDTH, false);
        for_each_tap(phase_y, phase_x, [&](int y, int x) {
          UNROLL for (int half = 0; half < 2; half++, pair++) {
            pin(a[pair % AHEAD][0]), pin(a[pair % AHEAD][1]);
            begin_products();
            UNROLL for (int i = 0; i < 2; i++)
              wgmma(sums, a[pair % AHEAD][i], patch + (2 * half + i) * 2 * PLANE_BYTES / 16 + y * PATCH_WIDTH + x);
            commit_products();
            await_products<1>();
            request((pair + AHEAD - 1) % AHEAD, step + 2 * (pair + AHEAD - 1));
          }
        });
        await_products<0>();
        leave();
      });
    }
    pin(sums);
    job.store(sums, warp);
  }
}

KERNEL(32 * WARPS, 1) {
  static_assert(WARPS == 4 + JOB_STRIPS, "three warpgroups");
  if (threadIdx.x == 0) Patches().init(128, JOB_STRIPS);
  __syncthreads();
  Running running = await_inputs(args.launch);
  release_next();
  Jobs jobs(args);
  int warp = warp_id();
  if (warp >= JOB_STRIPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    load_patches(args, jobs);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    multiply_patches(args, jobs, warp);
  }
}
