// The experts of a few rows, each row on its own.
//
// GATE: hidden[pick] = activation(x gateᵀ) * (x upᵀ), where blockIdx.y is one row's pick of one expert.
// Otherwise: output[row] = base + scale * Σ share * hidden[pick] downᵀ, where it is a row.
#include "matvec.cuh"

struct Args {
  Launch launch;
  Input input;
  Projections projections;
  MatvecMemory memory;
  const int* experts;
  const float* shares;
};

template <class Format> INLINE void gate_and_up(const Args& args, Tag<Format> format) {
  const Projection &gate = args.projections.each[0], &up = args.projections.each[1];
  int pick = blockIdx.y, rows = gate.matrix.rows;
  bool wanted = pick / TOP_K < args.launch.rows();
  StripRange range(gate, blockIdx.x);
  Prefetch prefetch(args.projections);
  Running running = await_inputs(args.launch);
  if (!wanted) return;
  int expert = args.experts[pick];
  Matvec matvec(format, args.memory, 2 * range.count, args.input.columns, [&](int strand) {
    bool second = strand >= range.count;
    return Strand{(second ? up : gate).matrix.strip(range.first + strand - second * range.count, expert), 0};
  });
  matvec.convert(args.input, pick / TOP_K, 1, nullptr);
  matvec.multiply(prefetch);

  int first_row = range.first * STRIP_ROWS;
  for (int row = threadIdx.x; row < min(range.count * STRIP_ROWS, rows - first_row); row += THREADS) {
    float norm = matvec.norm_factor(args.input, 0);
    auto product = [&](int first) { return norm * matvec.product(first + row / STRIP_ROWS, row % STRIP_ROWS, 0); };
    auto term = [&](const LowRank& of) { return ADAPTED ? of.term(of.set_of(pick / TOP_K, expert), pick, first_row + row, rows) : 0; };
    gate.output[pick * rows + first_row + row] = gated(product(0) + term(gate.low_rank), product(range.count) + term(up.low_rank));
  }
}

template <class Format> INLINE void down_and_mix(const Args& args, Tag<Format> format) {
  const Projection& down = args.projections.each[0];
  int token = blockIdx.y, rows = down.matrix.rows;
  if (token >= args.launch.rows()) return;
  StripRange range(down, blockIdx.x);
  // The picks are at least two kernels old, so these weights can be requested before the wait.
  int my_expert = __ldcg(args.experts + token * TOP_K + lane_id() % TOP_K);
  Matvec matvec(format, args.memory, TOP_K * range.count, args.input.columns, [&](int strand) {
    int pick = strand % TOP_K;
    return Strand{down.matrix.strip(range.first + strand / TOP_K, __shfl_sync(ALL_LANES, my_expert, pick)), pick};
  });

  Prefetch prefetch(args.projections);
  Running running = await_inputs(args.launch);
  int first = token * rows + range.first * STRIP_ROWS, height = min(range.count * STRIP_ROWS, rows - range.first * STRIP_ROWS);
  auto base = [&](int row) { return EPILOGUE == ADD && row < height ? args.projections.base[first + row] : 0; };
  float first_base = base(threadIdx.x);
  matvec.convert(args.input, token * TOP_K, TOP_K, args.shares + token * TOP_K);
  matvec.multiply(prefetch);

  for (int row = threadIdx.x; row < height; row += THREADS) {
    float mix = 0;
    UNROLL for (int pick = 0; pick < TOP_K; pick++) mix += matvec.product(row / STRIP_ROWS * TOP_K + pick, row % STRIP_ROWS, 0);
    for (int pick = token * TOP_K; ADAPTED && pick < (token + 1) * TOP_K; pick++) {
      int set = down.low_rank.set_of(token, args.experts[pick]);
      mix += args.shares[pick] * down.low_rank.term(set, pick, range.first * STRIP_ROWS + row, rows);
    }
    down.output[first + row] = (row == threadIdx.x ? first_base : base(row)) + args.projections.branch_scale * mix;
  }
}

KERNEL(THREADS, 1) {
  with_format<FORMATS>(0, [&](auto format) {
    if constexpr (EPILOGUE == GATE) gate_and_up(args, format);
    else down_and_mix(args, format);
  });
}
