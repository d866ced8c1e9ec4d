// The chunked form of the gated delta rule, which prefill runs on the tensor cores.
//
// Within a chunk of CHUNK rows, let g be the running sum of the log decays, and S the state before
// it. The rows Δ that the delta rule adds to the state then solve a triangular system:
//
//   A[i][j] = β[i] exp(g[i] - g[j]) k[i]·k[j]  for j < i       T = (I + A)⁻¹ diag(β)
//   P[i][j] = exp(g[i] - g[j]) q[i]·k[j]       for j ≤ i
//   Δ = T (V - diag(exp(g)) K S)
//   O = diag(exp(g)) Q S + P Δ
//   S ← exp(g[last]) S + Kᵀ diag(exp(g[last] - g)) Δ
//
// T and P do not depend on S, so delta_net_chunks.cu computes them for all chunks in parallel.
// delta_net_scan.cu then walks each sequence's chunks in order.
#pragma once
#include "delta_net.cuh"

// The columns of V, and so of S, that one block of the scan takes.
constexpr int SCAN_COLUMNS = 64;

// What a chunk's blocks of the scan all read. Rows are padded against bank conflicts, and rows past
// the end of the sequence are zero.
struct __align__(16) ChunkFactors {
  u16 queries[CHUNK][DIM + 8], keys[CHUNK][DIM + 8];
  u16 solver[CHUNK][CHUNK + 8];  // T
  u16 scores[CHUNK][CHUNK + 8];  // P
  float decay_from_start[CHUNK], decay_to_end[CHUNK];
};

struct __align__(16) ChunkValues {
  float at[CHUNK][SCAN_COLUMNS + 4];
};

// One chunk of one value head.
struct Chunk {
  ChunkFactors factors;
  ChunkValues values[DIM / SCAN_COLUMNS];
};
static_assert(sizeof(Chunk) == CHUNK_BYTES && CHUNK == 32,
              "the host's size, and a lane for each row");

// A sequence's chunks follow each other in the workspace. Adding the index of its first tile leaves
// room for the partly filled last chunks of the sequences before it.
INLINE Chunk* chunk_of(const Args& args, int sequence_row, int first_tile, int chunk, int head) {
  return reinterpret_cast<Chunk*>(args.chunks) +
         u64(sequence_row / CHUNK + first_tile + chunk) * VALUE_HEADS + head;
}

// sums += a Bᵀ, where `a` holds 16 rows as STEPS fragments, and B is CHUNK rows in shared memory.
// If B is lower TRIANGULAR, its zero corner is skipped.
template <bool TRIANGULAR = false, int STEPS, int STRIDE>
INLINE void multiply_by_rows(float (&sums)[CHUNK / 8][4], const u32 (&a)[STEPS][4],
                             const u16 (&rows)[CHUNK][STRIDE]) {
  int lane = lane_id();
  UNROLL for (int step = 0; step < STEPS; step++) {
    UNROLL for (int n = TRIANGULAR ? 2 * step : 0; n < CHUNK / 8; n += 2) {
      u32 b[4];
      load_matrices(b, &rows[8 * n + lane / 16 * 8 + lane % 8][16 * step + lane / 8 % 2 * 8]);
      mma(sums[n], a[step], b[0], b[1]);
      mma(sums[n + 1], a[step], b[2], b[3]);
    }
  }
}
