// Packs a matmul's operand B: panel row = round(x * norm weight * factor). The row's scale, which
// is the RMS norm's factor divided by that, goes to `row_scales` for the matmul's epilogue. For f16
// the factor is a power of two. For FP8 it makes the largest magnitude in a row, or in a line, 448.
//
// A block takes one row. For experts it writes the row COPIES times, once per assignment.
//
// PREPACKED rows are f16 panels already (prepack.cuh). If that is what the matmul takes, only the
// MISFITS are packed again, and a block checks up to 32 rows, `gridDim.x` apart.
#include "gemm.cuh"
#include "panel.cuh"
#include "prepack.cuh"

struct Args {
  LaunchHeader launch;
  Input input;
  u8* panels;
  float* row_scales;
  const int* sorted_rows;  // The destination of each copy of each row, or null to keep the order.
  Prepack prepacked;
  int stages;
  int top_k;  // If not 0, the input has this many rows per token, already in sorted order.
};

constexpr int THREADS = 32 * WARPS;
constexpr bool MISFITS = PREPACKED && PANEL_FORMAT == F16;

// Where a thread's i-th four elements are in the row.
INLINE int column_of(int i) { return (i / 2 * THREADS + threadIdx.x) * 8 + i % 2 * 4; }

INLINE void prologue(const Input& input, u32 row_index, float4 (&x)[ROUNDS][2]) {
  NormOperands operands[2 * ROUNDS];
  float scale = input.prologue.load_scale();
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    operands[i] = load_operands<PROLOGUE>(input.prologue, row_index, column_of(i));
  }
  auto for_each = [&](auto visit) {
    UNROLL for (int i = 0; i < 8 * ROUNDS; i++) {
      visit((&operands[i / 4].input.x)[i % 4], column_of(i / 4) < input.columns);
    }
  };
  auto total = [](float sum) { return block_reduce(sum, Sum()); };
  float factor = input.prologue.centre_and_measure<PROLOGUE>(for_each, total);
  // A LayerNorm's weight and bias come from the cache. Loading them only now frees registers, so
  // that more rows are in flight on an SM.
  UNROLL for (int i = 0; PROLOGUE == LAYER_NORM && i < 2 * ROUNDS; i++) {
    NormOperands late = load_operands<PROLOGUE>(input.prologue, row_index, column_of(i));
    operands[i] = {operands[i].input, late.addend, late.weight};
  }
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    x[i / 2][i % 2] = operands[i].result(factor, scale);
    store_result(input, row_index, column_of(i), x[i / 2][i % 2]);
  }
}

struct Fp8Scale {
  static constexpr float LARGEST = 448;
  float up, down;

  INLINE Fp8Scale(float absmax)
      : up(LARGEST / fmaxf(absmax, 0x1p-100f)), down(fmaxf(absmax, 0x1p-100f) / LARGEST) {}

  // The codes of four elements.
  INLINE u32 codes(float4 a) const {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a.x * up), "f"(a.y * up), "f"(a.z * up), "f"(a.w * up));
    return word;
  }
};

// Writes a thread's eight elements of a row as FP8. In the order of the weights' columns (E4M3 in
// dequantise.cuh), they alternate with those of the neighbouring thread.
INLINE void store_fp8(u8* stage, int token, const float4 (&x)[2], Fp8Scale scale) {
  u32 low = scale.codes(x[0]);
  u32 high = scale.codes(x[1]);
  bool is_odd = threadIdx.x % 2;
  u32 other = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
  u32 first = is_odd ? other : low;
  u32 second = is_odd ? high : other;
  *reinterpret_cast<uint2*>(stage + swizzled(token, threadIdx.x % 16 * 8)) = {
      __byte_perm(first, second, 0x5140), __byte_perm(first, second, 0x7362)};
}

// Loads a prepacked row. Only the few pairs that f16 does not hold come from its f32 form. Threads
// past its end repeat its last elements, which they do not store.
INLINE void load_prepacked(const Args& args, u32 row_index, float4 (&x)[ROUNDS][2]) {
  auto& pairs = reinterpret_cast<float2(&)[ROUNDS][4]>(x);
  auto start_of = [&](int round) { return min(column_of(2 * round), args.input.columns - 8); };
  bool all_normal = true;
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    uint4 words = *reinterpret_cast<uint4*>(args.prepacked.address(row_index, start_of(round)));
    UNROLL for (int i = 0; i < 4; i++) {
      pairs[round][i] = {unpack((&words.x)[i], 0), unpack((&words.x)[i], 1)};
      all_normal &= Prepack::is_normal(pairs[round][i].x, pairs[round][i].y);
    }
  }
  // With one branch for them all, the loads above are in flight together.
  if (all_normal) return;
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    auto from = reinterpret_cast<const float2*>(args.input.row(row_index) + start_of(round));
    UNROLL for (int i = 0; i < 4; i++) {
      if (!Prepack::is_normal(pairs[round][i].x, pairs[round][i].y)) pairs[round][i] = from[i];
    }
  }
}

