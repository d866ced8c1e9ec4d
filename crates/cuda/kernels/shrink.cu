// amounts = norm(x) downᵀ, in f32. A block takes JOBS jobs and VECTORS of the rank, and its threads
// share out the columns. blockIdx.z is the projection.
#include "linear.cuh"

struct Args {
  Launch launch;
  Input input;
  Jobs jobs;
  LowRank each[3];
  u64 rows[3];  // Of each weight.
};

constexpr int THREADS = 32 * WARPS;

INLINE void prefetch(const float* start, u64 floats) {
  for (u64 at = threadIdx.x * 32; at < floats; at += THREADS * 32) asm volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
}

// With few jobs, it must leave registers for the matvec that starts beside it.
KERNEL(THREADS, JOBS == 1 ? 2 : 1) {
  // For each job: its products, then its sum of squares.
  __shared__ float of_warp[WARPS][JOBS][VECTORS + 1];
  const Input& input = args.input;
  const LowRank& low_rank = args.each[blockIdx.z];
  int first_job = blockIdx.x * JOBS, first_vector = blockIdx.y * VECTORS, count = args.launch.rows() * args.jobs.picks;
  bool wanted = first_job < count && first_vector < low_rank.rank;
  int sets[JOBS];
  auto find_sets = [&] {
    UNROLL for (int j = 0; j < JOBS; j++) sets[j] = first_job + j < count ? args.jobs.set_of(low_rank, first_job + j) : NO_SET;
  };
  auto vector_of = [&](int set) { return u64(set) * low_rank.rank + first_vector; };
  // Experts are not known before the wait. Other factors are, and would otherwise be late.
  if (wanted && !args.jobs.experts) {
    find_sets();
    if (JOBS == 1 && sets[0] != NO_SET) {
      prefetch(low_rank.down + vector_of(sets[0]) * input.columns, VECTORS * input.columns);
      prefetch(low_rank.up + vector_of(sets[0]) * args.rows[blockIdx.z], VECTORS * args.rows[blockIdx.z]);
    }
  }
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  if (args.jobs.experts) find_sets();

  const float* rows[JOBS];
  UNROLL for (int j = 0; j < JOBS; j++) rows[j] = input.row(args.jobs.input_row(min(first_job + j, count - 1)));
  float sums[JOBS][VECTORS + 1] = {};
  for_each_set(sets, [&](int set, u32 members) {
    const float* down = low_rank.down + vector_of(set) * input.columns;
    _Pragma("unroll (JOBS == 1 ? 4 : 1)") for (int column = 4 * threadIdx.x; column < input.columns; column += 4 * THREADS) {
      float4 gain = NORMED ? load4<ALIGNED>(input.gain, column, input.columns) : float4{1, 1, 1, 1}, x[JOBS], w[VECTORS];
      UNROLL for (int j = 0; j < JOBS; j++) x[j] = JOBS == 1 || members >> j & 1 ? load4<ALIGNED>(rows[j], column, input.columns) : float4{};
      UNROLL for (int v = 0; v < VECTORS; v++) w[v] = gain * load4<ALIGNED>(down + v * input.columns, column, input.columns);
      UNROLL for (int j = 0; j < JOBS; j++) {
        UNROLL for (int v = 0; v < VECTORS; v++) sums[j][v] += x[j].x * w[v].x + x[j].y * w[v].y + x[j].z * w[v].z + x[j].w * w[v].w;
        if (NORMED) sums[j][VECTORS] += squares_of(x[j]);
      }
    }
  });

  UNROLL for (int j = 0; j < JOBS; j++) {
    UNROLL for (int v = 0; v < VECTORS + NORMED; v++) {
      float sum = across_lanes(sums[j][v], Sum());
      if (lane_id() == 0) of_warp[threadIdx.x / 32][j][v] = sum;
    }
  }
  __syncthreads();
  int j = threadIdx.x / VECTORS, v = threadIdx.x % VECTORS;
  if (j >= JOBS || first_job + j >= count) return;
  float amount = 0, squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) amount += of_warp[warp][j][v], squares += NORMED ? of_warp[warp][j][VECTORS] : 0;
  low_rank.amounts[u64(first_job + j) * low_rank.rank + first_vector + v] = amount * input.norm_factor(squares);
}
