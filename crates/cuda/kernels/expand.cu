// Finishes a product and adds `amounts up` on the way. A thread takes RUN columns of JOBS jobs;
// blockIdx.x is the jobs and blockIdx.z the columns.
#include "finish.cuh"
#include "low_rank.cuh"

struct Args {
  Launch launch;
  Unfinished unfinished;
  Jobs jobs;
  LowRank each[3];
};

INLINE void add_terms(Run<RUN> (&terms)[JOBS], const Args& args, const LowRank& low_rank, int count, int column, u64 width) {
  int first = blockIdx.x * JOBS, sets[JOBS];
  UNROLL for (int j = 0; j < JOBS; j++) sets[j] = first + j < count ? args.jobs.set_of(low_rank, first + j) : NO_SET;
  for_each_set(sets, [&](int set, u32 members) {
    const float* up = low_rank.up + u64(set) * low_rank.rank * width + column;
    _Pragma("unroll (JOBS == 8 ? 1 : 4)") for (int k = 0; k < low_rank.rank; k += 4) {
      Run<RUN> factors[4];
      UNROLL for (int i = 0; i < 4; i++) factors[i] = Run<RUN>::in(up + (k + i) * width);
      UNROLL for (int j = 0; j < JOBS; j++) {
        Run<4> amounts = {};
        if (members >> j & 1) amounts = Run<4>::in(low_rank.amounts + u64(first + j) * low_rank.rank + k);
        UNROLL for (int i = 0; i < 4 * RUN; i++) terms[j].at[i % RUN] += amounts.at[i / RUN] * factors[i / RUN].at[i % RUN];
      }
    }
  });
}

KERNEL(32 * WARPS, 3) {
  const Operand& operand = args.unfinished.operands[blockIdx.y];
  int first = blockIdx.x * JOBS, count = args.launch.rows() * args.jobs.picks, column = (blockIdx.z * 32 * WARPS + threadIdx.x) * RUN;
  Running running = await_inputs(args.launch);
  release_next();
  if (first >= count || column >= operand.width) return;
  Run<RUN> terms[2][JOBS] = {}, results[JOBS];
  add_terms(terms[0], args, args.each[blockIdx.y], count, column, operand.width);
  if (EPILOGUE == GATE) add_terms(terms[1], args, args.each[1], count, column, operand.width);

  // All loads come before any store, so that they are in flight together.
  u64 places[JOBS];
  UNROLL for (int j = 0; j < JOBS; j++) {
    places[j] = args.jobs.place(min(first + j, count - 1)) * operand.width + column;
    results[j] = args.unfinished.result(places[j], column, terms[0][j], terms[1][j]);
  }
  UNROLL for (int j = 0; j < JOBS; j++)
    if (first + j < count) Run<RUN>::in(operand.output + places[j]) = results[j];
}
