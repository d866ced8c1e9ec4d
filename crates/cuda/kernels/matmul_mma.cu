// The main loop of matmul.cuh on `mma` (Ampere and later). While one K tile is multiplied, all
// threads copy the next tile of operand B, and each warp its next chunk of weights.
#include "matmul.cuh"

static_assert(STAGES == 2, "one wait a tile covers both kinds of copy");

template <class Format>
INLINE void multiply(Matmul<Format>& matmul, const Prefetch&) {
  auto stage = [](int tile) { return shared_memory + tile % STAGES * STAGE_BYTES; };
  auto request_operands = [&](int tile) {
    if (tile >= matmul.tiles()) return;
    const u8* from = matmul.next_operand_tile();
    UNROLL for (int round = 0; round < STAGE_BYTES; round += THREADS * 16) {
      int at = round + threadIdx.x * 16;
      if (STAGE_BYTES % (THREADS * 16) == 0 || at < STAGE_BYTES)
        copy16(stage(tile) + at, from + at);
    }
  };
  request_operands(0);
  commit_copies();

  int lane = lane_id();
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

      UNROLL for (int half = 0; half < 2; half++) {
        u32 a[STRIPS][2][4];
        UNROLL for (int s = 0; s < STRIPS; s++) {
          Format weights = matmul.buffer(chunk, s).tile(i);
          weights.fragment(2 * half, a[s][0]);
          weights.fragment(2 * half + 1, a[s][1]);
        }
        UNROLL for (int group = 0; group < TOKENS / 8; group++) {
          u32 b[4];
          load_matrices(b, stage(tile) + (group * 8 + lane % 8) * 128 +
                               ((half * 4 + lane / 8) ^ lane % 8) * 16);
          UNROLL for (int j = 0; j < 2 * STRIPS; j++) {
            mma(matmul.accumulators[j % STRIPS] + 4 * group, a[j % STRIPS][j / STRIPS],
                b[j / STRIPS * 2], b[j / STRIPS * 2 + 1]);
          }
        }
      }
    }
  };

  int chunk = 0;
  do {
    for (int end = matmul.start_band(); chunk < end; chunk++) multiply_chunk(chunk);
  } while (matmul.finish_band());
}
