// results = logits with their repetition penalties and biases, plus FORBIDDEN for each token whose
// mask bit is clear.
//
// Grid: (row, slice). A block takes SLICE tokens of one row.
#include "logits.cuh"

struct Args {
  LaunchHeader launch;
  Logits logits;
  float* results;
  const u32* batch;
};

KERNEL(THREADS, 1) {
  bool wanted = blockIdx.x < args.launch.rows();
  Output output = args.logits.output();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  u32 first = blockIdx.y * SLICE;
  u32 end = min(u64(first) + SLICE, args.logits.vocabulary);
  float* results = args.results + blockIdx.x * args.logits.vocabulary;
  auto mask_of = [&](u32 id) {
    bool forbidden = output.mask_at && !(args.batch[output.mask_at + id / 32] >> id % 32 & 1);
    return forbidden ? FORBIDDEN : 0.0f;
  };
  float logits[SLICE / THREADS];
  UNROLL for (int i = 0; i < SLICE / THREADS; i++) {
    u32 id = min(first + i * THREADS + threadIdx.x, end - 1);
    logits[i] = args.logits.row()[id] + mask_of(id);
  }
  UNROLL for (int i = 0; i < SLICE / THREADS; i++) {
    if (u32 id = first + i * THREADS + threadIdx.x; id < end) results[id] = logits[i];
  }
  __syncthreads();
  const Bias* biases = reinterpret_cast<const Bias*>(args.batch + output.biases_at);
  for (u32 i = threadIdx.x; i < output.bias_count; i += THREADS) {
    Bias bias = biases[i];
    if (bias.token < first || bias.token >= end) continue;
    float logit = args.logits.row()[bias.token];
    float penalised = logit > 0 ? logit / bias.penalty : logit * bias.penalty;
    results[bias.token] = penalised + bias.amount + mask_of(bias.token);
  }
}
