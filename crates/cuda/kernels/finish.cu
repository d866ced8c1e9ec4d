// output = epilogue(first, second), a thread for each RUN neighbouring elements. This ends a matmul that
// was split, and is the gate, add and softcap ops on their own.
#include "finish.cuh"

struct Args {
  Launch launch;
  Unfinished unfinished;
};

KERNEL(256, 1) {
  const Operand& first = args.unfinished.operands[blockIdx.y];
  u64 at = (u64(blockIdx.x) * 256 + threadIdx.x) * RUN;
  bool wanted = at < first.width * args.launch.rows() * args.unfinished.picks;
  u64 column = at % first.width;
  Running running = await_inputs(args.launch);
  release_next();
  if (wanted) Run<RUN>::in(first.output + at) = args.unfinished.result<RUN>(at, column);
}
