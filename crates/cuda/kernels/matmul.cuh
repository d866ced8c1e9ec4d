// Shared by both tensor-core matmuls: output = epilogue(x Wᵀ + bias), for x of [tokens, K] and W of
// [N, K].
//
// They compute the transposed product. The weights are operand A, dequantised in registers. Operand
// B is a panel: TOKENS rows of x that pack_input.cu has packed as f16.
//
// Grid: (panel, strips, K split). The panel varies fastest, so blocks that run together read the
// same weights. A warp owns STRIPS strips; with GATE, one of the gate and the matching one of up.
// With split-K, epilogue.cu adds the partial results.
#pragma once
#include "gemm.cuh"

// A panel whose rows are all assigned to one expert.
struct ExpertPanel {
  int expert, rows;
};

struct Args {
  LaunchHeader launch;
  Projections projections;
  const u8* panels;
  const float* row_scales;
  const ExpertPanel* expert_panels;  // Null for a dense op.
  u64 split_stride;                  // Floats between the results of two K splits.
  int tiles;                         // K tiles in a panel.
  int split_tiles;                   // K tiles in a split.
};

constexpr int THREADS = 32 * WARPS;
constexpr int STAGE_BYTES = TOKENS * 2 * TILE_COLUMNS;
// With few tokens there is one panel, each weight is read once, and the kernel is memory-bound.
constexpr bool FEW_TOKENS = TOKENS < 128;
// Shared memory holds, in order: the stages of operand B, the panel's row scales, two barriers per
// stage, and each warp's ring of weight chunks.
constexpr int ROW_SCALES_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = ROW_SCALES_AT + 4 * TOKENS;
constexpr int RINGS_AT = BARRIERS_AT + 16 * STAGES;

INLINE ExpertPanel my_panel(const Args& args) {
  if (!args.expert_panels) return {0, min(TOKENS, args.launch.rows() - int(blockIdx.x) * TOKENS)};
  // The sort ran two kernels ago, so this may be read before `await_inputs`.
  int2 panel = __ldcg(reinterpret_cast<const int2*>(args.expert_panels) + blockIdx.x);
  return {panel.x, panel.y};
}

// One warp's weights and accumulators.
template <class Format>
struct Matmul {
  const Args& args;
  const Projection& projection;
  int warp, tokens, expert, first_strip, first_chunk, chunks;
  Strip strips[STRIPS];
  float accumulators[STRIPS][TOKENS / 2] = {};

  INLINE Matmul(Tag<Format>, const Args& args, const Projection& projection, ExpertPanel panel)
      : args(args),
        projection(projection),
        warp(warp_id()),
        tokens(panel.rows),
        expert(BIASED_EXPERTS ? panel.expert : 0) {
    first_strip =
        ((blockIdx.y - projection.first_block) * WARPS + warp) * (EPILOGUE == GATE ? 1 : STRIPS);
    first_chunk = blockIdx.z * args.split_tiles / Format::TILES;
    chunks = min(args.split_tiles / Format::TILES,
                 chunks_in<Format>(args.projections.columns) - first_chunk);
    UNROLL for (int s = 0; s < STRIPS; s++) {
      // A warp past the last strip repeats it, and stores nothing.
      const Matrix& matrix = projection_of(s).matrix;
      strips[s] = matrix.strip(min(strip_of(s), matrix.strips() - 1), panel.expert);
    }
  }

  INLINE const Projection& projection_of(int s) const {
    return EPILOGUE == GATE && s ? args.projections.each[1] : projection;
  }
  INLINE int strip_of(int s) const { return first_strip + (EPILOGUE == GATE ? 0 : s); }
  INLINE int tiles() const { return chunks * Format::TILES; }
  INLINE float* row_scales() const {
    return reinterpret_cast<float*>(shared_memory + ROW_SCALES_AT);
  }

  INLINE const u8* operand_tile(int tile) const {
    return args.panels +
           (u64(blockIdx.x) * args.tiles + first_chunk * Format::TILES + tile) * STAGE_BYTES;
  }

  INLINE ChunkBuffer<Format> buffer(int chunk, int s) const {
    return {shared_memory + RINGS_AT +
            ((warp * DEPTH + u32(chunk) % DEPTH) * STRIPS + s) * ChunkBuffer<Format>::BYTES};
  }

