// The main loop of matmul.cuh for panels of up to 64 rows, on `wgmma` (Hopper). Warpgroups take
// turns on the tensor cores: each dequantises its next tile while another multiplies. One thread
// loads operand B with bulk copies.
#include "matmul.cuh"

template <class Format>
INLINE void multiply(Matmul<Format>& matmul, const Prefetch& prefetch) {
  // With registers for two tiles, a warpgroup also dequantises during its own `wgmma`s.
  constexpr int PENDING = Format::TILES > 1;
  Ring<STAGES, STAGE_BYTES, BARRIERS_AT> stages;
  int tiles = matmul.tiles();
  auto request_operands = [&](int tile) {
    stages.full(tile).expect(STAGE_BYTES);
    stages.full(tile).copy(stages.address(tile), matmul.next_operands(), STAGE_BYTES);
  };
  if (threadIdx.x == 0) {
    stages.init(1, WARPS);
    for (int tile = 0; tile < min(STAGES, tiles); tile++) request_operands(tile);
  }
  __syncthreads();

  auto multiply_chunk = [&](int chunk) {
    if (chunk == max(matmul.chunks - 2, 0)) prefetch.issue();
    UNROLL for (int s = 0; s < STRIPS; s++) {
      matmul.buffer(chunk, s).template await<DEPTH - 2>(u32(chunk) / DEPTH);
    }
    UNROLL for (int i = 0; i < Format::TILES; i++) {
      int tile = chunk * Format::TILES + i;
      u32 a[STRIPS][4][4];
      matmul.dequantise(chunk, i, a);
      stages.await_full(tile);
      matmul.start_multiplying(a, stages.address(tile));

      if (i == 0) matmul.request(chunk + DEPTH - 1);
      // Refill a stage far enough back that this wait for the other warpgroups does not block.
      int freed = tile - (STAGES >= 16 ? 6 : 2 + PENDING);
      if (threadIdx.x == 0 && freed >= 0 && freed + STAGES < tiles) {
        stages.await_empty(freed);
        request_operands(freed + STAGES);
      }
      __syncwarp();
      wgmma_wait<PENDING>();
      if (lane_id() == 0 && tile >= PENDING) stages.empty(tile - PENDING).arrive();
    }
  };

  int chunk = 0;
  do {
    int end = matmul.start_band();
    UNROLL for (int s = 0; s < STRIPS; s++) { fence_registers(matmul.accumulators[s]); }
    for (; chunk < end; chunk++) multiply_chunk(chunk);
    wgmma_wait<0>();
    UNROLL for (int s = 0; s < STRIPS; s++) { fence_registers(matmul.accumulators[s]); }
  } while (matmul.finish_band());
}

template <class Format>
INLINE void run_block(Matmul<Format>& matmul) {
  with_own_loads(matmul, [&](const Prefetch& prefetch) { multiply(matmul, prefetch); });
}
