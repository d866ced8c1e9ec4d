// LFM's short convolution: output = C * convolution(B * u). A slot has the last rows of B * u,
// oldest first.
//
// Grid: (query tile, ROWS rows of the tile, channels). A thread takes one channel. The threads at a
// sequence's first row are the only ones to read its history, so they write the new one too.
#include "recurrent.cuh"

struct Args {
  LaunchHeader launch;  // Its row count is the number of query tiles.
  const QueryTile* query_tiles;
  const float *input, *filters, *bias;
  float *state, *output;
  u64 channels;
};

constexpr int KEPT = TAPS - 1;
static_assert(ROWS == 1 || (ROWS >= KEPT && ROWS >= MAX_DECODE_ROWS),
              "no later block needs a slot");

KERNEL(32 * WARPS, 1) {
  u64 channels = args.channels;
  int channel = blockIdx.z * 32 * WARPS + threadIdx.x;
  if (blockIdx.x >= args.launch.rows() || channel >= channels) return;
  const QueryTile& tile = args.query_tiles[blockIdx.x];
  if (blockIdx.y * ROWS >= tile.rows) return;
  int first = tile.row - tile.sequence_row + blockIdx.y * ROWS;
  int rows = tile.sequence_rows;
  auto in_slot = [&](u32 slot, int row) -> float& {
    return args.state[(u64(slot) * KEPT + row) * channels + channel];
  };
  auto input = [&](int row, int part) {
    return args.input[(u64(tile.sequence_row + row) * 3 + part) * channels + channel];
  };
  auto gated = [&](int row) { return input(row, 0) * input(row, 2); };
  float filter[TAPS], window[KEPT + ROWS] = {}, gates[ROWS];
  UNROLL for (int i = 0; i < TAPS; i++) { filter[i] = args.filters[channel * TAPS + i]; }
  UNROLL for (int i = 0; i < KEPT; i++) {
    if (first == 0 && !starts_from_zero(tile)) window[i] = in_slot(tile.read_slot, i);
  }
  float bias = args.bias ? args.bias[channel] : 0;
  ProfileScope profile = await_inputs(args.launch);
  release_next();

  UNROLL for (int i = 0; i < KEPT + ROWS; i++) {
    int row = min(first + i - KEPT, rows - 1);
    if (row >= 0) window[i] = gated(row);
    if (i >= KEPT) gates[i - KEPT] = input(row, 1);
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    if (first + i >= rows) break;
    float sum = bias;
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      sum = fmaf(window[i + tap], filter[tap], sum);
    }
    args.output[(tile.sequence_row + first + i) * channels + channel] = gates[i] * sum;
    u32 slot = first == 0 ? slot_after(tile, i, rows) : NO_SLOT;
    UNROLL for (int row = 0; slot != NO_SLOT && row < KEPT; row++) {
      in_slot(slot, row) = window[i + 1 + row];
    }
  }
  UNROLL for (int row = 0; first == 0 && rows > ROWS && row < KEPT; row++) {
    in_slot(tile.write_slot, row) = gated(rows - KEPT + row);
  }
}
