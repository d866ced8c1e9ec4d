// The main loop of matmul.cuh for wide panels, of 128 rows or more, on `wgmma` (Hopper), with warp
// specialisation. One producer warp loads the weights and another operand B. The two consumer
// warpgroups take turns on the tensor cores: each dequantises its next tile while the other
// multiplies.
//
// With PAIRED, the blocks of two panels form a cluster, and each multicasts half of the weights.
#include "matmul.cuh"

using Stages = Ring<STAGES, STAGE_BYTES, BARRIERS_AT>;

// One pair of barriers serves a chunk of all strips. It lies at the end of the first warp's buffer.
template <class Format>
struct Chunks {
  using Buffer = ChunkBuffer<Format>;

  static INLINE Barrier full(u32 chunk) {
    return Buffer{shared_memory + RINGS_AT + chunk % DEPTH * STRIPS * Buffer::BYTES}.arrival();
  }
  static INLINE Barrier empty(u32 chunk) { return {full(chunk).address + 8}; }
};

// A lane loads one strip of one consumer.
template <class Format>
INLINE void load_weights(Matmul<Format>& matmul) {
  using Chunks = Chunks<Format>;
  int s = lane_id() % STRIPS;
  matmul.warp = lane_id() / STRIPS;
  auto [band, within] = matmul.ahead;
  Strip strip = matmul.strip(band, s);
  for (int chunk = 0; chunk < matmul.chunks; chunk++, within++) {
    if (MANY_BANDS && within == matmul.band_chunks) {
      strip = matmul.strip(++band, s);
      within = 0;
    }
    if (chunk >= DEPTH) Chunks::empty(chunk).await(u32(chunk) / DEPTH - 1);
    Barrier full = Chunks::full(chunk);
    if (lane_id() == 0) full.expect(CONSUMERS * STRIPS * Chunks::Buffer::CONTENT_BYTES);
    __syncwarp();
    if (matmul.warp >= CONSUMERS) continue;
    u32 to = shared_address(matmul.buffer(chunk, s).start);
    const u8* from = strip.chunks + within * Format::CHUNK_BYTES;
    if (!PAIRED) {
      full.copy(to, from, Format::CHUNK_BYTES);
    } else if (lane_id() % 2 == blockIdx.x % 2) {
      full.multicast(to, from, Format::CHUNK_BYTES);
    }
    if (Format::FACTOR_BYTES) {
      full.copy(to + Format::CHUNK_BYTES, strip.column_factors + within * Format::FACTOR_BYTES,
                Format::FACTOR_BYTES);
    }
  }
}

template <class Format>
INLINE void load_operands(Matmul<Format>& matmul) {
  Stages stages;
  for (int tile = 0; tile < matmul.tiles(); tile++) {
    const u8* from = matmul.next_operands();
    if (tile >= STAGES) stages.await_empty(tile - STAGES);
    if (elected()) {
      stages.full(tile).expect(STAGE_BYTES);
      stages.full(tile).copy(stages.address(tile), from, STAGE_BYTES);
    }
  }
}

template <class Format>
INLINE void consume(Matmul<Format>& matmul) {
  using Chunks = Chunks<Format>;
  Stages stages;
  auto multiply_chunk = [&](int chunk) {
    Chunks::full(chunk).await(u32(chunk) / DEPTH);
    __syncwarp();
    UNROLL for (int i = 0; i < Format::TILES; i++) {
      int tile = chunk * Format::TILES + i;
      u32 a[STRIPS][4][4];
      matmul.dequantise(chunk, i, a);
      stages.await_full(tile);
      matmul.start_multiplying(a, stages.address(tile));
      // Nothing waits for the last few chunks, and a pair's other block may have ended.
      if (i == Format::TILES - 1 && chunk + DEPTH < matmul.chunks) {
        if (PAIRED && lane_id() < 2) Chunks::empty(chunk).arrive_in(lane_id());
        if (!PAIRED && lane_id() == 0) Chunks::empty(chunk).arrive();
      }
      wgmma_wait<0>();
      if (lane_id() == 0) stages.empty(tile).arrive();
    }
  };

  int chunk = 0;
  do {
    int end = matmul.start_band();
    UNROLL for (int s = 0; s < STRIPS; s++) { fence_registers(matmul.accumulators[s]); }
    for (; chunk < end; chunk++) multiply_chunk(chunk);
    UNROLL for (int s = 0; s < STRIPS; s++) { fence_registers(matmul.accumulators[s]); }
  } while (matmul.finish_band());
}

template <class Format>
INLINE void run_block(Matmul<Format>& matmul) {
  static_assert(CONSUMERS == 8 && PRODUCERS == 4, "three warpgroups");
  matmul.prepare_format();
  if (threadIdx.x == 0) {
    UNROLL for (int chunk = 0; chunk < DEPTH; chunk++) {
      Chunks<Format>::full(chunk).init(1);
      Chunks<Format>::empty(chunk).init((1 + PAIRED) * CONSUMERS);
    }
    Stages().init(1, CONSUMERS);
  }
  if constexpr (PAIRED) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  if (int warp = matmul.warp; warp >= CONSUMERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    // Weights depend on no earlier kernel.
    if (warp == CONSUMERS) load_weights(matmul);
    if (warp != CONSUMERS + 1) return;
    ProfileScope profile = await_inputs(matmul.args.launch);
    load_operands(matmul);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    ProfileScope profile = await_inputs(matmul.args.launch);
    release_next();
    matmul.stage_row_scales();
    asm volatile("bar.sync 1, %0;" ::"n"(32 * CONSUMERS) : "memory");
    consume(matmul);
  }
}
