// output = epilogue(norm(x) Wᵀ + bias + LoRA delta): a whole linear op in one launch, for up to
// four projections.
//
// The grid has about one block per SM. A block takes a range of strips of one projection, or with
// GATE the same range of gate and up. blockIdx.y selects a group of TOKENS rows.
#include "matvec_lora.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  Projections projections;
  u32* mailboxes;
};

// In the epilogue, so many threads share a token, and each takes so many rows at a time.
constexpr int FINISHERS = 32 * CONVERTERS * SPLITS;
constexpr int THREAD_ROWS = TOKENS > 2 ? TOKENS / 2 : 1;

// What is added to those rows' products: the bias, and that of up or the residual.
struct Addends {
  float first[THREAD_ROWS], second[THREAD_ROWS], scales[THREAD_ROWS];
};

template <class Format>
INLINE void project(const Args& args, int index, Tag<Format> format) {
  const Projection& projection = args.projections.each[index];
  const Projection& up = args.projections.each[1];
  Input input = with_constant_width(args.input);
  int first_token = GROUPED ? blockIdx.y * TOKENS : 0;
  int tokens = min(args.launch.rows() - first_token, TOKENS);
  if (GROUPED && tokens <= 0) return;
  int rows = projection.matrix.rows;
  StripRange range(projection, blockIdx.x / SPLITS - projection.first_block);
  if (PRELOADED) args.input.prefetch_weights();
  Matvec matvec(format, range.count * (EPILOGUE == GATE ? 2 : 1), [&](int task) {
    bool second = EPILOGUE == GATE && task >= range.count;
    Strip strip = second ? up.matrix.strip(range.first + task - range.count)
                         : projection.matrix.strip(range.first + task);
    return Task{strip.from_chunk<Format>(my_split() * chunks_in<Format>(COLUMNS)), 0};
  });

  auto clamped = [&](int token) {
    return TOKENS == 1 ? 0 : first_token + max(min(token, tokens - 1), 0);
  };
  int own_token = first_slot(my_token()) + my_split();
  int token = clamped(own_token);
  int first_row = range.first * STRIP_ROWS;
  int my_row = first_row + threadIdx.x % FINISHERS * THREAD_ROWS;
  int end_row = min(first_row + range.count * STRIP_ROWS, rows);
  auto addends_from = [&](int from) {
    Addends addends = {};
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
      int row = min(from + i, rows - 1);
      addends.first[i] = projection.bias_of(row);
      if (EPILOGUE == GATE) addends.second[i] = up.bias_of(row);
      if (EPILOGUE == ADD) addends.second[i] = args.projections.residual[token * rows + row];
      if (EPILOGUE == ADD) addends.scales[i] = args.projections.scale_of(row);
    }
    return addends;
  };
  if (PRELOADED && projection.bias && my_row < end_row) prefetch_line(projection.bias + my_row);
  float* output = projection.output + token * rows;
  // The other block must have started before this one writes to its shared memory.
  if constexpr (PAIRED) sync_cluster();
  int input_row = clamped(my_token());
  ProfileScope profile = await_inputs(args.launch);
  Addends addends;
  convert<Format>(input, input_row, 1, WEIGHTED ? input.row_weights + input_row : nullptr, [&] {
    matvec.fill_ring();
    addends = addends_from(my_row);
  });
  matvec.multiply();

  if (own_token >= tokens) return;
  float norm = norm_factor(input, my_token());
  UNROLL_BY(1) for (int row = my_row; row < end_row;) {
    auto product = [&](int first_task) {
      u32 within = row - first_row;
      int task = first_task + within / STRIP_ROWS;
      auto sums = matvec.template product<THREAD_ROWS>(task, within % STRIP_ROWS, my_token());
      if (ADAPTED) sums += sums.in(deltas_of(task, my_token()) + within % STRIP_ROWS);
      return sums;
    };
    Vec<THREAD_ROWS> first = product(0);
    Vec<THREAD_ROWS> second = product(EPILOGUE == GATE ? range.count : 0);
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
      float y = norm * first.at[i] + addends.first[i];
      if (EPILOGUE == GATE) y = gated(y, norm * second.at[i] + addends.second[i]);
      if (EPILOGUE == ACTIVATE) y = gated(y, 1);
      if (EPILOGUE == ADD) y = addends.second[i] + addends.scales[i] * y;
      if (row + i < end_row) output[row + i] = y;
    }
    row += FINISHERS * THREAD_ROWS;
    if (row < end_row) addends = addends_from(row);
  }
}

KERNEL(ALL_THREADS, 1) {
  claim_registers();
  int index = EPILOGUE == SEPARATE ? args.projections.index_of(blockIdx.x / SPLITS) : 0;
  if (ADAPTED && warp_id() >= WARPS) {
    with_format<FORMATS>(index, [](auto format) { decltype(format)::Type::prepare(); });
    Shrink shrink = {args.projections, with_constant_width(args.input), args.mailboxes};
    return compute_deltas(shrink, index, min(args.launch.rows(), TOKENS));
  }
  with_format<FORMATS>(index, [&](auto format) { project(args, index, format); });
}
