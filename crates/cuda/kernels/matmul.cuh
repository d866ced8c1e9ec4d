// Shared by the tensor-core matmuls: output = epilogue(x Wᵀ + bias), for x of [tokens, K] and W of
// [N, K].
//
// They compute the transposed product. The weights are operand A, dequantised in registers. Operand
// B is a panel: TOKENS rows of x that pack_input.cu has packed.
//
// A band is the strips that a block multiplies together: STRIPS for each warp, or with GATE one of
// the gate and the matching one of up. A projection's work is a list of K blocks, band after band,
// and each block takes `span` of them. A span may be a part of a band (split-K), several bands, or
// cross from one into the next (stream-K). Where blocks share a band, each writes a partial result,
// and epilogue.cu adds them. MANY_BANDS says whether a span can have parts of more than one.
//
// With SERIAL_SPAN, a block has a whole band but sums it in parts of that many K blocks. That gives
// the bits of split-K without its traffic.
//
// Grid: (panel, span). The panel varies fastest, so blocks that run together read the same weights.
#pragma once
#include "gemm.cuh"
#include "panel.cuh"
#include "wgmma.cuh"

// A panel whose rows are all assigned to one expert.
struct ExpertPanel {
  int expert, rows;
};

// The leading bytes of each strip of a weight that the next GEMM reads. DRAM would idle for
// microseconds between two kernels, so the first prefetches these into L2 near its end.
struct PrefetchRange {
  const u8* strips;
  u32 strip_bytes, count;
  u64 bytes;  // Of each strip.
};

struct Args {
  LaunchHeader launch;
  Projections projections;
  PrefetchRange prefetch_ranges[MAX_PROJECTIONS];
  const u8* panels;
  const float* row_scales;
  const ExpertPanel* expert_panels;  // Null for a dense op.
  u64 split_stride;                  // Floats between a band's partial results.
  int stages;                        // The stages of a panel.
  int span;
  int band_length;  // The K blocks of a band in the list, perhaps with padding at the end.
  int splits;       // The most blocks that share a band.
};

constexpr int THREADS = 32 * WARPS;
// The warps that multiply. Any others only load.
constexpr int CONSUMERS = WARPS - PRODUCERS;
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

// With SERIAL_SPAN, the sum of a band's earlier parts. There are no registers for it, and
// `volatile` keeps it in local memory.
using Carried = volatile float[SERIAL_SPAN ? STRIPS : 1][SERIAL_SPAN ? TOKENS / 2 : 1];

// One warp's weights and accumulators. Chunks and tiles are counted from the start of the span.
template <class Format>
struct Matmul {
  static constexpr int OWN_STRIPS = EPILOGUE == GATE ? 1 : STRIPS;
  static constexpr int SERIAL_CHUNKS = SERIAL_SPAN * (K_BLOCK / TILE_COLUMNS / Format::TILES);
  static constexpr int CHUNK_STAGES = Format::TILES * TILE_COLUMNS / STAGE_COLUMNS;
  struct Position {
    int band, chunk;
  };

  const Args& args;
  const Projection& projection;
  Carried& carried;
  int lane = lane_id();
  int warp, tokens, expert, band_chunks, chunks;
  // The next weights and the next stage of operand B to request.
  Position ahead;
  Strip strips_ahead[STRIPS];
  int operand_ahead;
  // The band that is being multiplied, where it ends, and which of its partial results this is.
  int band, band_end, split;
  float2 row_factors[STRIPS];  // Loaded early, if there are registers to spare.
  float accumulators[STRIPS][TOKENS / 2];

  INLINE Matmul(Tag<Format>, const Args& args, const Projection& projection, ExpertPanel panel,
                Carried& carried)
      : args(args),
        projection(projection),
        carried(carried),
        warp(warp_id()),
        tokens(panel.rows),
        expert(panel.expert),
        band_chunks(chunks_in<Format>(args.projections.columns)) {
    u32 block = blockIdx.y - projection.first_block;
    u32 length = divide_up(projection.matrix.strips(), CONSUMERS * OWN_STRIPS) * args.band_length;
    Position start = position_of(block * args.span);
    Position end = position_of(min((block + 1) * args.span, length));
    chunks = (end.band - start.band) * band_chunks + end.chunk - start.chunk;
    aim_at(start);
    operand_ahead = start.chunk * CHUNK_STAGES;
    band = start.band;
    band_end = SERIAL_SPAN ? SERIAL_CHUNKS : band_chunks - start.chunk;
    split = block - u32(band * args.band_length) / args.span;
  }

  INLINE Position position_of(u32 k_block) const {
    int chunk = k_block % args.band_length * (K_BLOCK / TILE_COLUMNS / Format::TILES);
    return {int(k_block / args.band_length), min(chunk, band_chunks)};
  }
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
  INLINE void aim_at(Position position) {
    ahead = position;
    UNROLL for (int s = 0; s < STRIPS; s++) { strips_ahead[s] = strip(ahead.band, s); }
  }

