// Shared by the layers that keep a state for each sequence: DeltaNet, Mamba-2 and short
// convolutions.
#pragma once
#include "batch.cuh"

// Whether the sequence had no rows before this step, so that its state is zero.
INLINE bool starts_from_zero(const QueryTile& tile) {
  return tile.position == tile.row - tile.sequence_row;
}

// Where the state after one of a sequence's `rows` rows in this step is kept, or NO_SLOT.
INLINE u32 slot_after(const QueryTile& tile, int offset, int rows) {
  return offset == rows - 1        ? tile.write_slot
         : rows <= MAX_DECODE_ROWS ? tile.row_slots[offset]
                                   : NO_SLOT;
}

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

INLINE float dot(Vec<4> a, Vec<4> b) {
  return a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
}
