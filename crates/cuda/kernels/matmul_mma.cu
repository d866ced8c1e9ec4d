// The main loop of matmul.cuh on `mma` (Ampere and later). While one K tile is multiplied, all
// threads copy the next tile of operand B, and each warp its next chunk of weights.
#include "matmul.cuh"

static_assert(STAGES == 2, "one wait a tile covers both kinds of copy");

template <class Format>
INLINE void multiply(Matmul<Format>& matmul, const Prefetch&) {
  auto stage = [](int tile) { return shared_memory + tile % STAGES * STAGE_BYTES; };
  auto request_operands = [&](int tile) {
    if (tile < matmul.tiles())
      copy_bytes<STAGE_BYTES, THREADS>(stage(tile), matmul.next_operands());
  };
  request_operands(0);
  commit_copies();

  auto multiply_chunk = [&](int chunk) {
    // With a full panel, unrolling this would spill more registers.
    UNROLL_BY(FEW_TOKENS ? Format::TILES : 1) for (int i = 0; i < Format::TILES; i++) {
      int tile = chunk * Format::TILES + i;
      // Weights are committed last, so a chunk has two tiles' time to arrive.
      if (i == 1) {
        await_copies<1>();
      } else {
        await_copies<0>();
      }
      __syncthreads();
      request_operands(tile + 1);
      commit_copies();
      if (i == 0) matmul.request(chunk + DEPTH - 1);
      matmul.multiply_tile(chunk, i, stage(tile));
    }
  };

  int chunk = 0;
  do {
    for (int end = matmul.start_band(); chunk < end; chunk++) multiply_chunk(chunk);
  } while (matmul.finish_band());
}
