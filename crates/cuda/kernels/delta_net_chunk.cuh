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
// This one comes second.
#include "chunked.cuh"

// The columns of V, and so of S, that one block of the scan takes.
constexpr int SCAN_COLUMNS = 64;

// What a chunk's blocks of the scan all read. Rows are padded against bank conflicts, and rows past
// the end of the sequence are zero.
struct __align__(16) ChunkFactors {
  u16 queries[CHUNK][DIM + 8], keys[CHUNK][DIM + 8];
  u16 solver[CHUNK][CHUNK + 8];  // T
  u16 scores[CHUNK][CHUNK + 8];  // P
  Decays decays;
};

struct __align__(16) ChunkValues {
  float at[CHUNK][SCAN_COLUMNS + 4];
};

// One chunk of one value head.
struct Chunk {
  ChunkFactors factors;
  ChunkValues values[DIM / SCAN_COLUMNS];
};
static_assert(sizeof(Chunk) == CHUNK_BYTES, "the host has another size");

INLINE Chunk* chunk_of(const Args& args, int sequence_row, int first_tile, int chunk, int head) {
  return reinterpret_cast<Chunk*>(args.chunks) +
         chunk_index(sequence_row, first_tile, chunk) * VALUE_HEADS + head;
}

// Four channels of a head's query, key and value, from `at`.
INLINE ConvolutionInput convolution_input(const Args& args, const QueryTile& tile, int head,
                                          int at) {
  return {
      args.qkv + u64(tile.sequence_row) * CHANNELS + first_channel(head, at / DIM) + at % DIM,
      starts_from_zero(tile) ? nullptr : args.head_state(tile.read_slot, head) + HISTORY_AT + at,
      CHANNELS, 3 * DIM, tile.sequence_rows};
}
