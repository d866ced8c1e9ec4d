// The second step of a Mamba-2 prefill: carries S through a sequence's chunks, as mamba_chunk.cuh
// defines it, and writes O to the output.
//
// Grid: (query tile, head). The block at a sequence's first tile takes all of its chunks. Rows of S
// are independent, so a warp keeps 16 in its registers, as an accumulator of the tensor cores.
#include "mamba_chunk.cuh"

static_assert(16 * WARPS == HEAD_DIM, "a warp for 16 rows");

struct Stage {
  GroupChunk group;
  HeadChunk head;
};

// Moves the state past one chunk, and returns Oᵀ. `column` is the lane's first among the inputs.
INLINE Accumulator<CHUNK> advance(Accumulator<DIM>& state, const Stage& stage, int column,
                                  float skip) {
  const HeadChunk& head = stage.head;
  RowScales state_scales(state);
  u32 state_fragments[DIM / 16][4], fragments[CHUNK / 16][4];
  state.to_fragments(state_fragments, state_scales.up);
  Accumulator<CHUNK> results, deltas, within;
  multiply_by_rows(results.at, state_fragments, stage.group.queries);

  deltas.for_each([&](float& x, int half, int row) {
    x = head.inputs[row][column + 8 * half] * head.input_scales[row];
  });
  RowScales scales(deltas);
  deltas.for_each([&](float& x, int half, int) { x *= scales.up[half]; });
  deltas.to_fragments(fragments);
  multiply_by_rows<true>(within.at, fragments, head.scores);
  update_state(state, deltas, scales, stage.group.keys, head.decays);
  int next = 0;
  results.for_each([&](float& x, int half, int row) {
    x = x * state_scales.down[half] * head.decays.from_start[row] +
        within.at[next / 4][next % 4] * scales.down[half];
    x = x * stage.group.query_scales[row] + skip * head.inputs[row][column + 8 * half];
    next++;
  });
  return results;
}

KERNEL(32 * WARPS, 1) {
  if (blockIdx.x >= args.launch.rows()) return;
  QueryTile tile = args.query_tiles[blockIdx.x];
  if (tile.row != tile.sequence_row) return;
  int head = blockIdx.y;
  int column = 16 * warp_id() + lane_id() / 4;
  int chunks = divide_up(tile.sequence_rows, CHUNK);
  float skip = args.skip[head];
  Stage* stages = reinterpret_cast<Stage*>(shared_memory);
  auto request_chunk = [&](int index) {
    if (index < chunks) {
      const Chunk& chunk = chunk_of(args, tile.row, blockIdx.x, index);
      request(stages[index % STAGES].group, chunk.groups[head / (HEADS / GROUPS)]);
      request(stages[index % STAGES].head, chunk.heads[head]);
    }
    commit_copies();
  };

  Accumulator<DIM> state;
  if (!starts_from_zero(tile)) {
    const float* from = args.head_state(tile.read_slot, head) + column * DIM;
    state.for_each([&](float& x, int half, int key) { x = from[8 * half * DIM + key]; });
  }
  ProfileScope profile = await_inputs(args.launch);
  release_next();
  for (int index = 0; index < STAGES - 1; index++) request_chunk(index);
  float* next_state = args.head_state(tile.write_slot, head);
  for (int at = 4 * threadIdx.x; at < HEAD_CHANNELS; at += 4 * 32 * WARPS) {
    convolution_input(args, tile, head, at).store_history(next_state + HISTORY_AT + at);
  }

  for (int index = 0; index < chunks; index++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    request_chunk(index + STAGES - 1);
    float* to = args.output + u64(tile.row + index * CHUNK) * WIDTH + head * HEAD_DIM + column;
    advance(state, stages[index % STAGES], column, skip).for_each([&](float x, int half, int row) {
      if (index * CHUNK + row < tile.sequence_rows) to[row * WIDTH + 8 * half] = x;
    });
  }
  state.for_each(
      [&](float x, int half, int key) { next_state[(column + 8 * half) * DIM + key] = x; });
}
