// scores = softmax(scale * scores), in place. A block takes one row, in three passes, of which the
// last two read from cache.
#include "common.cuh"

struct Args {
  LaunchHeader launch;
  float* scores;
  float scale;
  int columns;
};

KERNEL(32 * WARPS, 1) {
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  float* row = args.scores + u64(blockIdx.x) * args.columns;
  auto each = [&](auto visit) {
    constexpr int BATCH = 16;
    for (int base = threadIdx.x; base < args.columns; base += BATCH * 32 * WARPS) {
      float scores[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        scores[i] = args.scale * row[min(base + i * 32 * WARPS, args.columns - 1)];
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (base + i * 32 * WARPS < args.columns) visit(base + i * 32 * WARPS, scores[i]);
      }
    }
  };
  float row_max = -INFINITE;
  float denominator = 0;
  each([&](int, float score) { row_max = fmaxf(row_max, score); });
  row_max = block_reduce(row_max, Max());
  each([&](int, float score) { denominator += __expf(score - row_max); });
  float factor = 1 / block_reduce(denominator, Sum());
  each([&](int column, float score) { row[column] = __expf(score - row_max) * factor; });
}
