// The core of decoding: strips times up to TOKENS rows, at the speed of memory.
//
// A block has a list of strands, each a strip times one segment of the activations. Their chunks,
// end to end, are dealt to the warps in equal runs. A warp keeps DEPTH - 1 chunks in flight, and
// requests the first of them before the activations exist. Rows become f16 in shared memory, with
// a power of two for each span of 256 columns, so that no warp waits for another's maximum.
#pragma once
#include "linear.cuh"

constexpr int SPAN = 256, THREADS = 32 * WARPS, CONVERTERS = WARPS / TOKENS;

// How many chunks before its last a warp prefetches for the next kernel.
constexpr int PREFETCH_LEAD = 2;

struct Strand {
  Strip strip;
  int segment;
};

// Where a block keeps things, in bytes from the start of shared memory. The rings come first.
struct MatvecMemory {
  int operands, operand_stride, span_scales, partials;
};

template <class Format, class StrandAt> struct Matvec {
  const MatvecMemory& memory;
  StrandAt strand_at;
  int chunks, spans;  // In one strand.
  int run, first, count, warp;

  // The next chunk to request.
  int requested = 0, ahead_strand, ahead_chunk;
  Strip ahead;

  INLINE Matvec(Tag<Format>, const MatvecMemory& memory, int strands, int columns, StrandAt strand_at)
      : memory(memory), strand_at(strand_at), chunks(chunks_in<Format>(columns)), spans(divide_up(columns, SPAN)) {
    warp = warp_id(), run = divide_up(strands * chunks, WARPS), first = warp * run;
    count = min(run, strands * chunks - first);
    ahead_strand = first / chunks, ahead_chunk = first % chunks;
    if (count > 0) ahead = strand_at(ahead_strand).strip;
    slot(0).init(DEPTH);
    UNROLL for (int i = 0; i < DEPTH; i++) request(i);
  }

  template <class T> static INLINE T* shared(int at) { return reinterpret_cast<T*>(shared_memory + at); }
  INLINE Slot<Format> slot(int index) const { return {shared_memory + (warp * DEPTH + index) * Slot<Format>::BYTES}; }
  INLINE float* squares() const { return shared<float>(memory.partials); }
  INLINE float* partials(int index) const { return squares() + (WARPS + index * STRIP_ROWS) * TOKENS; }

  INLINE void request(int into) {
    if (requested < count) {
      if (ahead_chunk == chunks) ahead = strand_at(++ahead_strand).strip, ahead_chunk = 0;
      slot(into).template request<true>(ahead, ahead_chunk++);
      requested++;
    }
    Slot<Format>::commit();
  }

  // The token whose operands this warp helps to make.
  INLINE int my_token() const { return warp / CONVERTERS; }

  // Converts `segments` consecutive rows of `input`, from `first_row` on, into that token's operands.
  // Each is weighted by its share, if there are shares. BATCH spans are in flight together.
  INLINE void convert(const Input& input, int first_row, int segments, const float* shares) {
    int lane = lane_id(), token = my_token();
    float squared = 0;
    for (int base = warp % CONVERTERS; base < segments * spans; base += BATCH * CONVERTERS) {
      float4 x[BATCH][2], gain[BATCH][2];
      float share[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        int span = base + i * CONVERTERS, segment = segments == 1 ? 0 : min(span / spans, segments - 1);
        share[i] = shares ? shares[segment] : 1;
        UNROLL for (int half = 0; half < 2; half++) {
          int column = (span - segment * spans) * SPAN + half * 128 + lane * 4;
          x[i][half] = load4<ALIGNED>(input.row(first_row + segment), column, input.columns);
          if (NORMED) gain[i][half] = load4<ALIGNED>(input.gain, column, input.columns);
        }
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        int span = base + i * CONVERTERS;
        if (span >= segments * spans) break;
        if (NORMED) {
          squared += squares_of(x[i][0]) + squares_of(x[i][1]);
          x[i][0] = x[i][0] * gain[i][0], x[i][1] = x[i][1] * gain[i][1];
        }
        float peak = fmaxf(peak_of(x[i][0]), peak_of(x[i][1]));
        Fit fit(__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(peak))));
        if (lane == 0) shared<float>(memory.span_scales)[span * TOKENS + token] = fit.down * share[i];
        UNROLL for (int half = 0; half < 2; half++) {
          // Operand B's order: as a tile's column factors, word `pair` of reader `lane % 4`.
          int tile = span * 4 + half * 2 + lane / 16, pair = lane % 16 / 2, reader = lane % 2 * 2;
          u32* words = shared<u32>(memory.operands + token * memory.operand_stride) + tile * 32;
          uint2 halves = fit.halves(x[i][half]);
          words[pair / 4 * 16 + reader * 4 + pair % 4] = halves.x;
          words[pair / 4 * 16 + reader * 4 + pair % 4 + 4] = halves.y;
        }
      }
    }
    if (NORMED) {
      squared = across_lanes(squared, Sum());
      if (lane == 0) squares()[warp] = squared;
    }
  }

  // Multiplies every strand. Warp w's part of strand s goes to `partials(s + w)`, which no other
  // pair of them names.
  INLINE void multiply(const Prefetch& prefetch) {
    int lane = lane_id(), token = lane % 4 * 2, done = 0, at = 0, lap = 0;
    const u8* operands = shared_memory + memory.operands + lane / 4 % TOKENS * memory.operand_stride;
    release_next();
    if (count <= PREFETCH_LEAD) prefetch.issue();
    __syncthreads();
    for (int index = first / chunks, chunk = first % chunks; done < count; index++, chunk = 0) {
      Strand strand = strand_at(index);
      float2 factors = strand.strip.factors();
      float sums[4] = {};
      for (int end = min(chunks, chunk + count - done); chunk < end; chunk++, done++) {
        int tile = strand.segment * spans * 4 + chunk * Format::TILES;
        float products[2][4] = {};
        slot(at).template await<DEPTH - 1>(lap);
        UNROLL for (int i = 0; i < Format::TILES; i++) {
          Format weights = slot(at).tile(i);
          Words<8, 4> b(operands + (tile + i) * 2 * TILE_COLUMNS, lane % 4);
          UNROLL for (int step = 0; step < 4; step++) {
            u32 a[4];
            weights.fragment(step, a);
            mma(products[step % 2], a, b.at[2 * step], b.at[2 * step + 1]);
          }
        }
        __syncwarp();
        request(at);
        if (++at == DEPTH) at = 0, lap++;
        if (count - done - 1 == PREFETCH_LEAD) prefetch.issue();
        const float* scales = shared<float>(memory.span_scales) + tile / 4 * TOKENS;
        UNROLL for (int i = 0; i < 4; i++) sums[i] += (products[0][i] + products[1][i]) * scales[(token + i % 2) % TOKENS];
      }
      UNROLL for (int i = 0; i < 4; i++)
        if (token + i % 2 < TOKENS)
          partials(index + warp)[(token + i % 2) * STRIP_ROWS + lane / 4 * 2 + i / 2] = sums[i] * (i / 2 ? factors.y : factors.x);
    }
    __syncthreads();
  }

  INLINE float product(int strand, int row, int token) const {
    float sum = 0;
    for (int part = strand * chunks / run; part * run < (strand + 1) * chunks; part++)
      sum += partials(strand + part)[token * STRIP_ROWS + row];
    return sum;
  }

  INLINE float norm_factor(const Input& input, int token) const {
    if (!NORMED) return 1;
    float sum = 0;
    UNROLL for (int part = 0; part < CONVERTERS; part++) sum += squares()[token * CONVERTERS + part];
    return input.norm_factor(sum);
  }
};

// The strips that one of a projection's blocks takes.
struct StripRange {
  int first, count;

  INLINE StripRange(const Projection& projection, int block) {
    int strips = projection.matrix.strips(), each = divide_up(strips, projection.blocks);
    first = block * each, count = min(each, strips - first);
  }
};
