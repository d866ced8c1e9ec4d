// Mamba-2 in f32, a row at a time: for decodes, for exact precision, and where a prefill must have
// the same bits as a decode.
//
// Grid: (query tile, head). The block at a sequence's first tile takes all of its rows. S stays in
// registers, where a warp has WARP_ROWS of its rows and a lane four of its columns. An earlier step
// wrote it, so it is loaded before `await_inputs`.
#include "mamba.cuh"

constexpr int WARP_ROWS = HEAD_DIM / WARPS;
static_assert(32 * WARPS >= HEAD_CHANNELS, "a thread for each channel of the convolution");

KERNEL(32 * WARPS, 2) {
  // Rows take turns at the two halves, so one barrier for each is enough.
  __shared__ __align__(16) float convolved[2][HEAD_CHANNELS];
  if (blockIdx.x >= args.launch.rows()) return;
  const QueryTile& tile = args.query_tiles[blockIdx.x];
  if (tile.row != tile.sequence_row) return;
  int head = blockIdx.y;
  int first_of_warp = warp_id() * WARP_ROWS;
  int column = 4 * lane_id();
  int first_element = first_of_warp * DIM + column;
  bool convolves = threadIdx.x < HEAD_CHANNELS;
  int channel = convolves ? channel_of(head, threadIdx.x) : 0;

  Vec<4> state[WARP_ROWS] = {};
  Vec<TAPS> window = {};
  if (!starts_from_zero(tile)) {
    const float* from = args.head_state(tile.read_slot, head);
    UNROLL for (int i = 0; i < WARP_ROWS; i++) {
      float4 four = __ldcs(reinterpret_cast<const float4*>(from + first_element + i * DIM));
      state[i] = {four.x, four.y, four.z, four.w};
    }
    UNROLL for (int i = 0; convolves && i < TAPS - 1; i++) {
      window.at[i + 1] = from[HISTORY_AT + i * HEAD_CHANNELS + threadIdx.x];
    }
  }
  Vec<TAPS> filter = Vec<TAPS>::in(args.filters + channel * TAPS);
  float bias = args.bias ? args.bias[channel] : 0;
  float rate = args.decay_rate[head];
  float step_bias = args.time_step_bias[head];
  float skip = args.skip[head];
  int first_row = tile.row;
  int rows = MANY_ROWS ? tile.sequence_rows : 1;
  u32 write_slot = tile.write_slot;

  ProfileScope profile = await_inputs(args.launch);
  release_next();
  for (int offset = 0; offset < rows; offset++) {
    u64 row = first_row + offset;
    float* bcu = convolved[offset % 2];
    window = {window.at[1], window.at[2], window.at[3], args.ubc[row * CHANNELS + channel]};
    float step = softplus(args.time_step[row * HEADS + head] + step_bias);
    float decay = expf(rate * step);
    if (convolves) bcu[threadIdx.x] = silu(dot(window, filter) + bias);
    __syncthreads();

    Vec<4> b = Vec<4>::in(bcu + column);
    Vec<4> c = Vec<4>::in(bcu + DIM + column);
    float result = 0;
    UNROLL for (int i = 0; i < WARP_ROWS; i++) {
      float u = bcu[2 * DIM + first_of_warp + i];
      UNROLL for (int j = 0; j < 4; j++) {
        state[i].at[j] = decay * state[i].at[j] + step * u * b.at[j];
      }
      float sum = warp_reduce(dot(state[i], c), Sum()) + skip * u;
      if (lane_id() == i) result = sum;
    }
    if (lane_id() < WARP_ROWS)
      args.output[row * WIDTH + head * HEAD_DIM + first_of_warp + lane_id()] = result;

    u32 slot = offset == rows - 1 ? write_slot : slot_after(tile, offset, rows);
    if (slot == NO_SLOT) continue;
    float* to = args.head_state(slot, head);
    UNROLL for (int i = 0; i < WARP_ROWS; i++) {
      __stcs(reinterpret_cast<float4*>(to + first_element + i * DIM),
             {state[i].at[0], state[i].at[1], state[i].at[2], state[i].at[3]});
    }
    UNROLL for (int i = 0; convolves && i < TAPS - 1; i++) {
      to[HISTORY_AT + i * HEAD_CHANNELS + threadIdx.x] = window.at[i + 1];
    }
  }
}
