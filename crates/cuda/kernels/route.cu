// Routes tokens to experts, a warp for each token.
#include "route.cuh"

// The router of a shared expert, whose routing weight is scale * sigmoid(logit).
struct SharedGate {
  const float* logits;  // Null if there is none.
  int* experts;
  float* routing_weights;
  float scale;
  int padding;
};

struct Args {
  LaunchHeader launch;
  Routing routing;
  SharedGate shared;
};

KERNEL(32 * WARPS, 1) {
  int row = blockIdx.x * WARPS + warp_id();
  bool wanted = row < args.launch.rows();
  Router router(args.routing);
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (!wanted) return;
  float shared_logit = args.shared.logits ? args.shared.logits[row] : 0;
  router.select(row).store(args.routing, row);
  if (args.shared.logits && lane_id() == 0) {
    args.shared.experts[row] = 0;
    args.shared.routing_weights[row] = args.shared.scale / (1 + expf(-shared_logit));
  }
}
