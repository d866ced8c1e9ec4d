// The LoRA shrink, in f32: shrunk = norm(x) downᵀ, for `down` of [rank, K].
//
// Grid: (GEMM rows, rank, projection). A block takes BLOCK_ROWS rows and VECTORS rows of `down`,
// and its threads divide K.
//
// With AFTER_GEMM it is launched after the GEMM, which does not write its inputs. It can then
// compute while the GEMM is still running, and waits only before it stores.
#include "gemm.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  RowMap row_map;
  LoraFactors each[MAX_PROJECTIONS];
  u64 rows[MAX_PROJECTIONS];  // Of each weight.
};

constexpr int THREADS = 32 * WARPS;
constexpr int UNROLLED = BLOCK_ROWS == 1 ? 4 : BLOCK_ROWS == 2 ? 2 : 1;

INLINE void prefetch(const float* start, u64 floats) {
  for (u64 at = threadIdx.x * 32; at < floats; at += THREADS * 32) {
    prefetch_line(start + at);
  }
}

// Thread `j * VECTORS + v` returns the result for the block's row j and vector v.
INLINE float shrink(const Args& args, const int (&loras)[BLOCK_ROWS], int count) {
  // For each row: its dot products, then its sum of squares.
  __shared__ float of_warp[WARPS][BLOCK_ROWS][VECTORS + 1];
  const Input& input = args.input;
  const LoraFactors& lora_factors = args.each[blockIdx.z];
  const float* rows[BLOCK_ROWS];
  UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
    rows[j] = input.row(args.row_map.input_row(min(int(blockIdx.x) * BLOCK_ROWS + j, count - 1)));
  }
  float sums[BLOCK_ROWS][VECTORS + 1] = {};
  for_each_lora(loras, [&](int lora, u32 members) {
    const float* down =
        lora_factors.down + (u64(lora) * lora_factors.rank + blockIdx.y * VECTORS) * input.columns;
    UNROLL_BY(UNROLLED) for (int at = 4 * threadIdx.x; at < input.columns; at += 4 * THREADS) {
      float4 norm_weight =
          NORMED ? load4<ALIGNED>(input.norm_weight, at, input.columns) : float4{1, 1, 1, 1};
      float4 x[BLOCK_ROWS];
      float4 w[VECTORS];
      UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
        x[j] = BLOCK_ROWS == 1 || members >> j & 1 ? load4<ALIGNED>(rows[j], at, input.columns)
                                                   : float4{};
      }
      UNROLL for (int v = 0; v < VECTORS; v++) {
        w[v] = norm_weight * load4<ALIGNED>(down + v * input.columns, at, input.columns);
      }
      UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
          sums[j][v] += x[j].x * w[v].x + x[j].y * w[v].y + x[j].z * w[v].z + x[j].w * w[v].w;
        }
        if (NORMED) sums[j][VECTORS] += squares_of(x[j]);
      }
    }
  });

  UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
    UNROLL for (int v = 0; v < VECTORS + NORMED; v++) {
      float sum = warp_reduce(sums[j][v], Sum());
      if (lane_id() == 0) of_warp[threadIdx.x / 32][j][v] = sum;
    }
  }
  __syncthreads();
  int j = threadIdx.x / VECTORS % BLOCK_ROWS;
  int v = threadIdx.x % VECTORS;
  float result = 0;
  float squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) {
    result += of_warp[warp][j][v];
    squares += NORMED ? of_warp[warp][j][VECTORS] : 0;
  }
  return result * input.norm_factor(squares);
}

// With few rows, it must leave registers for the matvec that overlaps with it.
KERNEL(THREADS, BLOCK_ROWS == 1 ? 2 : 1) {
  const LoraFactors& lora_factors = args.each[blockIdx.z];
  int first_row = blockIdx.x * BLOCK_ROWS;
  int first_vector = blockIdx.y * VECTORS;
  int count = args.launch.rows() * args.row_map.top_k;
  bool wanted = first_row < count && first_vector < lora_factors.rank;
  int loras[BLOCK_ROWS];
  auto find_loras = [&] {
    UNROLL for (int j = 0; j < BLOCK_ROWS; j++) {
      loras[j] =
          first_row + j < count ? args.row_map.lora_of(lora_factors, first_row + j) : NO_LORA;
    }
  };
  // A row's expert is unknown until routing has ended. Otherwise the factors are known now, and
  // prefetching them hides their latency.
  bool known = AFTER_GEMM || !args.row_map.experts;
  if (wanted && known) {
    find_loras();
    if (BLOCK_ROWS < 8 && loras[0] != NO_LORA) {
      u64 vector = u64(loras[0]) * lora_factors.rank + first_vector;
      u64 rows = args.rows[blockIdx.z];
      if (!AFTER_GEMM) {
        prefetch(lora_factors.down + vector * args.input.columns, VECTORS * args.input.columns);
      }
      prefetch(lora_factors.up + vector * rows, VECTORS * rows);
    }
  }
  float result = AFTER_GEMM && wanted ? shrink(args, loras, count) : 0;
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  if (!known) find_loras();
  if (!AFTER_GEMM) result = shrink(args, loras, count);
  int gemm_row = first_row + threadIdx.x / VECTORS;
  if (threadIdx.x < BLOCK_ROWS * VECTORS && gemm_row < count) {
    lora_factors.shrunk[u64(gemm_row) * lora_factors.rank + first_vector + threadIdx.x % VECTORS] =
        result;
  }
}
