// The experts of a few tokens, without sorting: each token reads its own experts' weights.
//
// With GATE, blockIdx.y is an assignment of a token to an expert:
//   hidden[assignment] = activation(x gateᵀ + bias) * (x upᵀ + bias)
// ACTIVATE is the same without the second factor. Otherwise blockIdx.y is a token, and the sum is
// over its assignments:
//   output[token] = residual + scale * Σ routing weight * (hidden[assignment] downᵀ + bias)
// blockIdx.x selects a range of strips.
//
// Where EXPERTS is defined, the router's GEMM ran just before the first of these two kernels. Every
// block of both then selects the experts for itself, which is quicker than a launch for that.
#include "matvec.cuh"
#include "route.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  Projections projections;
  Routing routing;
};

constexpr bool GATED = EPILOGUE == GATE;

#ifdef EXPERTS
// The token's k-th expert. One warp selects for all.
INLINE int select_for_block(const Router& router, int token, int k) {
  __shared__ int experts[32];
  if (warp_id() == 0) experts[lane_id()] = router.select(token).expert;
  __syncthreads();
  return experts[k];
}
#endif

template <class Format>
INLINE void gate_and_up(const Args& args, Tag<Format> format) {
  const Projection& gate = args.projections.each[0];
  const Projection& up = args.projections.each[GATED];
  int assignment = blockIdx.y;
  int rows = gate.matrix.rows;
  bool wanted = assignment / TOP_K < args.launch.rows();
  StripRange range(gate, blockIdx.x);
  if (!wanted) return;
  Input input = with_constant_width(args.input);
  // Weights are PRELOADED only if routing ran at least two kernels ago.
  int expert = PRELOADED ? __ldcg(args.routing.experts + assignment) : 0;
  Matvec matvec(format, (1 + GATED) * range.count, [&](int task) {
    bool second = task >= range.count;
    return Task{
        (second ? up : gate).matrix.strip(range.first + task - second * range.count, expert), 0};
  });
#ifdef EXPERTS
  int token = assignment / TOP_K;
  Router router(args.routing);
  // The router's GEMM has the same input, and has waited for it.
  convert<Format, true>(input, token, 1, nullptr, [] {});
  ProfileScope profile = await_inputs(args.launch);
  if (matvec.warp == 1 && blockIdx.x == 0 && assignment % TOP_K == 0) {
    router.select(token).store(args.routing, token);
  }
  expert = select_for_block(router, token, assignment % TOP_K);
  matvec.fill_ring();
#else
  ProfileScope profile = await_inputs(args.launch);
  if (!PRELOADED) expert = __ldcg(args.routing.experts + assignment);
#ifdef OWN_INPUTS  // The input has a row for each assignment.
  int input_row = assignment;
#else
  int input_row = assignment / TOP_K;
#endif
  convert<Format>(input, input_row, 1, nullptr, [&] { matvec.fill_ring(); });
#endif
  int first_row = range.first * STRIP_ROWS;
  auto biases = [&](int row) {
    return BIASED_EXPERTS
               ? float2{gate.bias_of(first_row + row, expert), up.bias_of(first_row + row, expert)}
               : float2{};
  };
  // Loaded now, so that their latency overlaps with the main loop.
  float2 first_biases = biases(threadIdx.x);
  matvec.multiply();

  UNROLL_BY(1) for (u32 row = threadIdx.x; row < min(range.count * STRIP_ROWS, rows - first_row);
                  row += THREADS) {
    float norm = norm_factor(input, 0);
    auto product = [&](int first) {
      return norm * matvec.product(first + row / STRIP_ROWS, row % STRIP_ROWS, 0).at[0];
    };
    auto delta = [&](const LoraFactors& of) {
      return ADAPTED ? of.delta(of.lora_of(assignment / TOP_K, expert), assignment, first_row + row,
                                rows)
                     : 0;
    };
    float2 bias = row == threadIdx.x ? first_biases : biases(row);
    gate.output[assignment * rows + first_row + row] =
        gated(product(0) + bias.x + delta(gate.lora_factors),
              GATED ? product(range.count) + bias.y + delta(up.lora_factors) : 1);
  }
}

template <class Format>
INLINE void down_and_combine(const Args& args, Tag<Format> format) {
  const Projection& down = args.projections.each[0];
  int token = blockIdx.y;
  int rows = down.matrix.rows;
  if (token >= args.launch.rows()) return;
  StripRange range(down, blockIdx.x);
  // Routing, or the router's GEMM, ran at least two kernels ago, so these weights can be loaded
  // before `await_inputs`.
#ifdef EXPERTS
  int my_expert = select_for_block(Router(args.routing), token, lane_id() % TOP_K);
#else
  int my_expert = __ldcg(args.routing.experts + token * TOP_K + lane_id() % TOP_K);
#endif
  Matvec matvec(format, TOP_K * range.count, [&](u32 task) {
    int assignment = task % TOP_K;
    return Task{down.matrix.strip(range.first + task / TOP_K,
                                  __shfl_sync(ALL_LANES, my_expert, assignment)),
                assignment};
  });

  ProfileScope profile = await_inputs(args.launch);
  int first = token * rows + range.first * STRIP_ROWS;
  int height = min(range.count * STRIP_ROWS, rows - range.first * STRIP_ROWS);
  // The residual, and what the experts' biases add to it.
  auto addend = [&](int row) {
    float sum = EPILOGUE == ADD && row < height ? args.projections.residual[first + row] : 0;
    UNROLL for (int i = 0; BIASED_EXPERTS && i < TOP_K; i++) {
      int assignment = token * TOP_K + i;
      sum += args.projections.branch_scale * args.routing.routing_weights[assignment] *
             down.bias_of(range.first * STRIP_ROWS + row, args.routing.experts[assignment]);
    }
    return sum;
  };
  float first_addend;
  convert<Format>(with_constant_width(args.input), token * TOP_K, TOP_K,
                  args.routing.routing_weights + token * TOP_K, [&] {
                    matvec.fill_ring();
                    first_addend = addend(threadIdx.x);
                  });
  matvec.multiply();

  UNROLL_BY(1) for (u32 row = threadIdx.x; row < height; row += THREADS) {
    float combined = 0;
    UNROLL for (int assignment = 0; assignment < TOP_K; assignment++) {
      combined += matvec.product(row / STRIP_ROWS * TOP_K + assignment, row % STRIP_ROWS, 0).at[0];
    }
    for (int assignment = token * TOP_K; ADAPTED && assignment < (token + 1) * TOP_K;
         assignment++) {
      int lora = down.lora_factors.lora_of(token, args.routing.experts[assignment]);
      combined += args.routing.routing_weights[assignment] *
                  down.lora_factors.delta(lora, assignment, range.first * STRIP_ROWS + row, rows);
    }
    down.output[first + row] = (row == threadIdx.x ? first_addend : addend(row)) +
                               args.projections.branch_scale * combined;
  }
}

KERNEL(THREADS, 1) {
  claim_registers();
  with_format<FORMATS>(0, [&](auto format) {
    if constexpr (GATED || EPILOGUE == ACTIVATE) {
      gate_and_up(args, format);
    } else {
      down_and_combine(args, format);
    }
  });
}
