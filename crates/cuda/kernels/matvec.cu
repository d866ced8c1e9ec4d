// output = epilogue(norm(x) Wᵀ + bias + LoRA delta): a whole linear op in one launch, for up to
// four projections.
//
// The grid has about one block per SM. A block takes a range of strips of one projection, or with
// GATE the same range of gate and up. blockIdx.y selects a group of TOKENS rows.
#include "matvec.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  Projections projections;
  SharedLayout memory;
};

template <class Format>
INLINE void project(const Args& args, const Projection& projection, Tag<Format> format) {
  const Projection& up = args.projections.each[1];
  int first_token = GROUPED ? blockIdx.y * TOKENS : 0;
  int tokens = min(args.launch.rows() - first_token, TOKENS);
  if (GROUPED && tokens <= 0) return;
  int rows = projection.matrix.rows;
  StripRange range(projection, blockIdx.x - projection.first_block);
  Matvec matvec(format, args.memory, range.count * (EPILOGUE == GATE ? 2 : 1), args.input.columns,
                [&](int task) {
                  bool second = EPILOGUE == GATE && task >= range.count;
                  return Task{second ? up.matrix.strip(range.first + task - range.count)
                                     : projection.matrix.strip(range.first + task),
                              0};
                });

  Prefetch prefetch(args.projections);
  int height = min(range.count * STRIP_ROWS, rows - range.first * STRIP_ROWS);
  auto loras_of = [&](int result) {
    int token = TOKENS == 1 ? 0 : first_token + min(result / height, tokens - 1);
    return ADAPTED ? int2{projection.lora_factors.lora_of(token),
                          EPILOGUE == GATE ? up.lora_factors.lora_of(token) : NO_LORA}
                   : int2{NO_LORA, NO_LORA};
  };
  auto addends = [&](int result, int2 loras) {
    int token = TOKENS == 1 ? 0 : result / height;
    int row = range.first * STRIP_ROWS + result - token * height;
    if (result >= tokens * height) return float2{};
    token += first_token;
    float second = EPILOGUE == GATE  ? up.bias_of(row)
                   : EPILOGUE == ADD ? args.projections.residual[token * rows + row]
                                     : 0;
    float2 addend = {projection.bias_of(row), second};
    if (ADAPTED) addend.x += projection.lora_factors.delta(loras.x, token, row, rows);
    if (ADAPTED && EPILOGUE == GATE) addend.y += up.lora_factors.delta(loras.y, token, row, rows);
    return addend;
  };
  int2 first_loras = loras_of(threadIdx.x);
  ProfileScope profile = await_inputs(args.launch);
  // Loaded now, so that their latency overlaps with the main loop.
  float2 first_addends = addends(threadIdx.x, first_loras);
  int input_row = TOKENS == 1 ? 0 : first_token + min(matvec.my_token(), tokens - 1);
  matvec.convert(args.input, input_row, 1, WEIGHTED ? args.input.row_weights + input_row : nullptr);
  matvec.multiply(prefetch);

  for (int result = threadIdx.x; result < tokens * height; result += THREADS) {
    int token = TOKENS == 1 ? 0 : result / height;
    int row = result - token * height;
    float2 addend = result == threadIdx.x ? first_addends : addends(result, loras_of(result));
    float norm = matvec.norm_factor(args.input, token);
    auto product = [&](int first) {
      return norm * matvec.product(first + row / STRIP_ROWS, row % STRIP_ROWS, token);
    };
    float y = product(0) + addend.x;
    if (EPILOGUE == GATE) y = gated(y, product(range.count) + addend.y);
    if (EPILOGUE == ACTIVATE) y = gated(y, 1);
    if (EPILOGUE == ADD)
      y = addend.y + args.projections.scale_of(range.first * STRIP_ROWS + row) * y;
    projection.output[(first_token + token) * rows + range.first * STRIP_ROWS + row] = y;
  }
}

KERNEL(THREADS, 1) {
  int index = EPILOGUE == SEPARATE ? args.projections.index_of(blockIdx.x) : 0;
  with_format<FORMATS>(index,
                       [&](auto format) { project(args, args.projections.each[index], format); });
}
