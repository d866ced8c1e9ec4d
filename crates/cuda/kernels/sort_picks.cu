// Gives every pick a place in a panel of TOKENS rows that all go to one expert. One block.
// The order within an expert varies from run to run; no result depends on it.
#include "common.cuh"

struct Args {
  Launch launch;
  const int* experts;
  int* places;
  int2* panels;  // The expert and the row count of each.
  int top_k, panel_count;
};

constexpr int THREADS = 1024;
static_assert(MAX_EXPERTS <= THREADS, "a thread for each expert");

KERNEL(THREADS, 1) {
  __shared__ int counts[THREADS], first_panels[THREADS];
  int picks = args.launch.rows() * args.top_k, expert = threadIdx.x;
  counts[expert] = 0;
  __syncthreads();
  Running running = await_inputs(args.launch);
  release_next();
  for (int pick = threadIdx.x; pick < picks; pick += THREADS) args.places[pick] = atomicAdd(counts + args.experts[pick], 1);
  __syncthreads();

  int panels = divide_up(counts[expert], TOKENS);
  auto [first, used] = running_total(panels);
  first_panels[expert] = first;
  for (int i = 0; i < panels; i++) args.panels[first + i] = {expert, min(TOKENS, counts[expert] - i * TOKENS)};
  for (int panel = used + threadIdx.x; panel < args.panel_count; panel += THREADS) args.panels[panel] = {0, 0};
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += THREADS) args.places[pick] += first_panels[args.experts[pick]] * TOKENS;
}
