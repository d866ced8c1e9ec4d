// scores = softmax(scale * scores), in place. A block takes a row, which its cache holds meanwhile.
#include "common.cuh"

struct Args {
  Launch launch;
  float* scores;
  float scale;
  int columns;
};

KERNEL(32 * WARPS, 1) {
  Running running = await_inputs(args.launch);
  release_next();
  float* row = args.scores + u64(blockIdx.x) * args.columns;
  auto each = [&](auto visit) {
    constexpr int BATCH = 16;
    for (int base = threadIdx.x; base < args.columns; base += BATCH * 32 * WARPS) {
      float scores[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) scores[i] = args.scale * row[min(base + i * 32 * WARPS, args.columns - 1)];
      UNROLL for (int i = 0; i < BATCH; i++)
        if (base + i * 32 * WARPS < args.columns) visit(base + i * 32 * WARPS, scores[i]);
    }
  };
  float highest = -INFINITE, total = 0;
  each([&](int, float score) { highest = fmaxf(highest, score); });
  highest = across_block(highest, Max());
  each([&](int, float score) { total += __expf(score - highest); });
  float factor = 1 / across_block(total, Sum());
  each([&](int column, float score) { row[column] = __expf(score - highest) * factor; });
}
