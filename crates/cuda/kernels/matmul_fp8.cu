// The main loop of matmul_wgmma.cuh for FP8 weights and FP8 panels, which the tensor cores multiply
// at twice the rate of f16. A chunk of weights and a stage of operand B both have 128 columns.
//
// With one scale for each row of both operands, the tensor cores keep the whole sum. With a scale
// for every 128 columns, they give one chunk's product, which is scaled and added in f32.
#include "matmul_wgmma.cuh"

// A strip's codes in one chunk, as four operands A of 32 columns.
template <class Format>
INLINE void load_codes(const ChunkBuffer<Format>& buffer, u32 (&a)[4][4]) {
  static_assert(Format::TILES == 2, "a chunk of 128 columns");
  UNROLL for (int step = 0; step < 4; step++) {
    auto words = buffer.tile(step / 2).weights.codes.words;
    UNROLL for (int i = 0; i < 4; i++) { a[step][i] = words.at[step % 2 * 4 + i]; }
    fence_registers(a[step]);
  }
}

template <class Format>
INLINE void multiply_by_row(Matmul<Format>& matmul, int chunk) {
  Stages stages;
  u32 a[STRIPS][4][4];
  UNROLL for (int s = 0; s < STRIPS; s++) { load_codes(matmul.buffer(chunk, s), a[s]); }
  stages.await_full(chunk);
  start_multiplying(matmul.accumulators, a, stages.address(chunk));
  Chunks<Format>::release(chunk, matmul.chunks);
  wgmma_wait<0>();
}

template <class Format>
INLINE void multiply_by_group(Matmul<Format>& matmul, int chunk) {
  Stages stages;
  u64 b = descriptor(stages.address(chunk), 16, 1024, true);
  auto token_scales = reinterpret_cast<const float2*>(
      shared_memory + u32(chunk) % STAGES * STAGE_BYTES + TOKENS * LINE_BYTES);
  UNROLL for (int s = 0; s < STRIPS; s++) {
    u32 a[4][4];
    load_codes(matmul.buffer(chunk, s), a);
    auto scales = matmul.buffer(chunk, s).tile(0).weights.scales;
    float weight_scales[2] = {scales.scale(0, 0), scales.scale(0, 1)};
    fence_registers(weight_scales);
    if (s == 0) stages.await_full(chunk);
    float products[TOKENS / 2];
    wgmma_fence();
    wgmma<false>(products, a[0], b);
    UNROLL for (int step = 1; step < 4; step++) { wgmma(products, a[step], b + step * 2); }
    wgmma_commit();
    if (s == STRIPS - 1) Chunks<Format>::release(chunk, matmul.chunks);
    wgmma_wait<0>();
    fence_registers(products);
    UNROLL for (int n = 0; n < TOKENS / 8; n++) {
      float2 two = token_scales[4 * n + lane_id() % 4];
      UNROLL for (int i = 0; i < 4; i++) {
        matmul.accumulators[s][4 * n + i] +=
            products[4 * n + i] * weight_scales[i / 2] * (i % 2 ? two.y : two.x);
      }
    }
    fence_registers(matmul.accumulators[s]);
  }
  __syncwarp();
}

template <class Format>
INLINE void multiply_chunks(Matmul<Format>& matmul, int first, int end) {
  for (int chunk = first; chunk < end; chunk++) {
    Chunks<Format>::await_full(chunk);
    if constexpr (PANEL_FORMAT == FP8_BY_ROW) {
      multiply_by_row(matmul, chunk);
    } else {
      multiply_by_group(matmul, chunk);
    }
    release_stage(chunk);
  }
}
