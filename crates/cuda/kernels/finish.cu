// output = tail(first, second), a thread for each element. This ends a matmul that was split, and is
// the gate and add ops on their own.
#include "finish.cuh"

struct Args {
  Launch launch;
  Unfinished unfinished;
};

KERNEL(256, 1) {
  const Operand& first = args.unfinished.operands[blockIdx.y];
  u64 at = u64(blockIdx.x) * 256 + threadIdx.x;
  bool wanted = at < first.width * args.launch.rows() * args.unfinished.picks;
  Running running = await_inputs(args.launch);
  release_next();
  if (wanted) first.output[at] = args.unfinished.result(at, at % first.width);
}