  INLINE void prepare_format() const { Format::prepare(); }
  INLINE int stages() const { return chunks * CHUNK_STAGES; }
  INLINE float* row_scales() const {
    return reinterpret_cast<float*>(shared_memory + ROW_SCALES_AT);
  }

  // The next `count` stages of operand B: one, or those of a chunk.
  INLINE const u8* next_operands(int count = 1) {
    if (MANY_BANDS && operand_ahead == band_chunks * CHUNK_STAGES) operand_ahead = 0;
    operand_ahead += count;
    return args.panels + (u64(blockIdx.x) * args.stages + operand_ahead - count) * STAGE_BYTES;
  }

  INLINE ChunkBuffer<Format> buffer(int chunk, int s) const {
    return {shared_memory + RINGS_AT +
            ((warp * DEPTH + u32(chunk) % max(DEPTH, 1)) * STRIPS + s) *
                ChunkBuffer<Format>::BYTES};
  }

  // Returns the chunk at which this block's part of the band ends.
  INLINE int start_band() {
    UNROLL for (int s = 0; s < STRIPS; s++) {
      if (FEW_TOKENS) row_factors[s] = strip(band, s).factors();
      UNROLL for (float& sum : accumulators[s]) { sum = 0; }
    }
    return MANY_BANDS || SERIAL_SPAN ? min(band_end, chunks) : chunks;
  }

  // With `mma`, adds the product of one tile and its operand B. With one strip, `last` is `first`.
  INLINE void multiply_tile(const Format& first, const Format& last, const u8* operands) {
    constexpr int GROUPS = TOKENS > 8 ? 2 : 1;  // Of 8 tokens, in one load.
    u32 line = lane_id() / 16 % GROUPS * 8 + lane_id() % 8;
    UNROLL for (int step = 0; step < 4; step++) {
      u32 a[STRIPS][4];
      UNROLL for (int s = 0; s < STRIPS; s++) { (s ? last : first).fragment(step, a[s]); }
      const u8* from = operands + line * 128 + ((2 * step + lane_id() / 8 % 2) ^ line % 8) * 16;
      UNROLL for (int group = 0; group < TOKENS / 8; group += GROUPS) {
        u32 b[2 * GROUPS];
        load_matrices(b, from + group * 8 * 128);
        UNROLL for (int i = 0; i < GROUPS * STRIPS; i++) {
          mma(accumulators[i % STRIPS] + 4 * (group + i / STRIPS), a[i % STRIPS], b[i / STRIPS * 2],
              b[i / STRIPS * 2 + 1]);
        }
      }
    }
  }

  // Returns whether the span has another band, or the band another part.
  INLINE bool finish_band() {
    // This keeps the compiler from computing the epilogue's addresses ahead of the main loop, where
    // they would take up registers.
    asm volatile("" : "+r"(lane), "+r"(tokens));
    UNROLL for (int s = 0; SERIAL_SPAN && s < STRIPS; s++) { scale(s); }
    if (SERIAL_SPAN && carry()) return true;
    if (!PAIRED || tokens > 0) store();
    if (!MANY_BANDS || band_end >= chunks) return false;
    __syncwarp();
    band++;
    band_end += band_chunks;
    split = 0;
    return true;
  }

  INLINE void stage_row_scales() const {
    static_assert(TOKENS <= 32 * CONSUMERS, "a thread for each row of the panel");
    if (int(threadIdx.x) < tokens) {
      row_scales()[threadIdx.x] = args.row_scales[blockIdx.x * TOKENS + threadIdx.x];
    }
  }

  // A lane has two adjacent rows of each strip, for two of every eight tokens.
  INLINE int token_of(int i) const { return i / 2 * 8 + (lane & 3) * 2 + i % 2; }
  INLINE float& sum(int s, int i, int row) { return accumulators[s][i / 2 * 4 + 2 * row + i % 2]; }

  INLINE int row_of(int s) const { return strip_index(band, s) * STRIP_ROWS + (lane >> 2) * 2; }
  INLINE u64 first_result() const { return u64(blockIdx.x) * TOKENS * projection.matrix.rows; }

  // Applies the scales of the weights and of the rows. It rules out an FMA with what is added next,
  // so that adding gives the same bits here as in epilogue.cu.
  INLINE void scale(int s) {
    float2 factors = FEW_TOKENS ? row_factors[s] : strip(band, s).factors();
    UNROLL for (int i = 0; i < TOKENS / 4; i++) {
      sum(s, i, 0) = __fmul_rn(sum(s, i, 0) * factors.x, row_scales()[token_of(i)]);
      sum(s, i, 1) = __fmul_rn(sum(s, i, 1) * factors.y, row_scales()[token_of(i)]);
    }
  }

