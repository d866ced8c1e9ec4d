// The LoRA shrink of a dense prefill, on the tensor cores: shrunk = norm(x) downᵀ.
//
// A warp takes 16 rows of x, 16 rows of each projection's `down`, and one K split, which is every
// `gridDim.y`-th batch of columns. The warps of a block have different rows of x, so they share
// `down` through L1. Of the warps that share a tile of the result, the last to finish adds up their
// partial results, in a fixed order.
//
// Grid: (16 * WARPS rows, K split, 16 rows of `down`).
#include "gemm.cuh"

// The steps of 16 columns whose loads are in flight together.
constexpr int BATCH = 2;

// A lane's part of a tile: two accumulators for each projection, and its rows' sums of squares.
constexpr int PARTS = 2 * PROJECTIONS + 1;
struct Sums {
  Vec<4> parts[PARTS] = {};

  INLINE float& squares(int half) { return parts[PARTS - 1].at[half]; }
};

struct Args {
  LaunchHeader launch;
  Input input;
  LoraFactors each[MAX_PROJECTIONS];  // The first PROJECTIONS have a rank.
  float4 (*partials)[PARTS][32];      // For each tile and split.
  u32* arrivals;                      // For each tile.
};

// Adds the products of BATCH steps, for those of the lane's two rows that have this adapter.
INLINE void add_batch(Sums& sums, const Args& args, int first, const int (&rows)[2],
                      const int (&loras)[2], int lora) {
  const Input& input = args.input;
  auto column_of = [&](int step) { return first + 16 * step + lane_id() % 4 * 4; };
  auto load = [&](const float* from, int step) {
    return load4<ALIGNED>(from, column_of(step), input.columns);
  };
  float4 x[BATCH][2];
  UNROLL for (int i = 0; i < 2 * BATCH; i++) {
    int columns = loras[i % 2] == lora ? input.columns : 0;
    x[i / 2][i % 2] = load4<ALIGNED, SHORT_RUNS>(input.row(rows[i % 2]), column_of(i / 2), columns);
  }
  UNROLL for (int i = 0; NORMED && i < 2 * BATCH; i++) {
    sums.squares(i % 2) += squares_of(x[i / 2][i % 2]);
    x[i / 2][i % 2] = x[i / 2][i % 2] * load(input.norm_weight, i / 2);
  }
  UNROLL for (int part = 0; part < 2 * PROJECTIONS; part++) {
    const LoraFactors& factors = args.each[part / 2];
    int vector = min(int(16 * blockIdx.z) + part % 2 * 8 + lane_id() / 4, factors.rank - 1);
    const float* down = factors.down + (u64(lora) * factors.rank + vector) * input.columns;
    UNROLL for (int step = 0; step < BATCH; step++) {
      // A sum may take K in any order, so a lane's four columns serve two products.
      auto [low, high] = x[step];
      float4 w = load(down, step);
      mma_tf32(sums.parts[part].at, {low.x, high.x, low.y, high.y}, w.x, w.y);
      mma_tf32(sums.parts[part].at, {low.z, high.z, low.w, high.w}, w.z, w.w);
    }
  }
}

// Returns whether this warp is the tile's last, and if so makes `sums` those of all its splits.
INLINE bool reduce_splits(Sums& sums, const Args& args, u32 tile) {
  auto partials = args.partials + tile * gridDim.y;
  UNROLL for (int part = 0; part < PARTS; part++) {
    Vec<4>::in(&partials[blockIdx.y][part][lane_id()].x) = sums.parts[part];
  }
  __threadfence();
  __syncwarp();
  bool is_last = lane_id() == 0 && atomicAdd(args.arrivals + tile, 1) == gridDim.y - 1;
  if (!__any_sync(ALL_LANES, is_last)) return false;
  __threadfence();
  sums = {};
  UNROLL_BY(8 / PROJECTIONS) for (int split = 0; split < gridDim.y; split++) {
    UNROLL for (int part = 0; part < PARTS; part++) {
      float4 four = __ldcg(&partials[split][part][lane_id()]);
      sums.parts[part] += {four.x, four.y, four.z, four.w};
    }
  }
  return true;
}

KERNEL(32 * WARPS, 4) {
  int count = args.launch.rows();
  int row_tile = blockIdx.x * WARPS + warp_id();
  int first_row = 16 * row_tile + lane_id() / 4;
  int rows[2] = {min(first_row, count - 1), min(first_row + 8, count - 1)};
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (16 * row_tile >= count) return;

  Sums sums;
  int loras[2] = {args.each[0].lora_of(rows[0]), args.each[0].lora_of(rows[1])};
  int batches = divide_up(args.input.columns, 16 * BATCH);
  for_each_lora_of_warp(loras, [&](int lora) {
    UNROLL_BY(1) for (int batch = blockIdx.y; batch < batches; batch += gridDim.y) {
      add_batch(sums, args, 16 * BATCH * batch, rows, loras, lora);
    }
  });
  if (!reduce_splits(sums, args, row_tile * gridDim.z + blockIdx.z)) return;

  UNROLL for (int half = 0; half < 2; half++) {
    int row = first_row + 8 * half;
    float factor = args.input.norm_factor(warp_reduce<4>(sums.squares(half), Sum()));
    UNROLL for (int part = 0; part < 2 * PROJECTIONS; part++) {
      const LoraFactors& factors = args.each[part / 2];
      const float* dots = sums.parts[part].at + 2 * half;
      int vector = 16 * blockIdx.z + part % 2 * 8 + lane_id() % 4 * 2;
      store_if(row < count && vector < factors.rank,
               factors.shrunk + u64(row) * factors.rank + vector,
               float2{dots[0] * factor, dots[1] * factor});
    }
  }
}
