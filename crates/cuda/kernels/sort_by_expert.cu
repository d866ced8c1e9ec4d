// A counting sort of the token-to-expert assignments. Each gets a row in a panel of TOKENS rows
// that all belong to one expert.
//
// One block does it all, with a thread per expert. The order within an expert varies from run to
// run, but no result depends on it.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  const int* experts;
  int* sorted_rows;
  int2* panels;  // The expert and the row count of each.
  int top_k, panel_count;
};

constexpr int THREADS = 1024;
static_assert(MAX_EXPERTS <= THREADS, "a thread for each expert");

KERNEL(THREADS, 1) {
  __shared__ int counts[THREADS], first_panels[THREADS];
  int assignments = args.launch.rows() * args.top_k;
  int expert = threadIdx.x;
  counts[expert] = 0;
  __syncthreads();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  for (int assignment = threadIdx.x; assignment < assignments; assignment += THREADS) {
    args.sorted_rows[assignment] = atomicAdd(counts + args.experts[assignment], 1);
  }
  __syncthreads();

  int panels = divide_up(counts[expert], TOKENS);
  auto [first, used] = block_prefix_sum(panels);
  first_panels[expert] = first;
  for (int i = 0; i < panels; i++) {
    args.panels[first + i] = {expert, min(TOKENS, counts[expert] - i * TOKENS)};
  }
  for (int panel = used + threadIdx.x; panel < args.panel_count; panel += THREADS) {
    args.panels[panel] = {0, 0};
  }
  __syncthreads();
  for (int assignment = threadIdx.x; assignment < assignments; assignment += THREADS) {
    args.sorted_rows[assignment] += first_panels[args.experts[assignment]] * TOKENS;
  }
}
