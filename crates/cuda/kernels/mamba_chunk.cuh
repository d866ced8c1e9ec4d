// The chunked form of Mamba-2 (state space duality), which prefill runs on the tensor cores.
//
// Within a chunk, let g be the running sum of the log decays, and S the state before it. To fit
// f16, each row of B is divided by its largest magnitude b to give a key, and each of C by c to
// give a query.
//
//   P[i][j] = exp(g[i] - g[j]) q[i]·k[j]  for j ≤ i       Δ = diag(d b) U
//   O = diag(c) (diag(exp(g)) Q Sᵀ + P Δ) + skip U
//   Sᵀ ← exp(g[last]) Sᵀ + Kᵀ diag(exp(g[last] - g)) Δ
#pragma once
#include "mamba.cuh"
// This one comes second.
#include "chunked.cuh"

// What the heads of a group share. Rows are padded against bank conflicts, and rows past the end of
// the sequence are zero.
struct __align__(16) GroupChunk {
  u16 keys[CHUNK][DIM + 8], queries[CHUNK][DIM + 8];
  float query_scales[CHUNK];
};

struct __align__(16) HeadChunk {
  u16 scores[CHUNK][CHUNK + 8];       // P
  float inputs[CHUNK][HEAD_DIM + 4];  // U
  float input_scales[CHUNK];
  Decays decays;
};
static_assert(sizeof(GroupChunk) == GROUP_CHUNK_BYTES && sizeof(HeadChunk) == HEAD_CHUNK_BYTES,
              "the host has other sizes");

struct Chunk {
  GroupChunk groups[GROUPS];
  HeadChunk heads[HEADS];
};

INLINE Chunk& chunk_of(const Args& args, int sequence_row, int first_tile, int chunk) {
  return reinterpret_cast<Chunk*>(args.chunks)[chunk_index(sequence_row, first_tile, chunk)];
}

// Four of a head's channels, from `at`.
INLINE ConvolutionInput convolution_input(const Args& args, const QueryTile& tile, int head,
                                          int at) {
  return {
      args.ubc + u64(tile.sequence_row) * CHANNELS + channel_of(head, at),
      starts_from_zero(tile) ? nullptr : args.head_state(tile.read_slot, head) + HISTORY_AT + at,
      CHANNELS, HEAD_CHANNELS, tile.sequence_rows};
}
