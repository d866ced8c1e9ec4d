// The main loop of matmul.cuh on `mma` (Ampere and later). Shared memory holds only operand B,
// which all threads copy STAGES - 1 tiles ahead. Weights go from global memory to registers, a tile
// ahead.
#include "matmul.cuh"

template <class Format>
INLINE void run_block(Matmul<Format>& matmul) {
  auto load = [&](int s, int tile) {
    return matmul.strips_ahead[s].template tile<Format>(matmul.ahead.chunk, tile, lane_id());
  };
  Format next[2] = {load(0, 0), load(STRIPS - 1, 0)};
  matmul.prepare_format();
  ProfileScope profile = await_inputs(matmul.args.launch);
  release_next();
  matmul.stage_row_scales();
  auto stage = [](u32 tile) { return shared_memory + tile % STAGES * STAGE_BYTES; };
  // Past the end it copies the first tile again, which saves a branch.
  auto request_operands = [&](int tile) {
    const u8* from = matmul.next_operands();
    copy_bytes<STAGE_BYTES, THREADS>(stage(tile),
                                     tile < matmul.stages() ? from : matmul.args.panels);
    commit_copies();
  };
  UNROLL for (int tile = 0; tile < STAGES - 1; tile++) { request_operands(tile); }

  auto multiply_chunk = [&](int chunk) {
    UNROLL for (int i = 0; i < Format::TILES; i++) {
      Format weights[2] = {next[0], next[1]};
      if (i == Format::TILES - 1 && ++matmul.ahead.chunk == matmul.band_chunks) {
        matmul.aim_at({matmul.ahead.band + 1, 0});
      }
      next[0] = load(0, (i + 1) % Format::TILES);
      next[1] = load(STRIPS - 1, (i + 1) % Format::TILES);
      await_copies<STAGES - 2>();
      __syncthreads();
      int tile = chunk * Format::TILES + i;
      matmul.multiply_tile(weights[0], weights[1], stage(tile));
      request_operands(tile + STAGES - 1);
    }
  };

  int chunk = 0;
  do {
    UNROLL_BY(1) for (int end = matmul.start_band(); chunk < end; chunk++)
      multiply_chunk(chunk);
  } while (matmul.finish_band());
  await_copies<0>();
}
