// A matmul's accumulators, and the epilogue that turns them into its result. None of it depends on
// the weights' format. matmul.cuh explains the terms.
#pragma once
#include "matmul_args.cuh"
#include "wgmma.cuh"

// One warp's sums for one band.
struct BandSums {
  static constexpr int OWN_STRIPS = EPILOGUE == GATE ? 1 : STRIPS;
  static constexpr int LANE_TOKENS = TOKENS / 4;
  static constexpr bool IS_ACTIVATED = EPILOGUE == GATE || EPILOGUE == ACTIVATE;

  const Args& args;
  const Projection& projection;
  int lane = lane_id();
  int warp, tokens, expert;
  int band, split;  // The band that is being multiplied, and which of its partial results this is.
  float2 row_factors[STRIPS];  // Loaded early, if there are registers to spare.
  float accumulators[STRIPS][TOKENS / 2];

  INLINE BandSums(const Args& args, const Projection& projection, ExpertPanel panel)
      : args(args),
        projection(projection),
        warp(warp_id()),
        tokens(panel.rows),
        expert(panel.expert) {}

  INLINE const Projection& projection_of(int s) const {
    return EPILOGUE == GATE && s ? args.projections.each[1] : projection;
  }
  INLINE int strip_index(int band, int s) const {
    return (band * CONSUMERS + warp) * OWN_STRIPS + s % OWN_STRIPS;
  }
  // A warp past the last strip repeats it, and stores nothing.
  INLINE Strip strip(int band, int s) const {
    const Matrix& matrix = projection_of(s).matrix;
    return matrix.strip(min(strip_index(band, s), matrix.strips() - 1), expert);
  }

  INLINE float* row_scales() const {
    return reinterpret_cast<float*>(shared_memory + ROW_SCALES_AT);
  }
  INLINE void stage_row_scales() const {
    static_assert(TOKENS <= 32 * CONSUMERS, "a thread for each row of the panel");
    if (int(threadIdx.x) < tokens) {
      row_scales()[threadIdx.x] = args.row_scales[blockIdx.x * TOKENS + threadIdx.x];
    }
  }

  // A lane has two adjacent rows of each strip, for two of every eight tokens.
  static constexpr INLINE int token_step(int i) { return i / 2 * 8 + i % 2; }
  INLINE int token_of(int i) const { return (lane & 3) * 2 + token_step(i); }
  INLINE float& sum(int s, int i, int row) { return accumulators[s][i / 2 * 4 + 2 * row + i % 2]; }

  INLINE int row_of(int s) const { return strip_index(band, s) * STRIP_ROWS + (lane >> 2) * 2; }
  INLINE u32 token_in_step(int i) const { return blockIdx.x * TOKENS + token_of(i); }

  // The lane's tokens whose `token_step` is less than this have a result in a strip.
  INLINE int step_limit(int s) const {
    int limit = row_of(s) < projection.matrix.rows ? tokens - token_of(0) : 0;
    // The compiler would keep every comparison with it for the next use, and run out of registers.
    asm volatile("" : "+r"(limit));
    return limit;
  }

  // Calls `visit(s, i, pair, exists)` for a range of the lane's tokens, with where their pairs are
  // in a matrix that is shaped like the result.
  template <int FIRST, int END, class Float, class Visit>
  INLINE void for_each_pair(Float* matrix, Visit visit) const {
    int rows = projection.matrix.rows;
    int limits[2] = {step_limit(0), step_limit(OWN_STRIPS - 1)};
    asm volatile("" : "+r"(rows));
    Float* pair = matrix + u64(token_in_step(FIRST)) * rows + row_of(0);
    UNROLL for (int i = FIRST; i < END; i++) {
      UNROLL for (int s = 0; s < OWN_STRIPS; s++) {
        visit(s, i, pair + s * STRIP_ROWS, token_step(i) < limits[s]);
      }
      pair += u32(rows) * (token_step(i + 1) - token_step(i));
    }
  }
  INLINE bool has_second_row(int s) const { return row_of(s) + 1 < projection.matrix.rows; }