INLINE void pack_row(const Args& args, u32 row_index) {
  const Input& input = args.input;
  int sorted_rows[COPIES];
  UNROLL for (int copy = 0; copy < COPIES; copy++) {
    sorted_rows[copy] = args.sorted_rows ? args.sorted_rows[row_index * COPIES + copy] : row_index;
  }
  float row_weight = input.row_weights ? input.row_weights[row_index] : 1;
  const float* row = input.row(args.top_k ? sorted_rows[0] : row_index);

  // The row stays in registers between finding its absolute maximum and scaling it.
  float4 x[ROUNDS][2];
  float squares = 0;
  float absmax = 0;
  if constexpr (PROLOGUE != NO_NORM) {
    prologue(input, row_index, x);
  } else if constexpr (PREPACKED) {
    load_prepacked(args, row_index, x);
  } else {
    // A normed input is the residual stream, which is read again.
    constexpr Access ACCESS = NORMED ? ORDINARY : LAST_USE;
    UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
      x[i / 2][i % 2] = load4<ALIGNED, ACCESS>(row, column_of(i), input.columns);
    }
  }
  UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
    float4& four = x[i / 2][i % 2];
    if (NORMED) {
      squares += squares_of(four);
      four = four * load4<ALIGNED>(input.norm_weight, column_of(i), input.columns);
    }
    absmax = fmaxf(absmax, absmax_of(four));
  }
  float2 totals = block_reduce(float2{absmax, squares}, [](float2 a, float2 b) {
    return float2{fmaxf(a.x, b.x), a.y + b.y};
  });
  absmax = totals.x;
  RangeScale range(absmax);
  // The factors of FP8 weights are those of their f16 form, which is 2^8 times smaller.
  float scale = PANEL_FORMAT == F16          ? range.down
                : PANEL_FORMAT == FP8_BY_ROW ? 0x1p-8f * Fp8Scale(absmax).down
                                             : 0x1p-8f;
  if (NORMED) scale *= input.norm_factor(totals.y);

  UNROLL for (int copy = 0; copy < COPIES; copy++) {
    int panel = sorted_rows[copy] / TOKENS;
    int token = sorted_rows[copy] % TOKENS;
    if (threadIdx.x == 0) args.row_scales[sorted_rows[copy]] = scale * row_weight;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      // A warp has one K block, so all of its lanes or none go on.
      int index = column_of(2 * round) / STAGE_COLUMNS;
      if (index >= args.stages) continue;
      u8* stage = args.panels + (u64(panel) * args.stages + index) * STAGE_BYTES;
      if constexpr (PANEL_FORMAT == F16) {
        uint2 low = range.halves(x[round][0]);
        uint2 high = range.halves(x[round][1]);
        *reinterpret_cast<uint4*>(stage + swizzled(token, threadIdx.x % 8 * 16)) = {low.x, low.y,
                                                                                    high.x, high.y};
      } else if constexpr (PANEL_FORMAT == FP8_BY_ROW) {
        store_fp8(stage, token, x[round], absmax);
      } else {
        Fp8Scale of_line =
            warp_reduce<16>(fmaxf(absmax_of(x[round][0]), absmax_of(x[round][1])), Max());
        store_fp8(stage, token, x[round], of_line);
        float* scales = reinterpret_cast<float*>(stage + TOKENS * LINE_BYTES);
        if (threadIdx.x % 16 == 0) scales[token] = of_line.down;
      }
    }
  }
}

// Each lane looks at one of the block's rows.
INLINE void pack_misfits(const Args& args, u32 count) {
  u32 own = blockIdx.x + lane_id() * gridDim.x;
  bool is_packed = own < count && args.prepacked.ranges[own].fits_f16();
  if (is_packed && threadIdx.x < 32) args.row_scales[own] = 1;
  for (u32 left = __ballot_sync(ALL_LANES, own < count && !is_packed); left; left &= left - 1) {
    pack_row(args, blockIdx.x + (__ffs(left) - 1) * gridDim.x);
  }
}

KERNEL(THREADS, 1) {
  u32 count = args.launch.rows() * max(args.top_k, 1);
  if (blockIdx.x < 4) args.input.prefetch_weights();
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  if (MISFITS) {
    pack_misfits(args, count);
  } else if (blockIdx.x < count) {
    pack_row(args, blockIdx.x);
  }
}
