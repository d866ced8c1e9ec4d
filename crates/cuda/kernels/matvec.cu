// A whole linear op for up to TOKENS rows: norm, projections, bias, low-rank terms, and gate or residual.
// The grid has about one block for each multiprocessor, and a block belongs to one projection.
#include "matvec.cuh"

struct Args {
  Launch launch;
  Input input;
  Projections projections;
  MatvecMemory memory;
};

template <class Format> INLINE void project(const Args& args, const Projection& projection, Tag<Format> format) {
  const Projection& up = args.projections.each[1];
  int tokens = args.launch.rows(), rows = projection.matrix.rows;
  StripRange range(projection, blockIdx.x - projection.first_block);
  Matvec matvec(format, args.memory, range.count * (EPILOGUE == GATE ? 2 : 1), args.input.columns, [&](int strand) {
    bool second = EPILOGUE == GATE && strand >= range.count;
    return Strand{second ? up.matrix.strip(range.first + strand - range.count) : projection.matrix.strip(range.first + strand), 0};
  });

  Prefetch prefetch(args.projections);
  int height = min(range.count * STRIP_ROWS, rows - range.first * STRIP_ROWS);
  auto sets_of = [&](int result) {
    int token = TOKENS == 1 ? 0 : min(result / height, tokens - 1);
    return ADAPTED ? int2{projection.low_rank.set_of(token), EPILOGUE == GATE ? up.low_rank.set_of(token) : NO_SET} : int2{NO_SET, NO_SET};
  };
  auto addends = [&](int result, int2 sets) {
    int token = TOKENS == 1 ? 0 : result / height, row = range.first * STRIP_ROWS + result - token * height;
    if (result >= tokens * height) return float2{};
    float second = EPILOGUE == GATE ? up.bias_of(row) : EPILOGUE == ADD ? args.projections.base[token * rows + row] : 0;
    float2 addend = {projection.bias_of(row), second};
    if (ADAPTED) addend.x += projection.low_rank.term(sets.x, token, row, rows);
    if (ADAPTED && EPILOGUE == GATE) addend.y += up.low_rank.term(sets.y, token, row, rows);
    return addend;
  };
  int2 first_sets = sets_of(threadIdx.x);
  Running running = await_inputs(args.launch);
  // Loaded now, so that their latency does not come after the products.
  float2 first_addends = addends(threadIdx.x, first_sets);
  matvec.convert(args.input, TOKENS == 1 ? 0 : min(matvec.my_token(), tokens - 1), 1, nullptr);
  matvec.multiply(prefetch);

  for (int result = threadIdx.x; result < tokens * height; result += THREADS) {
    int token = TOKENS == 1 ? 0 : result / height, row = result - token * height;
    float2 addend = result == threadIdx.x ? first_addends : addends(result, sets_of(result));
    float norm = matvec.norm_factor(args.input, token);
    auto product = [&](int first) { return norm * matvec.product(first + row / STRIP_ROWS, row % STRIP_ROWS, token); };
    float y = product(0) + addend.x;
    if (EPILOGUE == GATE) y = gated(y, product(range.count) + addend.y);
    if (EPILOGUE == ADD) y = addend.y + args.projections.branch_scale * y;
    projection.output[token * rows + range.first * STRIP_ROWS + row] = y;
  }
}

KERNEL(THREADS, 1) {
  int index = EPILOGUE == SEPARATE ? args.projections.index_of(blockIdx.x) : 0;
  with_format<FORMATS>(index, [&](auto format) { project(args, args.projections.each[index], format); });
}
