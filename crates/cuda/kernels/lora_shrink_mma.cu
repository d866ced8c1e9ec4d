// The LoRA shrink of a dense prefill, on the tensor cores: shrunk = norm(x) downᵀ.
//
// Grid: (16 rows, 16 rows of `down`, projection). A block's warps divide K.
#include "gemm.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  LoraFactors each[MAX_PROJECTIONS];
};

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
    // A sum may take K in any order, so a lane's four columns serve two steps.
    UNROLL_BY(4) for (int first = 16 * warp; first < input.columns; first += 16 * WARPS) {
      auto load = [&](const float* from) {
        return load4<ALIGNED>(from, first + lane % 4 * 4, input.columns);
      };
      float4 x[2] = {load(input.row(rows[0])), load(input.row(rows[1]))};
      UNROLL for (int half = 0; NORMED && half < 2; half++) {
        squares[half] += squares_of(x[half]);
        x[half] = x[half] * load(input.norm_weight);
      }
      UNROLL for (int n = 0; n < 2; n++) {
        int vector = min(first_vector + 8 * n + lane / 4, factors.rank - 1);
        float4 w = load(factors.down + (u64(lora) * factors.rank + vector) * input.columns);
        mma_tf32(sums[n], {x[0].x, x[1].x, x[0].y, x[1].y}, w.x, w.y);
        mma_tf32(sums[n], {x[0].z, x[1].z, x[0].w, x[1].w}, w.z, w.w);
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