  INLINE void store_pair(int s, float* to, bool exists, float2 pair) const {
    if (EVEN_ROWS) return store_if(exists, to, pair);
    store_if(exists, to, __float_as_uint(pair.x));
    store_if(exists && has_second_row(s), to + 1, __float_as_uint(pair.y));
  }

  // Applies the scales of the weights and of the rows. It rules out an FMA with what is added next,
  // so that adding gives the same bits here as in epilogue.cu.
  INLINE void scale(int s) {
    float2 factors = FEW_TOKENS ? row_factors[s] : strip(band, s).factors();
    UNROLL for (int i = 0; i < LANE_TOKENS; i++) {
      sum(s, i, 0) = __fmul_rn(sum(s, i, 0) * factors.x, row_scales()[token_of(i)]);
      sum(s, i, 1) = __fmul_rn(sum(s, i, 1) * factors.y, row_scales()[token_of(i)]);
    }
  }

  INLINE void add_bias(int s) {
    // Beside a residual's loads, this branch would make registers spill.
    if (EPILOGUE != ADD && !projection_of(s).bias) return;
    UNROLL for (int row = 0; row < 2; row++) {
      float bias = projection_of(s).bias_of(row_of(s) + row, BIASED_EXPERTS ? expert : 0);
      UNROLL for (int i = 0; i < LANE_TOKENS; i++) { sum(s, i, row) += bias; }
    }
  }

  INLINE void activate(int s) {
    UNROLL for (int i = 0; i < TOKENS / 2; i++) {
      float up = EPILOGUE == GATE ? accumulators[STRIPS - 1][i] : 1;
      accumulators[s][i] = gated(accumulators[s][i], up);
    }
  }

