// The main loop of matmul.cuh for skinny GEMMs, of up to 32 rows, on `mma`.
//
// Operand B arrives a chunk at a time, like the weights, and DEPTH - 1 chunks of both are in
// flight. That takes a quarter of the barriers of matmul_mma.cu.
#include "matmul.cuh"

constexpr int MAX_CHUNK_TILES = K_BLOCK / TILE_COLUMNS;
static_assert(STAGES == DEPTH * MAX_CHUNK_TILES, "the stages hold DEPTH chunks of operand B");

// Each warp requests its own weights, in order.
template <class Format>
INLINE void request_weights(Matmul<Format>& matmul, int chunk) {
  auto& ahead = matmul.ahead;
  if (chunk < matmul.chunks) {
    if (MANY_BANDS && ahead.chunk == matmul.band_chunks) matmul.aim_at({ahead.band + 1, 0});
    UNROLL for (int s = 0; s < STRIPS; s++) {
      matmul.buffer(chunk, s).template request<true>(matmul.strips_ahead[s], ahead.chunk);
    }
    ahead.chunk++;
  }
  ChunkBuffer<Format>::commit();
}

template <class Format>
INLINE void multiply(Matmul<Format>& matmul) {
  constexpr int BYTES = Format::TILES * STAGE_BYTES;
  Ring<DEPTH, BYTES, BARRIERS_AT> stages;
  auto stage = [](u32 chunk) { return shared_memory + chunk % DEPTH * BYTES; };
  auto request_operands = [&](int chunk) {
    if (chunk >= matmul.chunks) return;
    const u8* from = matmul.next_operands(Format::TILES);
    if constexpr (!HOPPER) {
      copy_bytes<BYTES, THREADS>(stage(chunk), from);
    } else if (matmul.warp == 0 && elected()) {
      stages.full(chunk).expect(BYTES);
      stages.full(chunk).copy(stages.address(chunk), from, BYTES);
    }
  };
  if constexpr (HOPPER) {
    if (threadIdx.x == 0) stages.init(1, 1);
    __syncthreads();
  }
  UNROLL for (int chunk = 0; chunk < DEPTH - 1; chunk++) {
    request_operands(chunk);
    ChunkBuffer<Format>::commit();
  }

  auto multiply_chunk = [&](int chunk) {
    UNROLL for (int s = 0; s < STRIPS; s++) {
      matmul.buffer(chunk, s).template await<DEPTH - 2>(u32(chunk) / DEPTH);
    }
    if constexpr (HOPPER) stages.await_full(chunk);
    // After this, no warp reads the chunk before, so its stage can be refilled.
    __syncthreads();
    request_operands(chunk + DEPTH - 1);
    request_weights(matmul, chunk + DEPTH - 1);

    UNROLL for (int i = 0; i < Format::TILES; i++) {
      matmul.multiply_tile(matmul.buffer(chunk, 0).tile(i),
                           matmul.buffer(chunk, STRIPS - 1).tile(i),
                           stage(chunk) + i * STAGE_BYTES);
    }
  };

  int chunk = 0;
  do {
    for (int end = matmul.start_band(); chunk < end; chunk++) multiply_chunk(chunk);
  } while (matmul.finish_band());
}

template <class Format>
INLINE void run_block(Matmul<Format>& matmul) {
  matmul.buffer(0, 0).init(DEPTH * STRIPS);
  UNROLL for (int chunk = 0; chunk < DEPTH - 1; chunk++) { request_weights(matmul, chunk); }
  matmul.prepare_format();
  ProfileScope profile = await_inputs(matmul.args.launch);
  release_next();
  matmul.stage_row_scales();
  multiply(matmul);
}
