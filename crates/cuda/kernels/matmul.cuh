// Shared by the tensor-core matmuls: output = epilogue(x Wᵀ + bias), for x of [tokens, K] and W of
// [N, K].
//
// They compute the transposed product. The weights are operand A, dequantised in registers if need
// be. Operand B is a panel: TOKENS rows of x that pack_input.cu has packed.
//
// A band is the strips that a block multiplies together: STRIPS for each warp, or with GATE one of
// the gate and the matching one of up. A projection's work is a list of K blocks, band after band,
// and each block takes a span of them. A span may be a part of a band (split-K), several bands, or
// cross from one into the next (stream-K). Where blocks share a band, each writes a partial result,
// and epilogue.cu adds them. MANY_BANDS says whether a span can have parts of more than one.
//
// With SERIAL_SPAN, a block has a whole band but sums it in parts of that many K blocks. That gives
// the bits of split-K without its traffic.
//
// Grid: (panel, span). The panel varies fastest, so blocks that run together read the same weights.
#pragma once
#include "matmul_epilogue.cuh"

INLINE ExpertPanel my_panel(const Args& args) {
  if (!args.expert_panels) return {0, min(TOKENS, args.launch.rows() - int(blockIdx.x) * TOKENS)};
  // The sort ran two kernels ago, so this may be read before `await_inputs`.
  int2 panel = __ldcg(reinterpret_cast<const int2*>(args.expert_panels) + blockIdx.x);
  return {panel.x, panel.y};
}

// With SERIAL_SPAN, the sum of a band's earlier parts. There are no registers for it, and
// `volatile` keeps it in local memory.
using Carried = volatile float[SERIAL_SPAN ? STRIPS : 1][SERIAL_SPAN ? TOKENS / 2 : 1];

// One warp's way through its span. Chunks and tiles are counted from the start of the span.
template <class Format>
struct Matmul : BandSums {
  static constexpr int SERIAL_CHUNKS = SERIAL_SPAN * (K_BLOCK / TILE_COLUMNS / Format::TILES);
  static constexpr int CHUNK_STAGES = Format::TILES * TILE_COLUMNS / STAGE_COLUMNS;
  struct Position {
    int band, chunk;
  };

  Carried& carried;
  int band_chunks, chunks;
  // The next weights and the next stage of operand B to request.
  Position ahead;
  Strip strips_ahead[STRIPS];
  int operand_ahead;
  int band_end;  // The chunk at which the current band ends.

  INLINE Matmul(Tag<Format>, const Args& args, int index, ExpertPanel panel, Carried& carried)
      : BandSums(args, args.projections.each[index], panel),
        carried(carried),
        band_chunks(chunks_in<Format>(args.projections.columns)) {
    u32 block = blockIdx.y - projection.first_block;
    u32 span = args.spans[index];
    u32 length = divide_up(projection.matrix.strips(), CONSUMERS * OWN_STRIPS) * args.band_length;
    Position start = position_of(block * span);
    Position end = position_of(min((block + 1) * span, length));
    chunks = (end.band - start.band) * band_chunks + end.chunk - start.chunk;
    aim_at(start);
    operand_ahead = start.chunk * CHUNK_STAGES;
    band = start.band;
    band_end = SERIAL_SPAN ? SERIAL_CHUNKS : band_chunks - start.chunk;
    split = block - u32(band * args.band_length) / span;
  }

  INLINE Position position_of(u32 k_block) const {
    int chunk = k_block % args.band_length * (K_BLOCK / TILE_COLUMNS / Format::TILES);
    return {int(k_block / args.band_length), min(chunk, band_chunks)};
  }
  INLINE void aim_at(Position position) {
    ahead = position;
    UNROLL for (int s = 0; s < STRIPS; s++) { strips_ahead[s] = strip(ahead.band, s); }
  }

  INLINE void prepare_format() const { Format::prepare(); }
  INLINE int stages() const { return chunks * CHUNK_STAGES; }

  // The next `count` stages of operand B: one, or those of a chunk.
  INLINE const u8* next_operands(int count = 1) {
    if (MANY_BANDS && operand_ahead == band_chunks * CHUNK_STAGES) operand_ahead = 0;
    operand_ahead += count;
    return args.panels + (u64(blockIdx.x) * args.stages + operand_ahead - count) * STAGE_BYTES;
  }

  INLINE ChunkBuffer<Format> buffer(int chunk, int s) const {
    if constexpr (WIDE_WGMMA) {
      return {shared_memory + CHUNKS_AT +
              ((u32(chunk) % DEPTH * STRIPS + s) * CONSUMERS + warp) *
                  ChunkBuffer<Format>::CONTENT_BYTES};
    }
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
    if (!PAIRED || tokens > 0) {
      store();
      if (EPILOGUE == SEPARATE && (MANY_BANDS || FEW_TOKENS) && band_end <= chunks)
        clear_later_splits();
    }
    if (!MANY_BANDS || band_end >= chunks) return false;
    __syncwarp();
    band++;
    band_end += band_chunks;
    split = 0;
    return true;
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
    Matmul matmul(format, args, index, panel, carried);
    run_block(matmul);
  });
}
