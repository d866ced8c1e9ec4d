// The main loop of matmul_wgmma.cuh for f16 weights and wide f16 panels.
//
// Nothing needs dequantising, so the tensor cores read both operands from shared memory. No
// register is then tied to a pending `wgmma`, and the pipeline drains only when a band ends.
#include "matmul_wgmma.cuh"

// Starts adding the product of one chunk, which is one tile, and its stage of operand B.
template <class Format>
INLINE void start_chunk(Matmul<Format>& matmul, int chunk) {
  static_assert(Format::CHUNK_BYTES == HalfTile::BYTES, "a chunk is one tile of f16");
  Stages stages;
  Chunks<Format>::await_full(chunk);
  stages.await_full(chunk);
  // Operand A is the tiles of a warpgroup's four warps, which lie side by side.
  auto operand_a = [&](int s) {
    u32 first = shared_address(matmul.buffer(chunk, s).start) - matmul.warp % 4 * HalfTile::BYTES;
    return descriptor(first, HalfTile::CORE_BYTES, HalfTile::BYTES / 2, false);
  };
  u64 b = descriptor(stages.address(chunk), 16, 1024, true);
  wgmma_fence();
  UNROLL for (int step = 0; step < 4; step++) {
    UNROLL for (int s = 0; s < STRIPS; s++) {
      wgmma(matmul.accumulators[s], operand_a(s) + step * 2 * HalfTile::CORE_BYTES / 16,
            b + step * 2);
    }
  }
  wgmma_commit();
}

template <class Format>
INLINE void multiply_chunks(Matmul<Format>& matmul, int first, int end) {
  auto release = [&](int chunk) {
    Chunks<Format>::release(chunk, matmul.chunks);
    release_stage(chunk);
  };
  for (int chunk = first; chunk < end; chunk++) {
    start_chunk(matmul, chunk);
    wgmma_wait<1>();
    if (chunk > first) release(chunk - 1);
  }
  wgmma_wait<0>();
  if (end > first) release(end - 1);
}