  // Adds the band's earlier parts. If it has another, sets the sum aside and returns true.
  INLINE bool carry() {
    auto for_each = [&](auto visit) {
      UNROLL for (int i = 0; i < STRIPS * TOKENS / 2; i++) {
        visit(accumulators[i % STRIPS][i / STRIPS], carried[i % STRIPS][i / STRIPS]);
      }
    };
    if (band_end > SERIAL_CHUNKS) for_each([](float& sum, auto& earlier) { sum += earlier; });
    if (band_end >= chunks) return false;
    for_each([](float& sum, auto& earlier) { earlier = sum; });
    band_end += SERIAL_CHUNKS;
    return true;
  }

  // Applies the bias and the residual to a strip's sums for a range of the lane's tokens. It stores
  // nothing, so that all its loads can be in flight together.
  INLINE void apply_epilogue(int s, int first, int end) {
    int rows = projection.matrix.rows;
    int row = row_of(s);
    float2 bias = {projection_of(s).bias_of(row, BIASED_EXPERTS ? expert : 0),
                   projection_of(s).bias_of(row + 1, BIASED_EXPERTS ? expert : 0)};
    float2 scales = {args.projections.scale_of(min(row, rows - 1)),
                     args.projections.scale_of(min(row + 1, rows - 1))};
    UNROLL for (int i = first; i < end; i++) {
      float& low = sum(s, i, 0);
      float& high = sum(s, i, 1);
      low += bias.x;
      high += bias.y;
      if (EPILOGUE != ADD) continue;
      const float* residual =
          args.projections.residual + first_result() + min(token_of(i), tokens - 1) * rows;
      float2 pair = EVEN_ROWS
                        ? *reinterpret_cast<const float2*>(residual + min(row, rows - 2))
                        : float2{residual[min(row, rows - 1)], residual[min(row + 1, rows - 1)]};
      low = pair.x + scales.x * low;
      high = pair.y + scales.y * high;
    }
  }

  // Stores `pair(i)` for a range of the lane's tokens, in one of a strip's partial results.
  template <class Pair>
  INLINE void store_strip(int s, int to_split, int first, int end, Pair pair) const {
    int rows = projection.matrix.rows;
    if (row_of(s) >= rows) return;
    float* results = projection.output + first_result() + row_of(s);
    if (EPILOGUE == SEPARATE) results += to_split * args.split_stride;
    UNROLL for (int i = first; i < end; i++) {
      float2 y = pair(i);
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

  INLINE void store() {
    constexpr int LANE_TOKENS = TOKENS / 4;
    // Beside a wide panel's sums, there are registers for half of a strip's residual.
    constexpr int PIECES = EPILOGUE == ADD && PRODUCERS && !FEW_TOKENS ? 2 : 1;
    UNROLL for (int s = 0; !SERIAL_SPAN && s < STRIPS; s++) { scale(s); }
    UNROLL for (int s = 0; ADAPTED && s < STRIPS; s++) { add_lora(s); }
    if (EPILOGUE == GATE) apply_epilogue(STRIPS - 1, 0, LANE_TOKENS);
    UNROLL for (int piece = 0; piece < OWN_STRIPS * PIECES; piece++) {
      int s = piece % OWN_STRIPS;
      int first = piece / OWN_STRIPS * (LANE_TOKENS / PIECES);
      int end = first + LANE_TOKENS / PIECES;
      if (PIECES > 1) asm volatile("" : "+r"(lane), "+r"(tokens));
      apply_epilogue(s, first, end);
      store_strip(s, split, first, end, [&](int i) {
        float2 y = {sum(s, i, 0), sum(s, i, 1)};
        if (EPILOGUE == ACTIVATE) return float2{gated(y.x, 1), gated(y.y, 1)};
        if (EPILOGUE != GATE) return y;
        return float2{gated(y.x, sum(STRIPS - 1, i, 0)), gated(y.y, sum(STRIPS - 1, i, 1))};
      });
    }
    // A band's last block clears the partial results that no block writes.
    if (EPILOGUE != SEPARATE || !MANY_BANDS || band_end > chunks) return;
    for (int unused = split + 1; unused < args.splits; unused++) {
      UNROLL for (int s = 0; s < STRIPS; s++) {
        store_strip(s, unused, 0, LANE_TOKENS, [](int) { return float2{}; });
      }
    }
  }
};

// What a block does, which each kernel defines. All of them give the same bits.
template <class Format>
INLINE void run_block(Matmul<Format>& matmul);

#if PAIRED
#undef CLUSTER
#define CLUSTER __cluster_dims__(2, 1, 1)
#endif

KERNEL(THREADS, RESIDENT_BLOCKS) {
  ExpertPanel panel = my_panel(args);
  // A block with no rows still loads weights for a partner that has some.
  if (panel.rows <= (PAIRED && blockIdx.x % 2 ? -TOKENS : 0)) return;
  int index = EPILOGUE == SEPARATE ? args.projections.index_of(blockIdx.y) : 0;
  with_format<FORMATS>(index, [&](auto format) {
    Carried carried;
    Matmul matmul(format, args, args.projections.each[index], panel, carried);
    run_block(matmul);
  });
}