  INLINE void request(int chunk) const {
    if (chunk < chunks) {
      UNROLL for (int s = 0; s < STRIPS; s++) {
        buffer(chunk, s).template request<FEW_TOKENS>(strips[s], first_chunk + chunk);
      }
    }
    ChunkBuffer<Format>::commit();
  }

  INLINE void stage_row_scales() const {
    if (threadIdx.x < tokens) {
      row_scales()[threadIdx.x] = args.row_scales[blockIdx.x * TOKENS + threadIdx.x];
    }
  }

  // A lane has two adjacent rows of each strip, for two of every eight tokens.
  static INLINE int token_of(int i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; }
  INLINE float& sum(int s, int i, int row) { return accumulators[s][i / 2 * 4 + 2 * row + i % 2]; }

  INLINE int row_of(int s) const { return strip_of(s) * STRIP_ROWS + lane_id() / 4 * 2; }
  INLINE u64 first_result() const {
    return blockIdx.z * args.split_stride + u64(blockIdx.x) * TOKENS * projection.matrix.rows;
  }

  // Applies the scales, bias and residual to a strip's accumulators. It stores nothing, so that all
  // its loads can be in flight together.
  INLINE void apply_epilogue(int s) {
    int rows = projection.matrix.rows;
    int row = row_of(s);
    float2 factors = strips[s].factors();
    float2 bias = {projection_of(s).bias_of(row, expert),
                   projection_of(s).bias_of(row + 1, expert)};
    UNROLL for (int i = 0; i < TOKENS / 4; i++) {
      float scale = row_scales()[token_of(i)];
      float& low = sum(s, i, 0);
      float& high = sum(s, i, 1);
      low = low * factors.x * scale + bias.x;
      high = high * factors.y * scale + bias.y;
      if (EPILOGUE != ADD) continue;
      const float* residual =
          args.projections.residual + first_result() + min(token_of(i), tokens - 1) * rows;
      float2 pair = EVEN_ROWS
                        ? *reinterpret_cast<const float2*>(residual + min(row, rows - 2))
                        : float2{residual[min(row, rows - 1)], residual[min(row + 1, rows - 1)]};
      low = pair.x + args.projections.branch_scale * low;
      high = pair.y + args.projections.branch_scale * high;
    }
  }

  INLINE void store() {
    int rows = projection.matrix.rows;
    if (EPILOGUE == GATE) apply_epilogue(STRIPS - 1);
    UNROLL for (int s = 0; s < (EPILOGUE == GATE ? 1 : STRIPS); s++) {
      apply_epilogue(s);
      if (row_of(s) >= rows) return;
      float* results = projection.output + first_result() + row_of(s);
      UNROLL for (int i = 0; i < TOKENS / 4; i++) {
        float2 y = {sum(s, i, 0), sum(s, i, 1)};
        if (EPILOGUE == GATE) {
          y = {gated(y.x, sum(STRIPS - 1, i, 0)), gated(y.y, sum(STRIPS - 1, i, 1))};
        }
        float* to = results + token_of(i) * rows;
        if (token_of(i) >= tokens) continue;
        if (EVEN_ROWS) {
          *reinterpret_cast<float2*>(to) = y;
        } else {
          to[0] = y.x;
          if (row_of(s) + 1 < rows) to[1] = y.y;
        }
      }
    }
  }
};

// The main loop, which each of the two kernels defines.
template <class Format>
INLINE void multiply(Matmul<Format>& matmul, const Prefetch& prefetch);

KERNEL(THREADS, 1) {
  ExpertPanel panel = my_panel(args);
  if (panel.rows <= 0) return;
  int index = EPILOGUE == SEPARATE ? args.projections.index_of(blockIdx.y) : 0;
  with_format<FORMATS>(index, [&](auto format) {
    Matmul matmul(format, args, args.projections.each[index], panel);
    matmul.buffer(0, 0).init(DEPTH * STRIPS);
    UNROLL for (int chunk = 0; chunk < DEPTH - 1; chunk++) { matmul.request(chunk); }
    Prefetch prefetch(args.projections);
    ProfileScope profile = await_inputs(args.launch);
    release_next();
    matmul.stage_row_scales();
    multiply(matmul, prefetch);
    matmul.store();
  });
}
