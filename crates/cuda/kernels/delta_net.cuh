// Shared by the Gated DeltaNet kernels: their arguments, the recurrent state, and the gates.
// `DeltaNet` in the graph crate has the formulas.
//
// A value head's part of a slot is S as [key][value], then the convolution's history as
// [row][q | k | v], oldest row first.
#pragma once
#include "prepack.cuh"
#include "recurrent.cuh"

constexpr int DIM = 128;
constexpr int TAPS = 4;
constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * DIM;
constexpr int HISTORY_AT = DIM * DIM;
constexpr float QUERY_SCALE = 0.088388348f;  // 1 / sqrt(DIM)
static_assert(HISTORY_AT + (TAPS - 1) * 3 * DIM == HEAD_STATE_LEN, "the graph has another state");

struct Args {
  LaunchHeader launch;  // Its row count is the number of query tiles.
  const QueryTile* query_tiles;
  const float *qkv, *gate, *beta, *alpha;
  const float *convolution, *decay_rate, *decay_bias, *norm_weight;
  float *state, *output;
  u8* chunks;  // The workspace that passes from delta_net_chunks.cu to delta_net_scan.cu.
  float epsilon;
  int padding;
  Prepack prepack;

  INLINE float* head_state(u32 slot, int head) const {
    return state + (u64(slot) * VALUE_HEADS + head) * HEAD_STATE_LEN;
  }
};

// Where in a row of `qkv` a value head finds its query (part 0), its key (1) and its value (2).
INLINE int first_channel(int head, int part) {
  int key_head = TILED ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
  return (part * KEY_HEADS + (part == 2 ? head : key_head)) * DIM;
}

// One over the L2 norm of a head, of which each lane has four elements.
INLINE float inverse_length(Vec<4> head) {
  return rsqrtf(warp_reduce(dot(head, head), Sum()) + L2_EPSILON);
}

// The constants of one head's decay. The constructor may run before `await_inputs`.
struct Decay {
  float rate, bias;

  INLINE Decay(const Args& args, int head)
      : rate(args.decay_rate[head]), bias(args.decay_bias[head]) {}

  // The logarithm of the factor that the state is multiplied by.
  INLINE float log_of(float alpha) const { return rate * softplus(alpha + bias); }
};

// Stores norm(result) * silu(gate) for one head of a row. Each lane has four elements.
INLINE void store_gated_norm(const Args& args, u32 row, u32 head, Vec<4> result, Vec<4> norm_weight,
                             Vec<4> gate) {
  float factor = rsqrtf(warp_reduce(dot(result, result), Sum()) / DIM + args.epsilon);
  UNROLL for (int i = 0; i < 4; i++) {
    result.at[i] *= factor * norm_weight.at[i] * silu(gate.at[i]);
  }
  u32 column = head * DIM + 4 * lane_id();
  float* to = args.output + u64(row) * VALUE_HEADS * DIM + column;
  if (args.prepack.needs_f32(result)) Vec<4>::in(to) = result;
  if (args.prepack.panels) args.prepack.note(row, column, args.prepack.store(row, column, result));
}
