// amounts = norm(x) downᵀ, in f32. A block takes JOBS jobs and VECTORS of the rank, and its threads
// share out the columns. blockIdx.z is the projection.
//
// With BEHIND it comes behind the product, so its inputs are older than the kernel before. It then
// works beside that kernel, and waits only to store.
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

// Thread `j * VECTORS + v` gets the amount of the block's job j and vector v.
INLINE float shrink(const Args& args, const int (&sets)[JOBS], int count) {
  // For each job: its products, then its sum of squares.
  __shared__ float of_warp[WARPS][JOBS][VECTORS + 1];
  const Input& input = args.input;
  const LowRank& low_rank = args.each[blockIdx.z];
  const float* rows[JOBS];
  UNROLL for (int j = 0; j < JOBS; j++) rows[j] = input.row(args.jobs.input_row(min(int(blockIdx.x) * JOBS + j, count - 1)));
  float sums[JOBS][VECTORS + 1] = {};
  for_each_set(sets, [&](int set, u32 members) {
    const float* down = low_rank.down + (u64(set) * low_rank.rank + blockIdx.y * VECTORS) * input.columns;
    _Pragma("unroll (JOBS == 1 ? 4 : JOBS == 2 ? 2 : 1)") for (int column = 4 * threadIdx.x; column < input.columns; column += 4 * THREADS) {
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
  int j = threadIdx.x / VECTORS % JOBS, v = threadIdx.x % VECTORS;
  float amount = 0, squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) amount += of_warp[warp][j][v], squares += NORMED ? of_warp[warp][j][VECTORS] : 0;
  return amount * input.norm_factor(squares);
}

// With few jobs, it must leave registers for the matvec that starts beside it.
KERNEL(THREADS, JOBS == 1 ? 2 : 1) {
  const LowRank& low_rank = args.each[blockIdx.z];
  int first_job = blockIdx.x * JOBS, first_vector = blockIdx.y * VECTORS, count = args.launch.rows() * args.jobs.picks;
  bool wanted = first_job < count && first_vector < low_rank.rank;
  int sets[JOBS];
  auto find_sets = [&] {
    UNROLL for (int j = 0; j < JOBS; j++) sets[j] = first_job + j < count ? args.jobs.set_of(low_rank, first_job + j) : NO_SET;
  };
  // Experts are not known until their router has ended. Other factors are, and would be late.
  bool known = BEHIND || !args.jobs.experts;
  if (wanted && known) {
    find_sets();
    if (JOBS < 8 && sets[0] != NO_SET) {
      u64 vector = u64(sets[0]) * low_rank.rank + first_vector, rows = args.rows[blockIdx.z];
      if (!BEHIND) prefetch(low_rank.down + vector * args.input.columns, VECTORS * args.input.columns);
      prefetch(low_rank.up + vector * rows, VECTORS * rows);
    }
  }
  float amount = BEHIND && wanted ? shrink(args, sets, count) : 0;
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  if (!known) find_sets();
  if (!BEHIND) amount = shrink(args, sets, count);
  int job = first_job + threadIdx.x / VECTORS;
  if (threadIdx.x < JOBS * VECTORS && job < count) low_rank.amounts[u64(job) * low_rank.rank + first_vector + threadIdx.x % VECTORS] = amount;
}
