// The LoRA shrink of a dense prefill, on the tensor cores: shrunk = norm(x) downᵀ.
//
// Grid: (16 rows, 16 rows of `down`, projection). A block's warps divide K.
#include "gemm.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  LoraFactors each[MAX_PROJECTIONS];
};

// The steps of 16 columns whose loads are in flight together.
constexpr int BATCH = 4;

KERNEL(32 * WARPS, 1) {
  // For each row: its dot products, then its sum of squares.
  __shared__ float of_warp[WARPS][16][17];
  const Input& input = args.input;
  const LoraFactors& factors = args.each[blockIdx.z];
  int count = args.launch.rows();
  int first_row = 16 * blockIdx.x;
  int first_vector = 16 * blockIdx.y;
  int lane = lane_id();
  int warp = warp_id();
  int rows[2] = {min(first_row + lane / 4, count - 1), min(first_row + lane / 4 + 8, count - 1)};
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (first_row >= count || first_vector >= factors.rank) return;

  int loras[2] = {factors.lora_of(rows[0]), factors.lora_of(rows[1])};
  for_each_lora_of_warp(loras, [&](int lora) {
    float sums[2][4] = {};
    float squares[2] = {};
    for (int first = 16 * BATCH * warp; first < input.columns; first += 16 * BATCH * WARPS) {
      float4 x[BATCH][2], w[BATCH][2], norm_weight[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        auto load = [&](const float* from) {
          return load4<ALIGNED>(from, first + 16 * i + lane % 4 * 4, input.columns);
        };
        UNROLL for (int half = 0; half < 2; half++) {
          int vector = min(first_vector + 8 * half + lane / 4, factors.rank - 1);
          x[i][half] = load(input.row(rows[half]));
          w[i][half] = load(factors.down + (u64(lora) * factors.rank + vector) * input.columns);
        }
        if (NORMED) norm_weight[i] = load(input.norm_weight);
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        UNROLL for (int half = 0; NORMED && half < 2; half++) {
          squares[half] += squares_of(x[i][half]);
          x[i][half] = x[i][half] * norm_weight[i];
        }
        // A sum may take K in any order, so a lane's four columns serve two steps.
        auto [low, high] = x[i];
        UNROLL for (int n = 0; n < 2; n++) {
          mma_tf32(sums[n], {low.x, high.x, low.y, high.y}, w[i][n].x, w[i][n].y);
          mma_tf32(sums[n], {low.z, high.z, low.w, high.w}, w[i][n].z, w[i][n].w);
        }
      }
    }
    UNROLL for (int half = 0; half < 2; half++) {
      float* to = of_warp[warp][lane / 4 + 8 * half];
      float squared = warp_reduce<4>(squares[half], Sum());
      if (loras[half] != lora) continue;
      UNROLL for (int i = 0; i < 4; i++) {
        to[i / 2 * 8 + lane % 4 * 2 + i % 2] = sums[i / 2][2 * half + i % 2];
      }
      to[16] = squared;
    }
  });
  __syncthreads();

  int row = threadIdx.x / 16;
  int vector = threadIdx.x % 16;
  if (row >= 16 || first_row + row >= count || first_vector + vector >= factors.rank) return;
  float result = 0;
  float squares = 0;
  UNROLL for (int other = 0; other < WARPS; other++) {
    result += of_warp[other][row][vector];
    squares += of_warp[other][row][16];
  }
  factors.shrunk[u64(first_row + row) * factors.rank + first_vector + vector] =
      result * input.norm_factor(squares);
}
