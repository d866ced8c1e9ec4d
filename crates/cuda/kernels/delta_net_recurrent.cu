// Gated DeltaNet in f32, a row at a time: the whole op for decodes, for exact precision, and where
// a prefill must have the same bits as a decode.
//
// Grid: (query tile, value head). The block at a sequence's first tile takes all of its rows. S
// stays in registers, where a warp has KEYS of its rows and a lane four of its columns. An earlier
// step wrote it, so it is loaded before `await_inputs`.
//
// With δ = β (v - decay Sᵀk), the result is decay Sᵀq + (k·q) δ. So one pass over the old S gives
// both products that a row needs.
#include "delta_net.cuh"

constexpr int KEYS = DIM / WARPS;
static_assert(32 * WARPS >= 3 * DIM, "a thread for each channel of the convolution");

KERNEL(32 * WARPS, 2) {
  __shared__ __align__(16) float qkv[3 * DIM];
  // Sᵀq and then Sᵀk: each warp's part, and their sum.
  __shared__ __align__(16) float partials[WARPS][2 * DIM], products[2 * DIM];
  if (blockIdx.x >= args.launch.rows()) return;
  const QueryTile& tile = args.query_tiles[blockIdx.x];
  if (tile.row != tile.sequence_row) return;
  int head = blockIdx.y;
  int warp = warp_id();
  int column = 4 * lane_id();
  int first_element = warp * KEYS * DIM + column;
  bool convolves = threadIdx.x < 3 * DIM;
  int channel = convolves ? first_channel(head, threadIdx.x / DIM) + threadIdx.x % DIM : 0;

  Vec<4> state[KEYS] = {};
  Vec<TAPS> window = {};
  if (!starts_from_zero(tile)) {
    const float* from = args.head_state(tile.read_slot, head);
    UNROLL for (int i = 0; i < KEYS; i++) {
      float4 four = __ldcs(reinterpret_cast<const float4*>(from + first_element + i * DIM));
      state[i] = {four.x, four.y, four.z, four.w};
    }
    UNROLL for (int i = 0; convolves && i < TAPS - 1; i++) {
      window.at[i + 1] = from[HISTORY_AT + i * 3 * DIM + threadIdx.x];
    }
  }
  Vec<TAPS> filter = Vec<TAPS>::in(args.convolution + channel * TAPS);
  Decay decay_of(args, head);

  int first_row = tile.row;
  int rows = MANY_ROWS ? tile.sequence_rows : 1;
  u32 write_slot = tile.write_slot;

  ProfileScope profile = await_inputs(args.launch);
  release_next();
  float input = args.qkv[u64(first_row) * CHANNELS + channel];
  for (int offset = 0; offset < rows; offset++) {
    u64 row = first_row + offset;
    u64 head_at = row * VALUE_HEADS + head;
    bool is_last = offset == rows - 1;
    window = {window.at[1], window.at[2], window.at[3], input};
    if (!is_last) input = args.qkv[(row + 1) * CHANNELS + channel];
    float beta = args.beta[head_at];
    float alpha = args.alpha[head_at];
    if (convolves) qkv[threadIdx.x] = silu(dot(window, filter));
    __syncthreads();

    // Queries and keys stay unnormalised here. Their factors are applied to the sums.
    Vec<4> by_query = {};
    Vec<4> by_key = {};
    UNROLL for (int i = 0; i < KEYS; i++) {
      UNROLL for (int j = 0; j < 4; j++) {
        by_query.at[j] += qkv[warp * KEYS + i] * state[i].at[j];
        by_key.at[j] += qkv[DIM + warp * KEYS + i] * state[i].at[j];
      }
    }
    Vec<4>::in(partials[warp] + column) = by_query;
    Vec<4>::in(partials[warp] + DIM + column) = by_key;
    Vec<4> key = Vec<4>::in(qkv + DIM + column);
    float key_factor = inverse_length(key);
    float decay = expf(decay_of.log_of(alpha));
    // The last warp has no part in the next sum, so it prepares the output meanwhile.
    bool finishes = warp == WARPS - 1;
    __syncthreads();
    Vec<4> gate, norm_weight;
    float query_factor, overlap;
    if (finishes) {
      gate = Vec<4>::in(args.gate + head_at * DIM + column);
      norm_weight = Vec<4>::in(args.norm_weight + column);
      Vec<4> query = Vec<4>::in(qkv + column);
      query_factor = inverse_length(query) * QUERY_SCALE;
      overlap = warp_reduce(dot(query, key), Sum()) * key_factor;
    } else if (threadIdx.x < 2 * DIM) {
      float sum = 0;
      UNROLL for (int i = 0; i < WARPS; i++) { sum += partials[i][threadIdx.x]; }
      products[threadIdx.x] = sum;
    }
    __syncthreads();

    Vec<4> delta = Vec<4>::in(qkv + 2 * DIM + column);
    by_key = Vec<4>::in(products + DIM + column);
    UNROLL for (int j = 0; j < 4; j++) {
      delta.at[j] = sigmoid(beta) * (delta.at[j] - decay * key_factor * by_key.at[j]);
    }
    if (finishes) {
      Vec<4> result = Vec<4>::in(products + column);
      UNROLL for (int j = 0; j < 4; j++) {
        result.at[j] = query_factor * (decay * result.at[j] + overlap * delta.at[j]);
      }
      store_gated_norm(args, row, head, result, norm_weight, gate);
    }
    UNROLL for (int i = 0; i < KEYS; i++) {
      float element = key_factor * qkv[DIM + warp * KEYS + i];
      UNROLL for (int j = 0; j < 4; j++) {
        state[i].at[j] = decay * state[i].at[j] + element * delta.at[j];
      }
    }
    if (!is_last) __syncthreads();

    u32 slot = is_last ? write_slot : slot_after(tile, offset, rows);
    if (slot == NO_SLOT) continue;
    float* to = args.head_state(slot, head);
    UNROLL for (int i = 0; i < KEYS; i++) {
      __stcs(reinterpret_cast<float4*>(to + first_element + i * DIM),
             {state[i].at[0], state[i].at[1], state[i].at[2], state[i].at[3]});
    }
    UNROLL for (int i = 0; convolves && i < TAPS - 1; i++) {
      to[HISTORY_AT + i * 3 * DIM + threadIdx.x] = window.at[i + 1];
    }
  }
}
