// The main loop of matmul_wgmma.cuh for f16 panels.
//
// No `wgmma` may be pending when a chunk ends. The compiler keeps an operand A's registers until
// its wait only within one iteration, and the next would overwrite them.
#include "matmul_wgmma.cuh"

// With few tokens, `wgmma`s are short, so a tile's go in one group. There are registers to
// dequantise the next tile meanwhile.
template <class Format>
INLINE void multiply_by_tile(Matmul<Format>& matmul, int chunk) {
  Stages stages;
  UNROLL for (int i = 0; i < Format::TILES; i++) {
    int tile = chunk * Format::TILES + i;
    u32 a[STRIPS][4][4];
    UNROLL for (int s = 0; s < STRIPS; s++) {
      Format weights = matmul.buffer(chunk, s).tile(i);
      UNROLL for (int step = 0; step < 4; step++) {
        weights.fragment(step, a[s][step]);
        fence_registers(a[s][step]);
      }
    }
    stages.await_full(tile);
    start_multiplying(matmul.accumulators, a, stages.address(tile));
    if (i == Format::TILES - 1) Chunks<Format>::release(chunk, matmul.chunks);
    wgmma_wait<1>();
    if (i > 0) release_stage(tile - 1);
  }
}

// With many, each step of 16 columns is a group, and is dequantised while the two before it run.
template <class Format>
INLINE void multiply_by_step(Matmul<Format>& matmul, int chunk) {
  constexpr int PENDING = 2;
  Stages stages;
  auto load = [&](int s, int i) { return matmul.buffer(chunk, s).tile(i); };
  Format next[2] = {load(0, 0), load(STRIPS - 1, 0)};
  auto load_next = [&](int i) {
    next[0] = load(0, i);
    next[1] = load(STRIPS - 1, i);
  };
  UNROLL for (int i = 0; i < Format::TILES; i++) {
    int tile = chunk * Format::TILES + i;
    // A tile is loaded while the one before it is multiplied, if there are registers for both.
    if (BYTE_CODES<Format> && i > 0) load_next(i);
    Format weights[2] = {next[0], next[1]};
    if (!BYTE_CODES<Format> && i + 1 < Format::TILES) load_next(i + 1);
    u64 b = descriptor(stages.address(tile), 16, 1024, true);
    stages.await_full(tile);
    UNROLL for (int step = 0; step < 4; step++) {
      u32 a[STRIPS][4];
      UNROLL for (int s = 0; s < STRIPS; s++) {
        weights[s].fragment(step, a[s]);
        fence_registers(a[s]);
      }
      wgmma_fence();
      UNROLL for (int s = 0; s < STRIPS; s++) {
        wgmma(matmul.accumulators[s], a[s], b + step * 2);
      }
      wgmma_commit();
      wgmma_wait<PENDING>();
      if (step == PENDING - 1 && i > 0) release_stage(tile - 1);
    }
  }
  Chunks<Format>::release(chunk, matmul.chunks);
}

template <class Format>
INLINE void multiply_chunks(Matmul<Format>& matmul, int first, int end) {
  for (int chunk = first; chunk < end; chunk++) {
    Chunks<Format>::await_full(chunk);
    if constexpr (FEW_TOKENS) {
      multiply_by_tile(matmul, chunk);
    } else {
      multiply_by_step(matmul, chunk);
    }
    wgmma_wait<0>();
    release_stage((chunk + 1) * Format::TILES - 1);
  }
}
