// The experts of a few tokens, without sorting: each token reads its own experts' weights.
//
// With GATE, blockIdx.y is an assignment of a token to an expert:
//   hidden[assignment] = activation(x gateᵀ + bias) * (x upᵀ + bias)
// ACTIVATE is the same without the second factor. Otherwise blockIdx.y is a token, and the sum is
// over its assignments:
//   output[token] = residual + scale * Σ routing weight * (hidden[assignment] downᵀ + bias)
// blockIdx.x selects a range of strips.
#include "matvec.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  Projections projections;
  SharedLayout memory;
  const int* experts;
  const float* routing_weights;
};

constexpr bool GATED = EPILOGUE == GATE;

template <class Format>
INLINE void gate_and_up(const Args& args, Tag<Format> format) {
  const Projection& gate = args.projections.each[0];
  const Projection& up = args.projections.each[GATED];
  int assignment = blockIdx.y;
  int rows = gate.matrix.rows;
  bool wanted = assignment / TOP_K < args.launch.rows();
  StripRange range(gate, blockIdx.x);
  Prefetch prefetch(args.projections);
  if (!wanted) return;
  // If routing ran at least two kernels ago, the weights can be loaded before `await_inputs`.
  if (!ROUTED_EARLY) await_previous();
  int expert = __ldcg(args.experts + assignment);
  Matvec matvec(format, args.memory, (1 + GATED) * range.count, args.input.columns, [&](int task) {
    bool second = task >= range.count;
    return Task{
        (second ? up : gate).matrix.strip(range.first + task - second * range.count, expert), 0};
  });
  ProfileScope profile = await_inputs(args.launch);
  int first_row = range.first * STRIP_ROWS;
  auto biases = [&](int row) {
    return BIASED_EXPERTS
               ? float2{gate.bias_of(first_row + row, expert), up.bias_of(first_row + row, expert)}
               : float2{};
  };
  // Loaded now, so that their latency overlaps with the main loop.
  float2 first_biases = biases(threadIdx.x);
  matvec.convert(args.input, assignment / TOP_K, 1, nullptr);
  matvec.multiply(prefetch);

  for (int row = threadIdx.x; row < min(range.count * STRIP_ROWS, rows - first_row);
       row += THREADS) {
    float norm = matvec.norm_factor(args.input, 0);
    auto product = [&](int first) {
      return norm * matvec.product(first + row / STRIP_ROWS, row % STRIP_ROWS, 0);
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
  // Routing ran at least two kernels ago, so these weights can be loaded before `await_inputs`.
  int my_expert = __ldcg(args.experts + token * TOP_K + lane_id() % TOP_K);
  Matvec matvec(format, args.memory, TOP_K * range.count, args.input.columns, [&](int task) {
    int assignment = task % TOP_K;
    return Task{down.matrix.strip(range.first + task / TOP_K,
                                  __shfl_sync(ALL_LANES, my_expert, assignment)),
                assignment};
  });

  Prefetch prefetch(args.projections);
  ProfileScope profile = await_inputs(args.launch);
  int first = token * rows + range.first * STRIP_ROWS;
  int height = min(range.count * STRIP_ROWS, rows - range.first * STRIP_ROWS);
  // The residual, and what the experts' biases add to it.
  auto addend = [&](int row) {
    float sum = EPILOGUE == ADD && row < height ? args.projections.residual[first + row] : 0;
    UNROLL for (int i = 0; BIASED_EXPERTS && i < TOP_K; i++) {
      int assignment = token * TOP_K + i;
      sum += args.projections.branch_scale * args.routing_weights[assignment] *
             down.bias_of(range.first * STRIP_ROWS + row, args.experts[assignment]);
    }
    return sum;
  };
  float first_addend = addend(threadIdx.x);
  matvec.convert(args.input, token * TOP_K, TOP_K, args.routing_weights + token * TOP_K);
  matvec.multiply(prefetch);

  for (int row = threadIdx.x; row < height; row += THREADS) {
    float combined = 0;
    UNROLL for (int assignment = 0; assignment < TOP_K; assignment++) {
      combined += matvec.product(row / STRIP_ROWS * TOP_K + assignment, row % STRIP_ROWS, 0);
    }
    for (int assignment = token * TOP_K; ADAPTED && assignment < (token + 1) * TOP_K;
         assignment++) {
      int lora = down.lora_factors.lora_of(token, args.experts[assignment]);
      combined += args.routing_weights[assignment] *
                  down.lora_factors.delta(lora, assignment, range.first * STRIP_ROWS + row, rows);
    }
    down.output[first + row] = (row == threadIdx.x ? first_addend : addend(row)) +
                               args.projections.branch_scale * combined;
  }
}

KERNEL(THREADS, 1) {
  with_format<FORMATS>(0, [&](auto format) {
    if constexpr (GATED || EPILOGUE == ACTIVATE) {
      gate_and_up(args, format);
    } else {
      down_and_combine(args, format);
    }
  });
}
