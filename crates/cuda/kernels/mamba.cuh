// Shared by the Mamba-2 kernels. `Mamba` in the graph crate has the formulas. They leave S C + skip
// * u in the output, for norm.cu to gate and normalise.
//
// A head's part of a slot is S as [HEAD_DIM][DIM], then the convolution's history as
// [row][B | C | u], oldest row first.
#pragma once
#include "recurrent.cuh"

constexpr int DIM = 128;
constexpr int TAPS = 4;
constexpr int WIDTH = HEADS * HEAD_DIM;
constexpr int CHANNELS = WIDTH + 2 * GROUPS * DIM;
constexpr int HEAD_CHANNELS = 2 * DIM + HEAD_DIM;
constexpr int HISTORY_AT = HEAD_DIM * DIM;
static_assert(HISTORY_AT + (TAPS - 1) * HEAD_CHANNELS == HEAD_STATE_LEN,
              "the graph has another state");

struct Args {
  LaunchHeader launch;  // Its row count is the number of query tiles.
  const QueryTile* query_tiles;
  const float *ubc, *time_step;
  const float *filters, *bias, *decay_rate, *time_step_bias, *skip;
  float *state, *output;
  u8* chunks;  // The workspace that passes from mamba_chunks.cu to mamba_scan.cu.

  INLINE float* head_state(u32 slot, int head) const {
    return state + (u64(slot) * HEADS + head) * HEAD_STATE_LEN;
  }
};

// Where in a row of `ubc` a head finds one of its channels, which are B, C and u in turn.
INLINE int channel_of(int head, int at) {
  int group = head / (HEADS / GROUPS);
  return at < 2 * DIM ? WIDTH + (at / DIM * GROUPS + group) * DIM + at % DIM
                      : head * HEAD_DIM + at - 2 * DIM;
}
