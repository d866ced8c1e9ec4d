// output = tail(first, second), element by element, where each operand is a sum of SPLITS partial
// results plus a bias. This ends a matmul that was split, and is the gate and add ops on their own.
// blockIdx.y is one of up to three outputs.
#include "common.cuh"

struct Operand {
  const float* partials;
  const float* bias;
  float* output;
  u64 width;
};

struct Args {
  Launch launch;
  Operand operands[3];
  const float* base;
  u64 split_stride;
  float branch_scale;
  int picks;  // Rows for each token.
};

KERNEL(256, 1) {
  const Operand& first = args.operands[blockIdx.y];
  u64 at = u64(blockIdx.x) * 256 + threadIdx.x;
  bool wanted = at < first.width * args.launch.rows() * args.picks;
  Running running = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  auto total = [&](const Operand& operand) {
    float sum = operand.bias ? operand.bias[at % operand.width] : 0;
    UNROLL for (int split = 0; split < SPLITS; split++) sum += operand.partials[split * args.split_stride + at];
    return sum;
  };
  float y = total(first);
  if (TAIL == GATE) y = gated(y, total(args.operands[1]));
  if (TAIL == ADD) y = args.base[at] + args.branch_scale * y;
  first.output[at] = y;
}