  // It stores nothing, so that all its loads can be in flight together.
  template <int FIRST, int END>
  INLINE void add_residual() {
    float scales[STRIPS][2];
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
      int row = min(row_of(i / 2) + i % 2, projection.matrix.rows - 1);
      scales[i / 2][i % 2] = args.projections.scale_of(row);
    }
    auto add = [&](int s, int i, const float* from, bool exists) {
      Vec<2> residual = {};
      if (exists) {
        residual = EVEN_ROWS ? Vec<2>::in(from) : Vec<2>{from[0], from[has_second_row(s)]};
      }
      UNROLL for (int row = 0; row < 2; row++) {
        sum(s, i, row) = residual.at[row] + scales[s][row] * sum(s, i, row);
      }
    };
    for_each_pair<FIRST, END>(args.projections.residual, add);
  }

  // Returns whether any of the lane's pairs is needed in f32 too.
  INLINE bool prepack(int s) {
    const Prepack& to = args.prepack;
    auto absmax_of = [&](int i) { return fmaxf(fabsf(sum(s, i, 0)), fabsf(sum(s, i, 1))); };
    float absmax = 0;
    float least = INFINITE;
    int limit = step_limit(s);
    // Eight tokens always lie in one panel, so all lanes move on by the same number of lines.
    u8* firsts[2] = {to.address(token_of(0), row_of(s)), to.address(token_of(1), row_of(s))};
    UNROLL for (int i = 0; i < LANE_TOKENS; i++) {
      u8* address = firsts[i % 2] + u64(to.line_of(blockIdx.x * TOKENS + i / 2 * 8)) * 128;
      store_if(token_step(i) < limit, address, pack(sum(s, i, 0), sum(s, i, 1)));
      absmax = fmaxf(absmax, absmax_of(i));
      least = fminf(least, absmax_of(i));
    }
    if (to.is_noteworthy(row_of(s), absmax)) {
      limit = step_limit(s);
      UNROLL for (int i = 0; i < LANE_TOKENS; i++) {
        to.note(token_in_step(i), row_of(s), token_step(i) < limit ? absmax_of(i) : 0);
      }
    }
    return to.needs_f32(least, 0) | to.needs_f32(absmax, 0);
  }

  // Adds the LoRA deltas to a strip's sums, on the tensor cores, for one adapter of the panel at a
  // time.
  INLINE void add_lora(int s) {
    const LoraFactors& factors = projection_of(s).lora_factors;
    if (!factors.rank) return;
    int rows = projection.matrix.rows;
    // Every load is unconditional, so that they are in flight together.
    auto row_in = [&](int n) { return blockIdx.x * TOKENS + min(8 * n + (lane >> 2), tokens - 1); };
    int loras[TOKENS / 8];
    UNROLL for (int n = 0; n < TOKENS / 8; n++) {
      loras[n] = max(factors.adapters[row_in(n)], NO_LORA);
    }
    for_each_lora_of_warp(loras, [&](int lora) {
      UNROLL_BY(1) for (int k = (lane & 3) * 2; k < factors.rank; k += 8) {
        const float* up = factors.up + (u64(lora) * factors.rank + k) * rows;
        int low = min(row_of(s), rows - 1);
        int high = min(row_of(s) + 1, rows - 1);
        float4 a = {up[low], up[high], up[rows + low], up[rows + high]};
        Vec<2> b[TOKENS / 8];
        UNROLL for (int n = 0; n < TOKENS / 8; n++) {
          b[n] = Vec<2>::in(factors.shrunk + row_in(n) * factors.rank + k);
        }
        UNROLL for (int n = 0; n < TOKENS / 8; n++) {
          fence_registers(b[n].at);
          mma_tf32(accumulators[s] + 4 * n, a, loras[n] == lora ? b[n].at[0] : 0,
                   loras[n] == lora ? b[n].at[1] : 0);
        }
      }
    });
  }

  INLINE float* partial(int index) const {
    return projection.output + (EPILOGUE == SEPARATE ? index * args.split_stride : 0);
  }

  // Stores the results of the lane's tokens from FIRST on: COUNT of them, then twice as many, and
  // so on.
  template <int FIRST, int COUNT>
  INLINE void store_from() {
    constexpr int END = FIRST + COUNT < LANE_TOKENS ? FIRST + COUNT : LANE_TOKENS;
    if (EPILOGUE == ADD) add_residual<FIRST, END>();
    for_each_pair<FIRST, END>(partial(split), [&](int s, int i, float* to, bool exists) {
      bool wanted = !IS_ACTIVATED || args.prepack.needs_f32(sum(s, i, 0), sum(s, i, 1));
      store_pair(s, to, exists & wanted, {sum(s, i, 0), sum(s, i, 1)});
    });
    if constexpr (END < LANE_TOKENS) store_from<END, 2 * COUNT>();
  }

  INLINE void store() {
    // At first there are registers for only a part of the residual. Each store frees more.
    constexpr int SPARE_REGISTERS = TOKENS > 160 ? 16 : 180 - STRIPS * TOKENS / 2;
    constexpr int FIRST_PART = EPILOGUE == ADD ? SPARE_REGISTERS / (2 * STRIPS) : LANE_TOKENS;
    UNROLL for (int s = 0; s < STRIPS; s++) {
      if (!SERIAL_SPAN) scale(s);
      if (ADAPTED) add_lora(s);
      add_bias(s);
    }
    UNROLL for (int s = 0; IS_ACTIVATED && s < OWN_STRIPS; s++) { activate(s); }
    bool needs_f32 = !IS_ACTIVATED || !args.prepack.panels;
    UNROLL for (int s = 0; IS_ACTIVATED && s < OWN_STRIPS; s++) {
      if (args.prepack.panels) needs_f32 |= prepack(s);
    }
    if (needs_f32) store_from<0, FIRST_PART>();
  }

  // For a band's last block: zeroes the partial results that no block writes.
  INLINE void clear_later_splits() const {
    for (int unused = split + 1; unused < args.splits; unused++) {
      for_each_pair<0, LANE_TOKENS>(partial(unused), [&](int s, int, float* to, bool exists) {
        store_pair(s, to, exists, {});
      });
    }
  }
};
